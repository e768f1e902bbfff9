"""Cases on text: tokenizing, indexing and converting."""

import functools
import itertools
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from bench.measure import Result, alone, speeds, timed
from bench.peers import ours
from bench.workloads import Bench
from grainmix.demo.texts import paragraphs
from grainmix.sources.jsonl import JsonlShard

_TOKENIZER = "openai-community/gpt2"


def tokenizing(bench: Bench) -> Iterator[Result]:
    import tokenizers
    from huggingface_hub import hf_hub_download

    file = _jsonl(bench, bench.scaled(40, 1))
    texts = [json.loads(line)["text"] for line in file.read_text().splitlines()]
    definition = hf_hub_download(_TOKENIZER, "tokenizer.json")
    engine = tokenizers.Tokenizer.from_file(definition)
    encode = getattr(engine, "encode_batch_fast", None) or engine.compile().encode_batch

    def by_itself() -> Iterator[int]:
        for at in itertools.cycle(range(0, len(texts), 256)):
            yield sum(map(len, encode(texts[at : at + 256], add_special_tokens=False)))

    rates = {
        "alone": alone(bench, by_itself(), 20, 4),
        "ours": alone(
            bench, ours(str(file), tokenizer=definition, add_bos=False, add_eos=False), 40, 4
        ),
    }
    ratio, detail = rates["ours"] / rates["alone"], speeds(rates, "ours", "alone")
    yield Result("Tokenizing JSONL with GPT-2", ratio, "× the tokenizer", ("≥", 0.85), detail)


def preparing(bench: Bench) -> Iterator[Result]:
    sizes = [n * bench.scaled(30, 1) for n in (1, 10)]
    files = [_jsonl(bench, size) for size in sizes]

    def index(file: Path) -> None:
        os.utime(file)  # so that no cached index fits
        JsonlShard(str(file))

    small, large = (timed(functools.partial(index, file), 3) for file in files)
    detail = f"{sizes[1]} MB in {large:.2f} s"
    yield Result("Index a file 10 times larger", large / small, "× the time", ("≤", 12), detail)
    (small, least), (large, most) = map(_convert, files)
    detail = f"{sizes[1]} MB in {large:.1f} s"
    yield Result("Convert a file 10 times larger", large / small, "× the time", ("≤", 12), detail)
    yield Result(
        "  memory", most / least, "× the memory", ("≤", 1.2), f"{most:.0f} / {least:.0f} MB"
    )


def _convert(file: Path) -> tuple[float, float]:
    """Seconds, and the peak MB of all its processes together."""
    options = ["--out", f"{file}.out", "--overwrite", "--shard-mb", "8"]
    os.utime(file)
    command = [sys.executable, "-m", "grainmix", "convert", str(file), *options]
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.03)
    assert process.returncode == 0, "the conversion failed"
    return time.perf_counter() - began, peak / 2**20


def _jsonl(bench: Bench, megabytes: int) -> Path:
    """Documents of about 3 kB, each of paragraphs drawn from Python's own help and library."""
    file = bench.folder / f"text-{megabytes}.jsonl"
    if not file.exists():
        pool, draw = list(itertools.chain(*paragraphs().values())), random.Random(0)
        with file.open("w") as out:
            while out.tell() < megabytes << 20:
                text = "\n\n".join(draw.choices(pool, k=draw.randint(1, 25)))
                out.write(json.dumps({"text": text}) + "\n")
    return file
