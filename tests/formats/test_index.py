"""`grainmix index`, and counting without it."""

import json
import os
import shlex
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError, limits, load_mixture
from grainmix.formats.table import Opener
from grainmix.sources.catalog.opening import open_sources
from grainmix.sources.reader import Reader
from grainmix.text.reading import Reading
from tests.buckets import s3_server
from tests.cli.conftest import Cli
from tests.formats import writers
from tests.formats.writers import KINDS, documents, put
from tests.support import on_hosts, plain, resumed, take, write_array_record


def parquet(stem, docs):
    table = pa.table({"ids": docs, "day": np.zeros(len(docs), "datetime64[D]")})
    pq.write_table(table, put(f"{stem}.parquet", b""), row_group_size=2)


def jsonl(stem, docs):
    put(f"{stem}.jsonl", "".join(json.dumps({"ids": doc}) + "\n" for doc in docs).encode())


def array_record(stem, docs):
    write_array_record(f"{stem}.array_record", ({"ids": doc} for doc in docs))


ALL = {
    **{kind: KINDS[kind] for kind in ("megatron", "olmo alone", "arrow", "tfrecord gzip", "mds")},
    "datatrove": (lambda x, docs: writers.datatrove(x, docs, loss=lambda ids: ids % 2), {}),
    "parquet": (parquet, {"field": "ids"}),
    "jsonl": (jsonl, {}),
    "array_record": (array_record, {}),
}


def _giving_path(writer):
    def write(stem, docs):
        path = writer(stem, docs)
        return path if isinstance(path, str) else str(next(stem.parent.glob(f"{stem.name}.*")))

    return write


EVERY = {kind: (_giving_path(writer), keys) for kind, (writer, keys) in (KINDS | ALL).items()}


def shards(folder, numbers, writer=writers.megatron):
    for number in numbers:
        writer(folder / f"part-{number:03}", documents(3 + number % 3, 100 * number, 6, number))
    return {"path": str(folder), "index": str(folder.parent / "a.index.json")}


def without_index(source):
    return {key: value for key, value in source.items() if key != "index"}


def opened(source, **options):
    with Reader() as reader:
        return open_sources(load_mixture({"a": source}), ["a"], Reading(False), reader, **options)[
            "a"
        ]


def one_pass(source):
    loader = grainmix.Loader({"a": source | {"max_epochs": 1}}, global_batch_size=2, seq_len=64)
    return plain(list(loader))


def run_command_in(message):
    return Cli()(*shlex.split(message.rpartition("grainmix ")[2].partition("`")[0]))


@pytest.fixture
def opens(monkeypatch):
    """The names of the data files that are opened, in order."""
    names, real = [], Opener.__call__

    def noting(opener, path):
        names.append(os.path.basename(path))
        return real(opener, path)

    monkeypatch.setattr(Opener, "__call__", noting)
    return names


@pytest.mark.parametrize("kind", ALL)
def test_with_an_index_a_source_opens_no_file_and_is_otherwise_the_same(tmp_path, kind, opens):
    writer, keys = ALL[kind]
    source = shards(tmp_path / "a", range(5), writer) | keys | {"slice": "4:-5"}
    (done,) = grainmix.index({"a": source})
    assert (done.files, done.counted, done.records) == (5, 5, 19)
    opens.clear()
    quick = opened(source)
    assert (opens, quick.warnings) == ([], ())
    slow = opened(without_index(source))
    assert (quick.fingerprint, quick.random_access) == (slow.fingerprint, slow.random_access)
    assert quick.blocks.tolist() == slow.blocks.tolist()
    assert one_pass(source) == one_pass(without_index(source))


def test_blocks_are_counted_through_all_files(tmp_path):
    source = shards(tmp_path / "a", range(3), parquet) | {"field": "ids"}
    grainmix.index({"a": source})
    assert opened(source).blocks.tolist() == [0, 2, 3, 5, 7, 9, 11]


def test_a_run_may_gain_an_index_and_a_resume_finds_blocks_on_request(tmp_path, opens):
    source = shards(tmp_path / "a", range(40), parquet) | {"field": "ids"}
    before = iter(grainmix.mix({"a": without_index(source)}))
    take(before, 5)
    saved = {"a": opened(without_index(source)).fingerprint}
    opens.clear()
    assert len(opened(without_index(source), saved=saved).blocks) == 40
    assert len(opens) == 2
    assert len(opened(without_index(source), saved=saved, in_blocks=["a"]).blocks) == 40 * 2 + 13
    grainmix.index({"a": source})
    after = resumed(grainmix.mix({"a": source}), before.get_state())
    assert plain(take(after, 200)) == plain(take(before, 200))


def test_only_new_and_changed_files_are_counted_again(tmp_path, opens):
    source = shards(tmp_path / "a", range(6))
    grainmix.index({"a": source})
    shards(tmp_path / "a", [7])
    writers.megatron(tmp_path / "a" / "part-002", documents(9))
    for ending in ("bin", "idx"):
        os.remove(tmp_path / "a" / f"part-003.{ending}")
    opens.clear()
    (done,) = grainmix.index({"a": source})
    assert (done.files, done.counted) == (6, 2)
    assert set(opens) == {"part-002.bin", "part-007.bin", "part-000.bin"}  # and the first record
    grainmix.index({"a": source}, tmp_path / "fresh.json")
    assert (tmp_path / "fresh.json").read_bytes() == (tmp_path / "a.index.json").read_bytes()
    assert grainmix.index({"a": source}, recount=True)[0].counted == 6


def test_files_that_the_index_lacks_are_counted_with_a_warning(tmp_path):
    source = shards(tmp_path / "a", range(3))
    writers.megatron(tmp_path / "a" / "part-001", [])
    (missing,) = opened(source).warnings
    assert "a.index.json is missing" in missing
    run_command_in(missing)
    shards(tmp_path / "a", [1, 4])
    assert opened(source).fingerprint == opened(without_index(source)).fingerprint
    (warning,) = opened(source).warnings
    assert "no valid entry for part-001.bin, part-004.bin" in warning
    run_command_in(warning)
    assert opened(source).warnings == ()


@pytest.mark.parametrize(
    ("docs", "change"),
    [
        ([[1, 2], [3, 4], [5, 6]], "has 3 records and had 2"),
        ([[1, 2], [3]], "has 6 bytes and had 12"),
        ([[1, 2, 3], [4, 5, 7]], "has other content"),
    ],
)
def test_a_stale_entry_is_refused_when_its_file_is_read(tmp_path, docs, change):
    source = shards(tmp_path / "a", range(3))
    writers.megatron(tmp_path / "a" / "part-001", [[1, 2, 3], [4, 5, 6]])
    grainmix.index({"a": source})
    os.utime(writers.megatron(tmp_path / "a" / "part-001", docs), (1, 1))
    with pytest.raises(GrainmixError, match=rf"part-001\.bin.* {change}.* is stale") as caught:
        one_pass(source)
    run_command_in(str(caught.value))
    assert one_pass(source) == one_pass(without_index(source))


def test_a_changed_megatron_index_gets_a_command_that_counts_it(tmp_path):
    source = shards(tmp_path / "a", range(3))
    writers.megatron(tmp_path / "a" / "part-001", [[1, 2], [3]])
    grainmix.index({"a": source})
    writers.megatron(tmp_path / "other", [[1], [2], [3]])
    shutil.copy(tmp_path / "other.idx", tmp_path / "a" / "part-001.idx")
    with pytest.raises(GrainmixError, match="is stale") as caught:
        one_pass(source)
    run_command_in(str(caught.value))
    assert one_pass(source) == one_pass(without_index(source))


def test_an_index_serves_files_that_were_copied_with_it_or_without_it(tmp_path, opens):
    source = shards(tmp_path / "here" / "a", range(4))
    grainmix.index({"a": source})
    expected = one_pass(source)
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    for index in ("here", "there"):
        moved = {"path": f"{tmp_path}/there/a", "index": f"{tmp_path}/{index}/a.index.json"}
        opens.clear()
        assert (opened(moved).warnings, opens) == ((), [])
        assert one_pass(moved) == expected


def test_an_index_is_found_from_the_mixtures_folder_and_is_not_data(tmp_path):
    shards(tmp_path / "a", range(3), jsonl)
    halves = {"train": ":80%", "valid": "80%:"}
    fields = {n: {"path": "a/*", "index": "a/index.json", "slice": s} for n, s in halves.items()}
    mixture = put(tmp_path / "m.json", json.dumps(fields).encode())
    assert "12 records in 3 files, 3 of them counted" in Cli()("index", mixture).output
    assert Cli().json("index", mixture)[0]["counted"] == 0
    assert len(json.loads((tmp_path / "a" / "index.json").read_text())["ends"]) == 2
    Cli()("check", mixture)


def test_on_a_bucket_a_start_with_an_index_makes_no_request_for_each_file(tmp_path):
    shards(tmp_path / "a", range(20))
    with s3_server() as bucket:
        url = bucket.upload(tmp_path / "a")
        source = {"path": url, "index": f"{url}.index.json"}
        grainmix.index({"a": source})
        bucket.reset()
        quick = opened(source)
        assert bucket.requests < 10
    assert quick.fingerprint == opened({"path": str(tmp_path / "a")}).fingerprint


def test_files_that_cannot_be_counted_are_listed_and_the_others_are_kept(tmp_path):
    source = shards(tmp_path / "a", range(5))
    for number in (1, 3):
        os.truncate(tmp_path / "a" / f"part-00{number}.bin", 2)
    with pytest.raises(GrainmixError, match=r"(?s)part-001.*part-003.*2 of 5 files could not"):
        grainmix.index({"a": source})
    shards(tmp_path / "a", (1, 3))
    assert grainmix.index({"a": source})[0].counted == 2


def test_index_refuses_what_it_cannot_do(tmp_path):
    source = shards(tmp_path / "a", range(2))
    with pytest.raises(GrainmixError, match='Add "index"'):
        grainmix.index({"a": without_index(source)})
    with pytest.raises(GrainmixError, match="cannot share"):
        grainmix.index({"a": source, "b": shards(tmp_path / "b", range(2), jsonl)})
    precious = put(tmp_path / "m.json", b'{"web": "a"}')
    with pytest.raises(GrainmixError, match="is not an index"):
        grainmix.index({"a": source}, precious)
    assert (tmp_path / "m.json").read_bytes() == b'{"web": "a"}'


@pytest.mark.parametrize(
    "edit", [lambda text: text[:-20], lambda text: text.replace("[[3, 1]]", "[[2, 1]]")]
)
def test_a_damaged_index_is_refused(tmp_path, edit):
    grainmix.index({"a": (source := shards(tmp_path / "a", range(2)))})
    (tmp_path / "a.index.json").write_text(edit((tmp_path / "a.index.json").read_text()))
    with pytest.raises(GrainmixError, match=r"a\.index\.json is damaged.*Delete it"):
        opened(source)


def test_an_index_of_another_separator_is_not_used(tmp_path):
    source = shards(tmp_path / "a", range(2), writers.bare) | writers.BARE
    grainmix.index({"a": source})
    other = source | {"separator": -1}
    assert opened(other).fingerprint == opened(without_index(other)).fingerprint
    assert "has another" in opened(other).warnings[0]


def test_an_executor_writes_the_same_index(tmp_path):
    source = shards(tmp_path / "a", range(9))
    grainmix.index({"a": source})
    with ThreadPoolExecutor(3) as executor:
        grainmix.index({"a": source}, tmp_path / "other.json", executor=executor)
    assert (tmp_path / "other.json").read_bytes() == (tmp_path / "a.index.json").read_bytes()


def on_peers(count, source):
    def host(index, agree):
        try:
            return opened(source, peers=SimpleNamespace(index=index, count=count, agree=agree))
        except GrainmixError as error:
            return error

    return on_hosts(count, host)


def test_hosts_share_the_counting(tmp_path, opens):
    source = without_index(shards(tmp_path / "a", range(40)))
    found = on_peers(4, source)
    often = {name for name, count in Counter(opens).items() if count > 1}
    assert often == {"part-000.bin", "part-039.bin"}  # for the first and the last record
    alone = opened(source)
    assert [host.fingerprint for host in found] == [alone.fingerprint] * 4
    assert plain([host.blocks for host in found]) == plain([alone.blocks] * 4)


def test_every_host_hears_of_a_file_that_one_cannot_count(tmp_path):
    source = without_index(shards(tmp_path / "a", range(40)))
    os.truncate(tmp_path / "a" / "part-017.bin", 2)
    assert ["part-017.bin is cut short" in str(error) for error in on_peers(3, source)] == [
        True
    ] * 3


@pytest.mark.parametrize(
    ("limit", "value", "writer"),
    [("MAX_FILES_TO_COUNT", 25, writers.megatron), ("MAX_BYTES_TO_COUNT", 5000, jsonl)],
)
def test_too_much_to_count_is_refused_at_once_with_the_command(
    tmp_path, monkeypatch, opens, limit, value, writer
):
    source = without_index(shards(tmp_path / "a", range(40), writer))
    saved = {"a": opened(source).fingerprint}
    monkeypatch.setattr(limits, limit, value)
    monkeypatch.chdir(tmp_path)
    opens.clear()
    with pytest.raises(GrainmixError, match=r'add "index": "a\.index\.json"') as caught:
        opened(source)
    assert opens == []
    assert opened(source, saved=saved).fingerprint == saved["a"]
    assert [host.fingerprint for host in on_peers(2, source)] == [saved["a"]] * 2
    run_command_in(str(caught.value))
    assert opened(source | {"index": "a.index.json"}).fingerprint == saved["a"]
