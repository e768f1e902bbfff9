import json
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import pack
from tests.support import assert_resumes, lengths, run_cli
from tests.tools.pack.tools import (
    ANSWERS,
    plain_best_fit_decreasing,
    real_answers,
    segments_of,
    sums,
    write_jsonl,
)


def once(path, **options):
    mixture = {"packed": {"path": path, "max_epochs": 1}}
    return grainmix.Loader(mixture, global_batch_size=4, **options)


def pieces_in(batches):
    """Of each segment in a loader's batches: its inputs, and the targets that carry loss."""
    pieces = []
    for batch in batches:
        for row, numbers in enumerate(batch["inputs_segmentation"]):
            for number in range(1, numbers.max() + 1):
                part = {name: array[row][numbers == number] for name, array in batch.items()}
                assert part["inputs_position"].tolist() == list(range(len(part["inputs"])))
                assert set(part["targets_segmentation"]) <= {0, number}
                scored = part["targets"][part["targets_segmentation"] > 0]
                pieces.append((part["inputs"].tolist(), scored.tolist()))
    return sorted(pieces)


@pytest.mark.slow
def test_command_packs_a_blend_of_3_to_1_as_6_to_2_and_then_reuses_it(tmp_path):
    for name in "ab":
        records = [{"question": f"{name}{n}?", "answer": "yes"} for n in range(4)]
        write_jsonl(tmp_path / f"{name}.jsonl", records)
    manifest = {"train": [3, "a.jsonl", 1, "b.jsonl"], "valid": "b.jsonl", "test": None}
    (tmp_path / "splits.json").write_text(json.dumps(manifest))
    command = ["pack", "splits.json", "--out", "packed", "--seq-len", 32, "--tokenizer", "bytes"]
    command += ["--prompt", "question", "--completion", "answer"]

    first = run_cli(*command, cwd=tmp_path)
    assert "train: 2 rows of 32 tokens, 100.00% full" in first.stdout
    assert '"a.jsonl" makes 1.50 passes' in first.stderr
    files = {path.stem: segments_of(path) for path in tmp_path.glob("packed/*.parquet")}
    assert {split: Counter(s.source for s in found) for split, found in files.items()} == {
        "train": {"a.jsonl": 6, "b.jsonl": 2},
        "valid": {"b.jsonl": 4},
    }
    again = json.loads(run_cli(*command, "--json", cwd=tmp_path).stdout)
    assert [packed["reused"] for packed in again.values()] == [True, True]


@pytest.mark.parametrize(
    ("data", "tokenizer"), [(sums, "bytes"), (real_answers, "openai-community/gpt2")]
)
def test_three_sources_are_exact_in_no_more_rows_than_best_fit_decreasing(
    tmp_path, data, tokenizer
):
    mixture = data(tmp_path)
    packed = pack(mixture, seq_len=256, size=3000, tokenizer=tokenizer)["train"]
    segments = segments_of(packed.path)
    counts = Counter(segment.source for segment in segments)
    assert [counts[name] for name in mixture] == [1500, 900, 600]
    rows = [len(row) for row in pq.read_table(packed.path)["tokens"].to_pylist()]
    assert max(rows) <= 256
    assert len(rows) <= len(plain_best_fit_decreasing([len(s.ids) for s in segments], 256))
    assert (packed.rows, packed.fill) == (len(rows), sum(rows) / len(rows) / 256)


@pytest.mark.parametrize("weights", [(3, 1), (None, None)])
@pytest.mark.parametrize("size", [None, 17, 205])
def test_file_holds_the_records_of_blend(corpus, weights, size):
    corpus.add("a", lengths(40), files=2).add("b", lengths(25, seed=1))
    mixture = corpus.mixture({"a": {"weight": weights[0], "slice": "5:"}, "b": weights[1]})
    packed = pack(mixture, seq_len=256, size=size, seed=3)["train"]
    blended = grainmix.blend(mixture, size, seed=3)
    assert sorted(segment[:3] for segment in segments_of(packed.path)) == sorted(
        (record.source, record.index, record.value.tolist()) for record in blended
    )


def test_long_text_is_split_and_loses_no_token_over_many_row_groups(corpus):
    corpus.add("a", lengths(300, mean=5000))
    packed = pack(corpus.mixture({"a": 1}), seq_len=2048, max_segments_per_seq=2)["train"]
    file = pq.ParquetFile(packed.path)
    assert file.num_row_groups > 1
    assert max(map(len, file.read(["boundaries"])["boundaries"])) == 2
    segments = segments_of(packed.path)
    assert np.array_equal(np.sort(np.concatenate([s.ids for s in segments])), corpus.ids("a"))
    for segment in segments:
        record = corpus.records["a"][segment.record]
        assert record[0] <= segment.ids[0] <= segment.ids[-1] <= record[-1]
        assert segment.loss == [False] + [True] * (len(segment.ids) - 1)


@pytest.mark.parametrize("kind", ["answers", "chats"])
@pytest.mark.parametrize("overflow", ["truncate", "drop"])
def test_loader_gives_the_same_segments_masks_and_losses_packed_or_not(tmp_path, kind, overflow):
    sizes = enumerate(zip(lengths(60), lengths(60, seed=1), strict=True))
    pairs = [(f"{n}" + "q" * asked, "a" * answered) for n, (asked, answered) in sizes]
    turns = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    records = [
        {"question": q, "answer": a, "chat": chat}
        for (q, a), chat in zip(pairs, turns, strict=True)
    ]
    fields = ANSWERS if kind == "answers" else {"messages": "chat"}
    mixture = {
        "qa": {"path": write_jsonl(tmp_path / "qa.jsonl", records), "max_epochs": 1, **fields}
    }
    options = {"seq_len": 48, "overflow": overflow, "tokenizer": "bytes"}
    packed = pack(mixture, **options)["train"]

    with iter(grainmix.Loader(mixture, global_batch_size=4, **options)) as direct:
        batches, stats = list(direct), direct.stats()["qa"]
    for batch in batches:
        batch["targets_segmentation"][:, -1] = 0  # the file lacks the token after a truncated row
    assert pieces_in(once(packed.path, seq_len=48)) == pieces_in(batches)
    counts = {key: count for key, count in packed.sources["qa"].items() if key != "passes"}
    assert counts == {key: stats[key] for key in counts}
    assert stats["dropped_records"]
    assert bool(stats["truncated_records"]) == (overflow != "drop")


def test_losses_are_warned_of_also_when_the_file_is_reused(tmp_path, caplog):
    pairs = [("q", "a"), ("q", "a" * 20), ("q" * 20, "a"), ("q" * 21, "a")]
    path = write_jsonl(tmp_path / "qa.jsonl", [{"question": q, "answer": a} for q, a in pairs])
    for reused in (False, True):
        caplog.clear()
        packed = pack(path, seq_len=8, tokenizer="bytes", overflow="truncate", **ANSWERS)
        assert packed["train"].reused == reused
        assert "1 record was longer than a row, and truncated" in caplog.text
        assert "2 records were empty or too long, and dropped" in caplog.text


def test_answer_is_split_from_its_prompt_only_if_its_source_asks(tmp_path):
    path = write_jsonl(tmp_path / "qa.jsonl", [{"question": [1, 2], "answer": [3, 4, 5]}])
    packed = pack({"qa": {"path": path, "overflow": "split", **ANSWERS}}, seq_len=3)["train"]
    assert sorted(segment[2:] for segment in segments_of(packed.path)) == [
        ([1, 2, 3], [False, False, True]),
        ([4, 5], [False, True]),
    ]


def test_packed_file_resumes_exactly_and_can_be_packed_into_longer_rows(corpus):
    corpus.add("a", lengths(60, mean=6))
    short = pack(corpus.mixture({"a": 1}), seq_len=32)["train"]
    assert_resumes(grainmix.Loader(short.path, global_batch_size=2, seq_len=32), 8)
    long = pack(short.path, seq_len=96)["train"]
    assert long.rows < short.rows
    expected = pieces_in(once(short.path, seq_len=32))
    assert pieces_in(once(long.path, seq_len=96)) == expected
    assert pieces_in(once(short.path, seq_len=96)) == expected


def test_size_is_for_train_or_for_the_split_that_is_named(corpus):
    corpus.add("a", lengths(10)).add("b", lengths(6))
    manifest = {"train": [corpus.pattern("a")], "valid": [corpus.pattern("b")]}

    def records(**options):
        results = pack(manifest, seq_len=256, **options)
        return {split: len(segments_of(packed.path)) for split, packed in results.items()}

    assert records(size=25) == {"train": 25, "valid": 6}
    assert records(size=4, split="valid") == {"valid": 4}


def test_fields_apply_only_to_sources_that_name_none(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"x": [1], "y": [2]}])
    mixture = {"own": {"path": path, "field": "x"}, "group": {"sources": {"bare": {"path": path}}}}
    packed = pack(mixture, seq_len=8, field="y")["train"]
    assert {s.source: s.ids for s in segments_of(packed.path)} == {"own": [1], "bare": [2]}


def test_workers_do_not_change_the_file(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"record {n}"} for n in range(5000)])
    for workers in (0, 2):
        pack(path, tmp_path / f"{workers}", seq_len=64, tokenizer="bytes", workers=workers)
    assert (tmp_path / "0/train.parquet").read_bytes() == (
        tmp_path / "2/train.parquet"
    ).read_bytes()


def test_bad_records_are_refused_by_line_or_skipped_up_to_a_limit(tmp_path):
    records = [{"text": "a"}, {"text": None}, {"text": "b"}, {"other": "c"}]
    path, options = write_jsonl(tmp_path / "a.jsonl", records), {"seq_len": 8, "tokenizer": "bytes"}
    with pytest.raises(grainmix.GrainmixError, match=r"a\.jsonl, line 2: .*null.*skip"):
        pack(path, **options)
    with pytest.raises(grainmix.GrainmixError, match=r"line 4: .*over the limit of 1 "):
        pack(path, on_bad_record="skip", max_bad_records=1, **options)
    packed = pack(path, on_bad_record="skip", **options)["train"]
    assert packed.sources[path]["bad_records"] == 2
    assert sorted(segment.record for segment in segments_of(packed.path)) == [0, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None}, r"line 1: it holds text and no tokenizer is given"),
        ({"prompt": "text"}, r"got prompt\. Give field, or both"),
        ({"field": "body"}, r'no field "body"'),
        ({"split": "vaild"}, r'Did you mean "valid"'),
        ({"split": "test"}, r'no data for split "test"'),
        ({"seq_len": 0}, r"seq_len is 0"),
        ({"size": 10**15}, r"size is .* over the limit"),
        ({"seq_len": 2, "overflow": "drop"}, r"all records were empty, bad or too long"),
    ],
)
def test_what_cannot_be_packed_is_refused_and_leaves_no_file(tmp_path, options, message):
    manifest = {"train": [write_jsonl(tmp_path / "a.jsonl", [{"text": "words"}])]}
    with pytest.raises(grainmix.GrainmixError, match=message):
        pack(manifest, tmp_path / "out", **{"seq_len": 8, "tokenizer": "bytes", **options})
    assert [path for path in tmp_path.glob("out/*") if path.suffix != ".lock"] == []


def test_misspelt_split_is_not_packed_into_train():
    with pytest.raises(grainmix.GrainmixError, match='Did you mean "valid"'):
        pack({"train": ["a.jsonl"], "validation": ["b.jsonl"]}, seq_len=8)


def test_chats_without_a_tokenizer_ask_for_one():
    chat = {"data": [{"chat": [{"role": "assistant", "content": "Yes."}]}], "messages": "chat"}
    with pytest.raises(grainmix.GrainmixError, match="no tokenizer is given"):
        pack({"a": chat}, seq_len=8)


@pytest.mark.parametrize(
    "source",
    [
        {"data": [{"q": [1] * 5, "a": [2] * 5}], "prompt": "q", "completion": "a"},
        {"data": [{"ids": [1] * 10, "loss_mask": [0] * 5 + [1] * 5}], "field": "ids"},
    ],
)
def test_a_long_answer_is_cut_only_on_request(source):
    with pytest.raises(grainmix.GrainmixError, match=r'record 0: .* 10 tokens .*"overflow"'):
        pack({"s": source}, seq_len=8)
    assert pack({"s": source}, seq_len=8, overflow="truncate")["train"].tokens == 8


def test_a_packed_row_is_cut_between_its_documents():
    row = {"ids": [*range(1, 13)], "seq_lengths": [3, 4, 5], "loss_mask": [0, 0, 1] + [1] * 9}
    packed = pack({"s": {"data": [row], "field": "ids"}}, seq_len=6)["train"]
    documents = sorted(segment.ids for segment in segments_of(packed.path))
    assert documents == [[1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11, 12]]
