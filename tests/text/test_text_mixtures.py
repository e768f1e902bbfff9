import json
import os
import signal
import threading

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.text.tokenizers.load import load_tokenizer
from tests.support import (
    assert_resumes,
    plain,
    resumed,
    shared,
    take,
    tokens_of,
    write_array_record,
)
from tests.text.texts import numbered, one_pass, text_of, texts, write_jsonl


@pytest.fixture
def sources(tmp_path):
    """A source of each format, and one with loss masks."""
    pq.write_table(pa.Table.from_pylist(numbered(30, "p")), tmp_path / "p.parquet")
    pairs = [{"q": f"q {n}", "a": "!" * n} for n in range(20)]
    paths = {
        "j": write_jsonl(tmp_path / "j.jsonl", numbered(40, "j")),
        "p": str(tmp_path / "p.parquet"),
        "r": write_array_record(tmp_path / "r.array_record", numbered(20, "r")),
        "q": write_jsonl(tmp_path / "q.jsonl", pairs),
    }
    entries = {name: {"path": path, "weight": 1} for name, path in paths.items()}
    entries["q"] |= {"prompt": "q", "completion": "a"}
    return entries


def loader(mixture, **options):
    settings = {"global_batch_size": 2, "seq_len": 32, "tokenizer": "bytes"}
    return grainmix.Loader(mixture, **settings | options)


def test_mixed_formats_resume_exactly(sources):
    assert_resumes(loader(sources, packing="concat"), 8)


def test_change_of_weights_lanes_and_length_loses_and_repeats_no_text(sources):
    def mixture(**weights):
        entries = {name: {**entry, "weight": weights[name]} for name, entry in sources.items()}
        return {"sources": entries, "unit": "tokens", "max_epochs": 1}

    first = iter(loader(mixture(j=1, p=1, r=1, q=0), packing="concat"))
    batches = take(first, 9)
    later = loader(mixture(j=1, p=5, r=2, q=1), seq_len=48, lanes=2)
    batches += resumed(later, first.get_state())

    stored = [*numbered(40, "j"), *numbered(30, "p"), *numbered(20, "r")]
    expected = [r["text"] for r in stored] + [f"q {n}" + "!" * n for n in range(20)]
    found = text_of(tokens_of(batches, eos=257))
    assert sorted(found) == sorted("".join(f"^{t}$" for t in expected))


def test_transform_sees_the_stored_record_and_none_leaves_it_out(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"n": n} for n in range(5)])
    mixture = one_pass({"path": path, "transform": lambda r: str(r["n"]) if r["n"] % 2 else None})
    batches = iter(loader(mixture, shuffle=False))
    assert text_of(tokens_of(batches)) == "^1$^3$"
    assert batches.stats()["s"]["dropped_records"] == 3


def test_transform_that_raises_names_the_line_and_is_never_skipped(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"n": 1}, {"n": 0}])
    entry = {"path": path, "transform": lambda record: str(1 / record["n"])}
    with pytest.raises(GrainmixError, match=r"a\.jsonl, line 2: .*ZeroDivisionError") as refusal:
        texts(entry, on_bad_record="skip")
    assert isinstance(refusal.value.__cause__, ZeroDivisionError)


def test_bad_records_are_skipped_and_counted_alike_on_every_run_up_to_the_limit(tmp_path):
    records = [{"text": None} if n % 5 == 0 else r for n, r in enumerate(numbered(40))]
    mixture = one_pass(write_jsonl(tmp_path / "a.jsonl", records))
    skipping = loader(mixture, on_bad_record="skip", max_bad_records=8)
    assert_resumes(skipping, 5)
    batches = iter(skipping)
    assert text_of(tokens_of(batches)).count("record") == 32
    assert batches.stats()["s"]["bad_records"] == 8
    with pytest.raises(GrainmixError, match="limit of 7 bad records"):
        list(loader(mixture, on_bad_record="skip", max_bad_records=7))


def test_workers_change_neither_batches_nor_state(sources, tmp_path):
    sources["j"]["transform"] = lambda record: record["text"].upper()
    sources["bad"] = {"path": write_jsonl(tmp_path / "b.jsonl", ["b", 5]), "weight": 1}

    def run(workers):
        batches = iter(loader(sources, workers=workers, on_bad_record="skip"))
        steps = [(plain(next(batches)), batches.get_state()) for _ in range(40)]
        batches.close()
        return steps

    before = set(psutil.Process().children())
    assert run(2) == run(0)
    assert set(psutil.Process().children()) <= before


def test_dead_worker_gives_an_error_and_loses_nothing(tmp_path):
    fuse = tmp_path / "fuse"
    fuse.touch()

    def transform(record):
        if record["text"].startswith("record 30 ") and fuse.exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return record

    path = write_jsonl(tmp_path / "a.jsonl", numbered(50))
    stream = grainmix.mix(
        one_pass({"path": path, "transform": transform}), shuffle=False, workers=1
    )
    records, read = iter(stream), []
    with pytest.raises(GrainmixError, match="worker process died with exit code -9"):
        read.extend(record.value for record in records)
    fuse.unlink()
    read.extend(record.value for record in records)
    assert read == numbered(50)


def test_transform_that_cannot_reach_a_worker_is_refused():
    lock = threading.Lock()
    with pytest.raises(GrainmixError, match="cannot be sent to a worker"):
        texts({"data": ["a"], "transform": lambda text: lock and text}, workers=1)


@pytest.mark.slow
def test_real_corpus_comes_out_as_the_tokenizer_gives_it():
    gpt2 = load_tokenizer("openai-community/gpt2")
    names = ["humaneval", "mgsm", "selfinstruct", "shakespeare", "gsm8k"]
    sources = {name: {"path": str(shared(f"corpus/{name}.jsonl"))} for name in names}
    sources["gsm8k"] |= {"prompt": "question", "completion": "answer"}
    read = {name: {} for name in names}
    for record in grainmix.mix({"sources": sources, "max_epochs": 1}, tokenizer=gpt2):
        read[record.source][record.index] = record.value

    for name, entry in sources.items():
        with open(entry["path"], "rb") as file:
            stored = list(map(json.loads, file))
        assert len(read[name]) == len(stored)
        for index, record in enumerate(stored):
            tokens = read[name][index]
            ids = tokens.ids[1:] if tokens.loss is None else tokens.ids[tokens.loss]
            assert gpt2.decode(ids[:-1]) == record.get("text", record.get("answer"))
