"""Writing text sources, and reading a source back in order."""

import json
import subprocess
import sys
import time

import grainmix

TEXTS = ["one", "line\u2028and\u2029paragraph\x85ends", " ", "naïve 数据", "a\nb\r\nc", "last"]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def write_jsonl(path, records):
    path.write_bytes(jsonl(records))
    return str(path)


def numbered(count, name="record"):
    return [{"text": f"{name} {n} " + "x" * (n * 7 % 23)} for n in range(count)]


def one_pass(entry):
    """A mixture of one source, which is a path or an entry."""
    keys = entry if isinstance(entry, dict) else {"path": str(entry)}
    return {"sources": {"s": {"max_epochs": 1, **keys}}}


def values(entry, **options):
    records = iter(grainmix.mix(one_pass(entry), shuffle=False, **options))
    try:
        return [record.value for record in records]
    finally:
        records.close()


def text_of(ids):
    """Byte tokens as text, with ^ for BOS and $ for EOS."""
    return bytes({256: ord("^"), 257: ord("$")}.get(i, i) for i in ids.tolist()).decode()


def texts(entry, **options):
    read = values(entry, tokenizer="bytes", add_bos=False, add_eos=False, **options)
    return [text_of(tokens.ids) for tokens in read]


def start_python(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
