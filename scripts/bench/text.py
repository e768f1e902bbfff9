"""Cases on text: tokenizing, indexing and converting."""

import functools
import itertools
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from bench.measure import Bench, Result, compare, timed
from bench.ours import ours
from bench.race import Batches, alone
from grainmix.formats.jsonl import JsonlFile
from grainmix.tools.demo.texts import paragraphs


def tokenizing(bench: Bench) -> Iterator[Result]:
    file = _jsonl(bench, bench.scaled(40, 1))
    texts = [json.loads(line)["text"] for line in file.read_text().splitlines()]

    def by_itself(encode: Callable[[list[str]], Any]) -> Batches:
        for at in itertools.cycle(range(0, len(texts), 256)):
            yield sum(map(len, encode(texts[at : at + 256])))

    for what, definition, encode in _tokenizers():
        options: dict[str, Any] = {"tokenizer": definition, "add_bos": False, "add_eos": False}
        rates = {
            "the tokenizer": alone(bench, by_itself(encode), 10, 4),
            "ours": alone(bench, ours(str(file), **options), 20, 4),
        }
        least = 0.5 if "tokenizers 1" in what else 0.85
        yield compare(f"JSONL, {what}", rates, "ours", "the tokenizer", least)


def _tokenizers() -> Iterator[tuple[str, str, Callable[[list[str]], Any]]]:
    """A name, a file, and the library's own quickest way to encode a batch."""
    import sentencepiece
    import tokenizers
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("google-t5/t5-small", "spiece.model")
    encode: Any = sentencepiece.SentencePieceProcessor(file).encode
    yield "T5 by SentencePiece", file, functools.partial(encode, return_type="numpy")
    file = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    engine = tokenizers.Tokenizer.from_file(file)
    encode = getattr(engine, "encode_batch_fast", None) or engine.compile().encode_batch
    name = f"GPT-2 by tokenizers {tokenizers.__version__}"
    yield name, file, functools.partial(encode, add_special_tokens=False)


def preparing(bench: Bench) -> Iterator[Result]:
    sizes = [n * bench.scaled(30, 1) for n in (1, 10)]
    files = [_jsonl(bench, size) for size in sizes]

    def index(file: Path) -> None:
        os.utime(file)  # so that no cached index fits
        JsonlFile(str(file))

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
