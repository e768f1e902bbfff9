"""Filters and keys on attributes, on indexed fields, and on the fields of token files."""

import collections
import gzip
import json
import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grainmix
from grainmix import GrainmixError, Loader, mix
from grainmix.formats.jsonl import FORMAT as JSONL
from tests.support import assert_resumes, plain, resumed, take

FILES, EACH = 3, 200
COUNT = FILES * EACH
NUMBERS = np.arange(COUNT)
LENGTHS = 2 + NUMBERS * 7 % 30
TOPICS = np.array(["art", "law", "science", "sport", "travel"])[NUMBERS * NUMBERS % 11 % 5]
QUALITY = NUMBERS * 13 % 20
COLUMNS = {"id": [f"doc{n}" for n in NUMBERS], "topic": TOPICS, "quality": QUALITY}


def write_tokens(stem, numbers):
    """An OLMo file. Document n has the ids from 100 n + 1 on."""
    documents = [100 * n + 1 + np.arange(LENGTHS[n]) for n in numbers]
    np.concatenate(documents).astype("<u4").tofile(f"{stem}.npy")
    ends = np.cumsum(LENGTHS[numbers])
    rows = (f"{end - LENGTHS[n]},{end},doc{n},in,1\n" for n, end in zip(numbers, ends, strict=True))
    stem.with_suffix(".csv.gz").write_bytes(gzip.compress("".join(rows).encode()))


def write_table(path, numbers, **columns):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns or COLUMNS).take(numbers), path)


@pytest.fixture
def pool(tmp_path):
    for k, numbers in enumerate(NUMBERS.reshape(FILES, EACH)):
        write_tokens(tmp_path / f"part-{k}", numbers)
        write_table(tmp_path / "tags" / f"part-{k}.parquet", numbers)
    return {"path": f"{tmp_path}/*.npy", "attributes": f"{tmp_path}/tags/*.parquet"}


@pytest.fixture
def texts(tmp_path):
    for k, numbers in enumerate(NUMBERS.reshape(FILES, EACH).tolist()):
        rows = (
            {"text": "x" * LENGTHS[n], "id": f"doc{n}", "meta": {"topic": TOPICS[n]}, "n": n}
            for n in numbers
        )
        (tmp_path / f"text-{k}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
    return {"path": f"{tmp_path}/*.jsonl", "index": f"{tmp_path}/texts.index.json"}


def one_pass(source, **keys):
    return sorted(r.index for r in mix({"sources": {"a": source | keys}, "max_epochs": 1}))


def where(mask):
    return np.flatnonzero(mask).tolist()


def by_topic(source, field="topic", **keys):
    members = {t: {"filter": [[field, "==", t]], **keys} for t in sorted(set(TOPICS.tolist()))}
    return source | {"sources": members}


def loader(mixture, **options):
    return Loader(mixture, **{"global_batch_size": 4, "seq_len": 64} | options)


def documents(batches):
    """The number of each document that begins in `batches`."""
    ids = np.concatenate([batch["inputs"][batch["inputs_segmentation"] > 0] for batch in batches])
    return (ids[ids % 100 == 1] // 100).tolist()


def test_token_files_are_filtered_by_length_and_attributes_and_excluded_by_id(pool):
    bare = {"path": pool["path"]}
    assert one_pass(bare, filter=[["length", ">=", 25]]) == where(LENGTHS >= 25)
    exclude = {"key": "id", "records": ["doc3", "doc599", "unknown"]}
    assert one_pass(bare, exclude=exclude) == where(~np.isin(NUMBERS, [3, 599]))
    either = [[["topic", "==", "law"], ["quality", ">", 9]], [["length", "<", 4]]]
    wanted = (TOPICS == "law") & (QUALITY > 9) | (LENGTHS < 4)
    assert one_pass(pool, filter=either, slice="100:") == where(wanted & (NUMBERS >= 100))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"filter": [["topics", "==", "law"]]}, 'no field "topics".*Did you mean'),
        ({"filter": [["topic", ">", 3]]}, "a value of the same kind"),
        ({"filter": [["quality", ">", 99]]}, "passes none of its records"),
        ({"exclude": {"key": "id", "records": ["other"]}}, "no record read is listed"),
    ],
)
def test_a_mistake_in_a_rule_is_refused(pool, keys, message):
    with pytest.raises(GrainmixError, match=message):
        one_pass(pool, **keys)


_VALUES = st.sampled_from([None, float("nan"), -1.5, 0.0, 1.0, 2.0, 7.25])
_OPERANDS = st.sampled_from([-2, 0, 1, 1.5, 7.25, 9])
_CONDITIONS = st.tuples(
    st.just("x"), st.sampled_from(["==", "!=", "<", "<=", ">", ">="]), _OPERANDS
) | st.tuples(st.just("x"), st.sampled_from(["in", "not in"]), st.lists(_OPERANDS | st.none()))


@settings(max_examples=40, deadline=None)
@given(st.lists(_VALUES, min_size=1, max_size=12), st.lists(_CONDITIONS, min_size=1, max_size=2))
def test_attributes_pass_the_same_records_as_stored_fields(tmp_path_factory, values, conditions):
    table = tmp_path_factory.mktemp("tags") / "x.parquet"
    write_table(table, np.arange(len(values)), x=values)
    outcomes = []
    for source in (
        {"data": [{"x": value} for value in values]},
        {"data": range(len(values)), "attributes": table},
    ):
        try:
            outcomes.append(one_pass(source, filter=conditions))
        except GrainmixError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("shuffle", [True, "blocks", False])
@pytest.mark.parametrize("lanes", [1, 4])
def test_members_deliver_each_document_once_a_pass_and_resume(pool, shuffle, lanes):
    mixture = {"sources": {"web": by_topic(pool)}, "max_epochs": 2, "shuffle": shuffle}
    assert sorted(documents(loader(mixture, lanes=lanes))) == sorted(NUMBERS.tolist() * 2)
    assert_resumes(loader(mixture, lanes=lanes), 3)


def test_a_redeal_loses_and_repeats_nothing(pool):
    mixture = {"sources": {"web": by_topic(pool)}, "max_epochs": 1}
    first = iter(loader(mixture, lanes=4))
    before = take(first, 11)
    after = resumed(loader(mixture, lanes=2), first.get_state())
    assert sorted(documents([*before, *after])) == NUMBERS.tolist()
    for topic, stats in after.stats().items():
        assert stats["filtered_records"] == (topic != TOPICS).sum()


def test_a_cap_counts_the_records_that_pass(pool):
    source = pool | {"filter": [["topic", "==", "law"]], "max_epochs": 1.5}
    times = collections.Counter(record.index for record in mix({"a": source}))
    assert times.total() == (TOPICS == "law").sum() * 3 // 2
    assert sorted(times) == where(TOPICS == "law")


def test_members_without_weights_follow_their_tokens(pool):
    halves = {
        "long": {"filter": [["length", ">=", 25]]},
        "short": {"filter": [["length", "<", 25]]},
    }
    other = {"data": [[1, 2, 3]], "weight": 1}
    sources = {"web": pool | {"weight": 1, "sources": halves}, "other": other}
    batches = iter(loader({"unit": "tokens", "sources": sources}))
    take(batches, 80)
    tokens = {name: stats["tokens"] for name, stats in batches.stats().items()}
    wanted = LENGTHS[LENGTHS >= 25].sum() / LENGTHS.sum()
    assert tokens["long"] / (tokens["long"] + tokens["short"]) == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize(("declared", "share"), [({}, 0.9), ({"tokens": 100}, 0.5)])
def test_other_members_follow_their_declared_or_measured_tokens(declared, share):
    members = {"long": {"data": [[1] * 18] * 50, **declared}, "short": {"data": [[2] * 2] * 50}}
    mixture = {"unit": "tokens", "sources": {"all": {"weight": 1, "sources": members}}}
    batches = iter(loader(mixture))
    take(batches, 200)
    tokens = {name: stats["tokens"] for name, stats in batches.stats().items()}
    assert tokens["long"] / sum(tokens.values()) == pytest.approx(share, abs=0.01)


def test_indexed_fields_give_the_same_batches_and_spare_the_rejected_records(texts, monkeypatch):
    source = texts | {"filter": [["meta.topic", "==", "law"]]}
    grainmix.index({"a": texts})
    without = take(mix({"a": source}), 400)
    (written,) = grainmix.index({"a": texts}, fields="meta.topic")
    assert written.fields == ("meta.topic",)
    kind, asked = type(JSONL.open(texts["path"].replace("*", "text-0"))), []
    read = kind.read

    def noting(file, *arguments):
        chunk = read(file, *arguments)
        asked.extend(json.loads(record)["n"] for record in chunk.records())
        return chunk

    monkeypatch.setattr(kind, "read", noting)
    assert plain(take(mix({"a": source}), 400)) == plain(without)
    assert sorted(set(asked)) == where(TOPICS == "law")


def test_a_filter_may_join_known_fields_with_those_that_must_be_read(texts, tmp_path):
    write_table(tmp_path / "tags" / "all.parquet", NUMBERS)
    source = texts | {"attributes": tmp_path / "tags", "index": None}
    either = [[["quality", "==", 3], ["n", "<", 300]], [["topic", "==", "art"]]]
    wanted = (QUALITY == 3) & (NUMBERS < 300) | (TOPICS == "art")
    assert one_pass(source, filter=either) == where(wanted)
    assert one_pass(source, filter=[*either, [["n", "==", 1]]]) == where(wanted | (NUMBERS == 1))


def test_the_index_keeps_its_fields_and_never_gives_those_of_a_changed_file(
    texts, tmp_path, caplog
):
    grainmix.index({"a": texts}, fields=["n"])
    (tmp_path / "text-2.jsonl").write_text('{"text": "y", "n": -1, "id": "new"}\n')
    (tmp_path / "texts.index.json").unlink()
    with caplog.at_level(logging.WARNING):
        assert one_pass(texts, filter=[["n", "<", 1]]) == [0, 2 * EACH]
    assert "lacks 1 of the source's files" in caplog.text
    assert grainmix.index({"a": texts}, fields=["id"])[0].fields == ("n", "id")
    caplog.clear()
    assert one_pass(texts, filter=[["n", "<", 1], ["id", "!=", "doc0"]]) == [2 * EACH]
    assert "lacks" not in caplog.text


@pytest.mark.parametrize(
    ("field", "message"), [("meta", "lists or objects"), ("topic", "line 1: .* lacks")]
)
def test_a_field_that_cannot_be_stored_is_refused(texts, field, message):
    with pytest.raises(GrainmixError, match=message):
        grainmix.index({"a": texts}, fields=field)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"part-1": NUMBERS[EACH : 2 * EACH - 1]}, "part-1.npy has 200 records.* 199 rows"),
        ({"part-1": NUMBERS[EACH : 2 * EACH][::-1]}, "has the id .*doc200.*doc399"),
        ({"part-2": None}, "400 rows.* 600 records. None is named after .*part-2"),
    ],
)
def test_attributes_that_do_not_line_up_are_refused(pool, tmp_path, tables, message):
    for name, numbers in tables.items():
        (path := tmp_path / "tags" / f"{name}.parquet").unlink()
        if numbers is not None:
            write_table(path, numbers)
    with pytest.raises(GrainmixError, match=message):
        one_pass(pool)


def test_attributes_may_be_split_otherwise_and_come_in_several_sets(pool, tmp_path):
    for k, numbers in enumerate(np.split(NUMBERS, [250])):
        write_table(tmp_path / "topics" / f"part-{k}.parquet", numbers, topic=TOPICS)
    rows = (json.dumps({"scores": {"quality": int(value)}}) for value in QUALITY)
    (tmp_path / "scores.jsonl.gz").write_bytes(gzip.compress("\n".join(rows).encode()))
    source = pool | {"attributes": [tmp_path / "topics", tmp_path / "scores.jsonl.gz"]}
    both = [["topic", "==", "art"], ["scores.quality", ">=", 10]]
    assert one_pass(source, filter=both) == where((TOPICS == "art") & (QUALITY >= 10))
    (tmp_path / "topics/part-0.parquet").rename(tmp_path / "topics/part-9.parquet")
    (tmp_path / "topics/part-1.parquet").rename(tmp_path / "topics/part-10.parquet")
    with pytest.raises(GrainmixError, match="order of the rows is in doubt"):
        one_pass(source, filter=both)


def test_a_changed_column_is_refused_and_a_rewritten_table_is_not(pool, tmp_path):
    mixture = {"sources": {"web": by_topic(pool)}}
    first = iter(loader(mixture))
    take(first, 3)
    state, changed = first.get_state(), TOPICS.copy()
    changed[[0, 1]] = changed[[1, 0]]
    table = tmp_path / "tags" / "part-0.parquet"
    write_table(table, NUMBERS[:EACH], **COLUMNS | {"topic": changed})
    with pytest.raises(GrainmixError, match=r'column "topic" .* has other values'):
        next(resumed(loader(mixture), state))
    write_table(table, NUMBERS[:EACH], **COLUMNS | {"topic": pa.array(TOPICS).dictionary_encode()})
    again = resumed(loader(mixture, on_change="strict"), state)
    assert plain(take(again, 3)) == plain(take(first, 3))


def test_members_adopt_a_file_with_its_table(pool, tmp_path):
    for ending in ".npy", ".csv.gz":
        (tmp_path / f"part-2{ending}").unlink()
    mixture = {"sources": {"web": by_topic(pool)}, "max_epochs": 1, "new_files": "adopt"}
    first = iter(loader(mixture))
    before = take(first, 5)
    write_tokens(tmp_path / "part-2", NUMBERS[2 * EACH :])
    after = resumed(loader(mixture, on_change="strict"), first.get_state())
    assert sorted(documents([*before, *after])) == NUMBERS.tolist()


def test_members_list_their_files_and_read_their_tables_once(pool, monkeypatch):
    calls, read = [], pq.ParquetFile.read
    monkeypatch.setattr(pq.ParquetFile, "read", lambda f, c: calls.append(c) or read(f, c))
    next(iter(loader({"sources": {"web": by_topic(pool)}})))
    assert sorted(calls) == [["id"]] * FILES + [["topic"]] * FILES


def test_a_holdout_and_a_sample_apply_within_a_member(pool):
    source = pool | {"filter": [["topic", "==", "law"]]}
    sampled = one_pass(source, sample=20, holdout=100)
    assert len(sampled) == 20
    assert set(sampled) < set(one_pass(source, holdout=100)) < set(where(TOPICS == "law"))


def test_validation_has_the_held_out_records_that_pass_and_no_others(pool):
    source = pool | {"filter": [["topic", "==", "law"]], "holdout": 100}
    held = documents(loader({"a": source}).validation())
    assert sorted(held + one_pass(source)) == where(TOPICS == "law")


def test_a_blend_of_members_without_weights_follows_their_tokens(pool):
    halves = {"long": {"filter": [["length", ">", 28]]}, "short": {"filter": [["length", "<", 6]]}}
    mixture = {"unit": "tokens", "sources": {"web": pool | {"weight": 1, "sources": halves}}}
    counts = grainmix.blend(mixture, size=int((LENGTHS > 28).sum() + (LENGTHS < 6).sum())).counts
    assert counts == {"long": (LENGTHS > 28).sum(), "short": (LENGTHS < 6).sum()}


@pytest.mark.parametrize("key", ["topic", "id"])
def test_seen_and_trace_take_keys_from_attributes_and_token_files(pool, tmp_path, key):
    values = np.array(COLUMNS[key])
    pool = pool if key == "topic" else {"path": pool["path"]}
    with iter(loader({"web": pool | {"max_epochs": 1}})) as batches:
        list(batches)
        state = batches.get_state()
    (found,) = grainmix.seen(state, None, [values[7]], key=key)
    assert (found["times"], found["unsearched"]) == ((values == values[7]).sum(), [])
    listed = tmp_path / "listed.txt"
    pieces = grainmix.trace(state, 3, show=key, key=key, exclude_to=listed)["pieces"]
    assert [piece["fields"][key] for piece in pieces] == [values[p["index"]] for p in pieces]
    assert set(listed.read_text().split()) == {values[piece["index"]] for piece in pieces}


def test_seen_names_the_sources_that_lack_the_key(pool, texts):
    with iter(mix({"web": pool, "texts": {"path": texts["path"]}})) as records:
        take(records, 5)
        found = grainmix.seen(records.get_state(), None, ["art", "cookery"], key="topic")
    assert [record["unsearched"] for record in found] == [["texts"]] * 2
