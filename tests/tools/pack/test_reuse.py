import os
import resource
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grainmix import GrainmixError, pack
from tests.support import lengths
from tests.tools.pack.tools import segments_of, write_jsonl


@pytest.fixture
def run(tmp_path):
    """Packs two small files into one folder."""
    for name in "abc":
        write_jsonl(
            tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}", "x": "y"} for n in range(9)]
        )

    def run(first="a*.jsonl", weight=3, slice=None, out=tmp_path / "out", **options):
        mixture = {
            "first": {"path": str(tmp_path / first), "weight": weight, "slice": slice},
            "second": {"path": str(tmp_path / "b.jsonl"), "weight": 1},
        }
        defaults = {"seq_len": 16, "tokenizer": "bytes", "overwrite": True}
        return pack(mixture, out, **defaults | options)["train"]

    return run


@pytest.mark.parametrize(
    "change",
    [
        {"first": "c.jsonl"},
        {"weight": 2},
        {"slice": ":5"},
        {"size": 7},
        {"seed": 1},
        {"seq_len": 17},
        {"overflow": "drop"},
        {"max_segments_per_seq": 2},
        {"add_bos": False},
        {"add_eos": False},
        {"field": "x"},
        {"prompt": "text", "completion": "x"},
        {"on_bad_record": "skip"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_setting_packs_anew_and_the_same_one_does_not(run, change):
    assert [run(**options).reused for options in ({}, {}, change, change)] == [False, True] * 2


def test_another_tokenizer_or_chat_template_packs_anew(run, tmp_path):
    import tokenizers

    file = str(tmp_path / "tokenizer.json")
    for number in (1, 2):
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": number}, "?")).save(file)
        assert [run(tokenizer=file).reused for _ in range(2)] == [False, True]
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert not run(tokenizer=file).reused


def test_another_time_size_or_list_of_files_packs_anew(run, tmp_path):
    run()
    file = tmp_path / "a.jsonl"
    os.utime(file, ns=(1, 1))
    assert not run().reused
    write_jsonl(file, [{"text": "shorter"}])
    os.utime(file, ns=(1, 1))
    assert not run().reused
    write_jsonl(tmp_path / "a2.jsonl", [{"text": "new"}])
    assert not run().reused
    assert run(workers=3).reused


def test_a_changed_table_of_attributes_is_packed_again(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": str(n)} for n in range(10)])
    source = {"path": data, "attributes": str(tmp_path / "q.jsonl"), "filter": [["q", ">=", 6]]}
    for factor, kept in (1, 4), (20, 9):
        write_jsonl(tmp_path / "q.jsonl", [{"q": factor * n} for n in range(10)])
        packed = pack({"a": source}, seq_len=8, tokenizer="bytes")["train"]
        assert len(segments_of(packed.path)) == kept


def test_reuse_does_not_read_the_data(run, tmp_path):
    first = run()
    file = tmp_path / "a.jsonl"
    before = file.stat()
    file.write_bytes(b"?" * before.st_size)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert vars(run()) == {**vars(first), "reused": True}


def test_python_objects_are_reused_only_under_a_version():
    def ids(step, **options):
        source = {"data": [[1]], "transform": lambda ids: [ids[0] + step]}
        return segments_of(pack({"a": source}, seq_len=4, **options)["train"].path)[0].ids

    assert [ids(1), ids(2)] == [[2], [3]]
    assert [ids(1, version="a"), ids(2, version="a"), ids(2, version="b")] == [[2], [2], [3]]


def test_cache_keeps_a_file_for_each_key_and_replaces_a_cut_one(run):
    first, second = run(out=None), run(out=None, seed=1)
    assert Path(first.path).is_relative_to(os.environ["GRAINMIX_CACHE"])
    assert first.path != second.path
    assert run(out=None).reused
    whole = Path(first.path).read_bytes()
    Path(first.path).write_bytes(whole[:-9])
    assert not run(out=None).reused
    assert Path(first.path).read_bytes() == whole


def test_no_source_and_no_foreign_file_is_replaced(run, tmp_path):
    file = tmp_path / "train.parquet"
    pq.write_table(pa.table({"text": ["mine"]}), file)
    before = file.read_bytes()
    with pytest.raises(GrainmixError, match="not from grainmix pack"):
        run(out=tmp_path)
    with pytest.raises(GrainmixError, match='is a file of source "first"'):
        run(first="train.parquet", out=tmp_path)
    assert file.read_bytes() == before


@pytest.mark.parametrize("change", [{"first": "c.jsonl"}, {"seq_len": 17}, {"add_eos": False}])
def test_a_file_with_other_rows_is_replaced_only_on_request(run, change):
    file = Path(run().path)
    before = file.read_bytes()
    with pytest.raises(GrainmixError, match=r"train\.parquet was packed from other.*--overwrite"):
        run(**change, overwrite=False)
    assert [p.read_bytes() for p in file.parent.iterdir() if p.suffix != ".lock"] == [before]


def test_a_file_with_the_same_rows_is_kept_whatever_its_key(run, tmp_path):
    before = Path(run().path).read_bytes()
    (tmp_path / "a.jsonl").rename(tmp_path / "moved.jsonl")
    again = run(first="moved.jsonl", overwrite=False)
    assert (again.reused, Path(again.path).read_bytes()) == (True, before)


def test_files_that_change_while_they_are_read_are_refused(run, tmp_path):
    def tokenizer(texts):
        if texts[0].startswith("b"):
            os.utime(tmp_path / "a.jsonl", ns=(1, 1))
        return [[1] for _ in texts]

    with pytest.raises(GrainmixError, match="changed while they were read"):
        run(tokenizer=tokenizer)


def test_failed_write_leaves_the_old_file(run, tmp_path):
    before = Path(run().path).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(GrainmixError, match=r"cannot write .*train\.parquet .*has room"):
            run(seed=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run().reused
    assert [p.read_bytes() for p in tmp_path.glob("out/*") if p.suffix != ".lock"] == [before]


@pytest.mark.slow
def test_one_of_many_processes_packs_and_a_kill_leaves_only_whole_files(corpus, tmp_path):
    mixture = corpus.add("a", lengths(100, mean=2000)).write({"a": 1})
    command = [sys.executable, Path(__file__).with_name("crashes.py"), mixture, tmp_path]
    assert subprocess.check_output(command, text=True).split() == ["10", "11", "11", "11"]

    old, new = ((tmp_path / name / "train.parquet").read_bytes() for name in ("old", "new"))
    assert old != new
    assert any(tmp_path.glob("killed-*/.*.tmp")), "no kill fell in a write"
    for out in tmp_path.glob("killed-*"):
        left = (out / "train.parquet").read_bytes()
        assert left in (old, new)
        assert pack(mixture, out, seq_len=512, seed=1, overwrite=True)["train"].reused == (
            left == new
        )
        assert [p.read_bytes() for p in out.iterdir() if p.suffix != ".lock"] == [new]


def test_the_key_covers_the_files_of_the_format_that_a_source_names(tmp_path):
    def packed(text):
        table = pa.table({"text": [text]})
        with pa.ipc.new_stream(str(tmp_path / "in/a.arrow"), table.schema) as writer:
            writer.write_table(table)
        source = {"path": str(tmp_path / "in"), "format": "arrow"}
        return pack({"s": source}, tmp_path / "out", seq_len=64, tokenizer="bytes", overwrite=True)[
            "train"
        ]

    (tmp_path / "in").mkdir()
    write_jsonl(tmp_path / "in/notes.jsonl", [{"text": "a"}])
    assert [packed("a" * size).tokens for size in (3, 30)] == [5, 32]


def test_an_excluded_file_may_be_gone(run, tmp_path):
    paths = [str(tmp_path / name) for name in ("a.jsonl", "lost.jsonl")]
    source = {"path": paths, "exclude": {"files": ["lost.jsonl"]}}
    packed = pack({"s": source}, tmp_path / "out", seq_len=16, tokenizer="bytes")["train"]
    assert packed.sources["s"]["records"] == 9
