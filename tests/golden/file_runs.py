"""The golden runs over files: text, `pack`, a MaxText run, and the samples of stored formats.

Paths are relative to the folder that `data.write_files` fills.
"""

import itertools
import os
import tempfile

import grainmix
from tests.golden.data import BAD, edited, ids, trio, with_holes
from tests.golden.loader_runs import PACKINGS, UNITS
from tests.golden.runs import Call, chain, rows, stream

TOKENS = {
    "web": {"path": "web/*.array_record", "weight": 5},
    "code": {"path": "code", "weight": 3},
    "math": {"path": "math/0.array_record", "weight": 2},
}
TEXT = {
    "texts": {"path": "texts.jsonl", "weight": 2},
    "pairs": {"path": "pairs.jsonl", "weight": 2, "prompt": "q", "completion": "a"},
    "chats": {"path": "chats.jsonl", "weight": 1, "messages": "chat"},
}
CONVERSIONS = {
    "converted-tokens": {"inputs": "texts.jsonl", "tokenizer": "bytes"},
    "converted-pairs": {"inputs": "pairs.jsonl", "prompt": "q", "completion": "a"},
}


def write_samples(folder):
    """Writes the samples that the release made. Only the recorder calls this."""
    grainmix.pack(TEXT, folder / "packed", seq_len=96, size=40, seed=5, tokenizer="bytes")
    for name, options in CONVERSIONS.items():
        grainmix.convert(out=folder / name, **options)
        plan = folder / name / ".convert" / "plan.json"
        plan.write_text(plan.read_text().replace(os.getcwd(), "/data"))
    for lock in folder.rglob("*.lock"):
        lock.unlink()


def text():
    for packing, unit in itertools.product(PACKINGS, UNITS):
        start = {"mixture": {"sources": TEXT, "unit": unit}, "tokenizer": "bytes", "seq_len": 80}
        yield chain(
            f"text-{packing}-{unit}",
            rows,
            {**start, "packing": packing, "provenance": True, "steps": 8},
            {"seq_len": 48, "lanes": 2},
            {"overflow": "drop"},
        )
    split = {**TEXT, "pairs": {**TEXT["pairs"], "overflow": "split"}}
    yield {"text-bare": rows(split, tokenizer="bytes", seq_len=32, add_bos=False, add_eos=False)}
    budget = {"max_tokens": 120, "count": "loss", "max_total_tokens": 300}
    start = {"mixture": TEXT, "tokenizer": "bytes", "steps": 15}
    yield chain("text-mix", stream, start, {})
    yield chain("text-budget", stream, {**start, "budget": budget}, {})
    yield {"text-untokenized": stream(TEXT, 40)}


def array_records():
    for packing, unit in itertools.product(PACKINGS, UNITS):
        start = {"mixture": {"sources": TOKENS, "unit": unit}, "packing": packing, "steps": 20}
        yield chain(f"files-{packing}-{unit}", rows, start, {"lanes": 2})
    yield chain("files-mix", stream, {"mixture": TOKENS}, {})


def maxtext():
    for shuffle in (True, False):

        def imported(shuffle=shuffle):
            return grainmix.import_maxtext("maxtext/50", TOKENS, seed=7, shuffle=shuffle)

        start = {"mixture": TOKENS, "shuffle": shuffle, "after": imported}
        yield chain(
            f"maxtext-shuffle={shuffle}",
            rows,
            {**start, "hosts": 2, "steps": 1, "packing": "concat"},
            {"hosts": 1, "lanes": 4, "steps": 30, "packing": "best_fit"},
        )


def packing():
    def packed(mixture, **options):
        def pack_and_read():
            with tempfile.TemporaryDirectory() as folder:
                file = grainmix.pack(mixture, folder, **options)["train"]
                once = {"sources": {"rows": {"path": file.path}}, "max_epochs": 1}
                run = rows(once, None, seq_len=options["seq_len"], shuffle=False, packing="none")
                return [file.rows, file.tokens, run.play({})[0]["batches"]]

        return Call(pack_and_read)

    holes = edited(trio(), web={"data": with_holes(ids("web", 61), BAD, None)})
    yield {
        "pack-holes": packed(holes, seq_len=24, on_bad_record="skip"),
        "pack": packed(TOKENS, seq_len=24),
        "pack-passes": packed(TOKENS, seq_len=24, size=250, seed=4, max_segments_per_seq=3),
        "pack-truncate": packed(TOKENS, seq_len=16, overflow="truncate"),
        "pack-drop": packed(TOKENS, seq_len=16, overflow="drop"),
        "pack-text": packed(TEXT, seq_len=64, tokenizer="bytes"),
    }


def samples():
    for packing in PACKINGS:
        start = {"mixture": "packed/train.parquet", "seq_len": 96, "packing": packing, "steps": 3}
        yield chain(f"sample-packed-{packing}", rows, start, {"seq_len": 200}, {"seq_len": 40})
    yield {"sample-packed-mix": stream("packed/train.parquet", 30)}
    yield chain("sample-converted-tokens", rows, {"mixture": "converted-tokens"}, {})
    pairs = {"pairs": {"path": "converted-pairs", "prompt": "q", "completion": "a"}}
    start = {"mixture": pairs, "tokenizer": "bytes", "seq_len": 64}
    yield chain("sample-converted-pairs", rows, start, {})
    for name in ("maxtext", "long"):
        start = {"mixture": f"{name}.json", "tokenizer": "bytes", "seq_len": 96, "steps": 6}
        yield chain(f"sample-{name}-form", rows, start, {})
    yield {"sample-string-form": rows("web/*.array_record,0.3;code/*,0.7")}

    def split(name):
        blend = grainmix.blend(grainmix.load_mixture("manifest.json", split=name), 60)
        return blend.read(range(60))

    yield {"sample-manifest": Call(lambda: [split("train"), split("valid")])}


GROUPS = (text, array_records, maxtext, packing, samples)
