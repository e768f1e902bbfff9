import bz2
import codecs
import gzip
import json
import lzma
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from array_record.python.array_record_module import ArrayRecordReader

import grainmix
from grainmix import GrainmixError
from grainmix.formats.example import Example
from grainmix.tools.convert.convert import convert
from tests.support import plain, run_cli, shared, write_array_record
from tests.text.texts import TEXTS, jsonl, numbered, texts, values, wait_until, write_jsonl

RECORDS = [{"text": text} for text in TEXTS]
CLEAN = jsonl(RECORDS)
ARRAY = json.dumps(RECORDS, indent=2).encode()
SMALL = 2000 / (1 << 20)


def shards(folder):
    """Whatever the widest pattern matches."""
    return {p.name: p.read_bytes() for p in Path(folder).glob("[!.]*")}


def stored(path):
    reader = ArrayRecordReader(str(path))
    assert "group_size:1," in reader.writer_options_string()
    return reader.read_all()


SAVED = {
    "crlf.jsonl": codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\r\n \r\n").rstrip(),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "two-members.jsonl.gz": gzip.compress(CLEAN[:20]) + gzip.compress(CLEAN[20:]),
    "two-frames.jsonl.zst": zstandard.compress(CLEAN[:20]) + zstandard.compress(CLEAN[20:]),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "utf-16.jsonl": CLEAN.decode().encode("utf-16"),
    "utf-16-be.jsonl": CLEAN.decode().encode("utf-16-be"),
    "array.json": codecs.BOM_UTF8 + ARRAY,
    "array.json.gz": gzip.compress(ARRAY.decode().encode("utf-16")),
    "indented.json": "\n".join(json.dumps(r, indent=1) for r in RECORDS).encode(),
    "$HOME [1].jsonl": CLEAN,
}


@pytest.mark.parametrize("name", SAVED)
def test_json_gives_the_same_records_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert texts(convert(tmp_path / name, tmp_path / "out [a]").entry) == TEXTS


def test_array_larger_than_the_buffer_is_streamed(tmp_path):
    records = [*numbered(30_000), {"text": "long" * 600_000}, {"text": "last"}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    done = convert(tmp_path / "a.json", tmp_path / "out", workers=0, compress=False)
    examples = map(Example.FromString, stored(*done.shards))
    read = [e.features.feature["text"].bytes_list.value[0].decode() for e in examples]
    assert read == [record["text"] for record in records]


def test_files_of_several_formats_are_converted_in_sorted_order(tmp_path):
    write_array_record(tmp_path / "in" / "c.array_record", numbered(3, "c"), "group_size:2")
    pq.write_table(pa.Table.from_pylist(numbered(3, "b")), tmp_path / "in" / "b.parquet")
    write_jsonl(tmp_path / "in" / "a.jsonl", numbered(3, "a"))
    (tmp_path / "in" / "README.txt").write_text("not data")
    expected = [record["text"] for name in "abc" for record in numbered(3, name)]
    assert texts(convert(tmp_path / "in", tmp_path / "text").entry) == expected
    done = convert(tmp_path / "in", tmp_path / "ids", tokenizer="bytes", add_bos=False)
    assert texts(done.entry) == [f"{text}$" for text in expected]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", [" a", "b\u2028c", "d"]),
        ("paragraph", [" a\nb\u2028c", "d"]),
        ("file", ["\n a\nb\u2028c\n \n\nd"]),
    ],
)
def test_plain_text_is_cut_into_records(tmp_path, unit, expected):
    (tmp_path / "a.txt").write_bytes("\ufeff\r\n a\r\nb\u2028c\r\n \r\n\r\nd".encode())
    assert texts(convert(tmp_path, tmp_path / "out", text_unit=unit).entry) == expected


def test_every_field_is_kept_unless_some_are_named(tmp_path):
    record = {"t": "é", "ids": [1, -2], "n": 3, "x": 0.5, "meta": {"a": [1]}, "gone": None}
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    assert plain(values(convert(path, tmp_path / "all").entry)) == [
        {"t": "é".encode(), "ids": [1, -2], "n": [3], "x": b"0.5", "meta": b'{"a": [1]}'}
    ]
    done = convert(path, tmp_path / "one", field="t")
    assert (done.fields, texts(done.entry)) == (("t",), ["é"])


CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"field": "q"}, {"tokenizer": "bytes"}),
        ({"field": "q"}, {"tokenizer": "bytes", "raw": True}),
        ({"field": "ids"}, {"raw": True, "compress": False}),
        ({"prompt": "q", "completion": "a"}, {}),
        ({"prompt": "q", "completion": "a"}, {"tokenizer": "bytes"}),
        ({"messages": "m"}, {}),
    ],
)
def test_shards_give_the_tokens_and_masks_of_the_input(tmp_path, keys, options):
    records = [{"q": text, "a": text[:2], "m": CHAT, "ids": [70_000, len(text)]} for text in TEXTS]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    expected = values({"path": path, **keys}, tokenizer="bytes")
    done = convert(path, tmp_path / "out", **keys, **options)
    assert plain(values(done.entry, tokenizer="bytes")) == plain(expected)
    assert done.tokens == (sum(map(len, expected)) if options else None)
    assert stored(*done.shards)[0].startswith(b"\0gm") == ("raw" in options)


def test_tokens_are_an_int64_list_as_maxtext_reads_them(tmp_path):
    done = convert(write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "out", tokenizer="bytes")
    (example,) = map(Example.FromString, stored(*done.shards))
    assert example.features.feature["text"].int64_list.value == [256, 97, 257]


@pytest.mark.parametrize("parts", [2, 7])
def test_parts_together_make_the_shards_of_one_run(tmp_path, parts):
    for name, count in {"a": 200, "b": 5, "c": 5, "d": 90}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", numbered(count, name))
    whole = convert(tmp_path / "*.jsonl", tmp_path / "whole", shard_mb=SMALL)
    done = [
        convert(tmp_path / "*.jsonl", tmp_path / "parts", shard_mb=SMALL, part=(part, parts))
        for part in range(parts)
    ]
    assert shards(tmp_path / "parts") == shards(tmp_path / "whole")
    assert sum(part.records for part in done) == whole.records == 300
    assert sum(part.records > 0 for part in done) >= min(parts, 5)
    assert not any(part.kept for part in done)


@pytest.mark.parametrize("parts", [2, 3, 40])
def test_a_folder_is_no_source_until_its_last_part_is_done(tmp_path, parts):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", numbered(200, name))
    for part in range(parts):
        done = convert(tmp_path / "*.jsonl", tmp_path / "out", shard_mb=SMALL, part=(part, parts))
        if part == 0:
            with pytest.raises(GrainmixError, match="is not finished"):
                grainmix.blend({"a": done.entry})
    assert len(grainmix.blend({"a": done.entry})) == 400


def test_rerun_makes_only_the_shards_that_are_missing_or_cut(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(300))
    first = convert(path, tmp_path / "out", shard_mb=SMALL)
    whole, (kept, missing, cut, *_) = shards(tmp_path / "out"), map(Path, first.shards)
    written = kept.stat().st_mtime_ns
    missing.unlink()
    cut.write_bytes(b"")
    again = convert(path, tmp_path / "out", shard_mb=SMALL)
    assert (again.records, again.kept) == (300, len(whole) - 2)
    assert (shards(tmp_path / "out"), kept.stat().st_mtime_ns) == (whole, written)
    assert convert(path, tmp_path / "out", shard_mb=SMALL).kept == len(whole)


@pytest.mark.slow
def test_kills_leave_only_whole_shards_and_a_rerun_finishes_the_same_output(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(15_000))
    convert(path, tmp_path / "whole", shard_mb=0.01, workers=0)
    whole, out = shards(tmp_path / "whole"), tmp_path / "out"
    arguments = ["convert", path, "--out", str(out), "--shard-mb", "0.01", "--workers"]
    chance = random.Random(0)
    for workers in "002":
        before = len(shards(out))
        with subprocess.Popen([sys.executable, "-m", "grainmix", *arguments, workers]) as process:
            wait_until(lambda before=before: len(list(out.glob("part*"))) > before)
            children = psutil.Process(process.pid).children()
            time.sleep(chance.uniform(0, 0.02))
            process.kill()
        assert len(shards(out)) < len(whole)
        assert shards(out).items() <= whole.items()
        assert len(children) == int(workers)
        wait_until(lambda children=children: all(map(has_ended, children)))
    done = json.loads(run_cli(*arguments, 2, "--json").stdout)
    assert (done["records"], shards(out)) == (15_000, whole)
    assert done["kept"] > 0
    assert not list(out.rglob("*.tmp"))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_full_disk_leaves_no_shard(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(5000))
    code = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (70_000, 70_000)); "
    code += "from grainmix.cli import main; main()"
    command = [sys.executable, "-c", code, "convert", path, "--out", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: {tmp_path}/out cannot be written")
    assert not shards(tmp_path / "out")


def test_shards_of_other_inputs_or_options_are_never_mixed_in(tmp_path):
    path, out = write_jsonl(tmp_path / "a.jsonl", numbered(200)), tmp_path / "out"
    with pytest.raises(GrainmixError, match="no field"):
        convert(path, out, field="typo")
    convert(path, out, shard_mb=SMALL)
    before = shards(out)
    with pytest.raises(GrainmixError, match="differs in: tokenizer"):
        convert(path, out, shard_mb=SMALL, tokenizer="bytes")
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    with pytest.raises(GrainmixError, match="differs in: inputs"):
        convert(path, out, shard_mb=SMALL)
    assert shards(out) == before
    assert texts(convert(path, out, shard_mb=SMALL, overwrite=True).entry) == TEXTS


def test_foreign_files_are_not_overwritten(tmp_path):
    path = write_array_record(tmp_path / "part-00000-00000.array_record", RECORDS)
    with pytest.raises(GrainmixError, match="folder of its own"):
        convert(path, tmp_path, overwrite=True)
    assert texts(path) == TEXTS


@pytest.mark.parametrize("tokenizer", [None, "bytes"])
def test_bad_records_give_file_and_line_or_are_skipped_up_to_the_limit(tmp_path, tokenizer):
    path = tmp_path / "a.jsonl.gz"
    bad = b'\n{"text": \n{"text": "\xff"}\n{"text": "\\ud800"}\n{"text": null}\n'
    path.write_bytes(gzip.compress(CLEAN + bad))
    options = {"field": "text", "tokenizer": tokenizer, "add_bos": False, "add_eos": False}
    options["shard_mb"] = 1e-6
    with pytest.raises(GrainmixError, match=r"a\.jsonl\.gz, line 8: it is not valid JSON"):
        convert(path, tmp_path / "out", **options)
    with pytest.raises(GrainmixError, match=r"line 11: .* limit of 3 bad"):
        convert(path, tmp_path / "out", **options, on_bad_record="skip", max_bad_records=3)
    done = convert(path, tmp_path / "out", **options, on_bad_record="skip", max_bad_records=4)
    assert (done.bad_records, texts(done.entry)) == (4, TEXTS)


LONG = jsonl(numbered(20_000))
BROKEN = {
    "a.jsonl.gz": (gzip.compress(LONG)[:-2000], "cut short"),
    "a.jsonl.zst": (zstandard.compress(LONG)[:-200], "cut short"),
    "utf-16.jsonl": (CLEAN.decode().encode("utf-16")[:-1], "not valid UTF-16"),
    "open.json": (ARRAY[:-1], "line 20 .the array is not closed"),
    "bad.json": (ARRAY.replace(b'"last"', b"last"), "not valid JSON at line 18"),
    "two.json": (ARRAY + ARRAY, "more follows the array"),
    "a.parquet": (b"PAR1", "not a Parquet file"),
    "a.array_record": (b"", "not an ArrayRecord file"),
    "a.txt": (b"fine\n\xe9\n", "line 2: it is not valid UTF-8.*Save the text as UTF-8"),
    "empty.jsonl": (b"\n", "no records"),
    "a.csv": (b"a,b", "is a CSV file"),
    "a.dat": (b"a,b", "--format"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_input_is_refused_and_leaves_no_shard(tmp_path, name):
    content, cause = BROKEN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GrainmixError, match=cause) as refusal:
        convert(tmp_path / name, tmp_path / "out")
    assert name in str(refusal.value)
    assert not shards(tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"part": (2, 2)}, "count from 0"),
        ({"shard_mb": 0}, "above 0"),
        ({"prompt": "q"}, "--completion"),
        ({"messages": "m", "tokenizer": "bytes"}, "grainmix pack"),
        ({"prompt": "q", "completion": "a", "raw": True}, "Leave out --raw"),
        ({"raw": True}, "tokenizer"),
        ({"text_unit": "lines"}, 'Did you mean "line"'),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, cause):
    with pytest.raises(GrainmixError, match=cause):
        convert(write_jsonl(tmp_path / "a.jsonl", RECORDS), tmp_path / "out", **options)


@pytest.mark.slow
def test_printed_entry_gives_the_real_corpus_as_tokenized_on_the_fly(tmp_path):
    path, gpt2 = shared("corpus/mgsm.jsonl"), "openai-community/gpt2"
    result = run_cli("convert", path, "--out", tmp_path / "sums", "--tokenizer", gpt2)
    assert result.stdout.startswith("2,500 records")
    entry = json.loads("{" + result.stdout.splitlines()[-1] + "}")["sums"]
    assert plain(values(entry)) == [t.ids.tolist() for t in values(path, tokenizer=gpt2)]


@pytest.mark.parametrize("tokenizer", [None, "bytes"])
def test_a_missing_field_offers_the_nearest_and_names_the_options(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text('{"question": "a", "answer": "b"}\n')
    with pytest.raises(GrainmixError, match=r'Did you mean "question"\? Name one with --field'):
        convert(tmp_path / "a.jsonl", tmp_path / "out", field="questoin", tokenizer=tokenizer)
