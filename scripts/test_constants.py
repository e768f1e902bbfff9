"""Shows that the golden tests notice a change of any constant that decides the order of batches.

    python scripts/test_constants.py          # all constants
    python scripts/test_constants.py Feistel  # those whose name has this word

Each constant is changed in a copy of the package. The script fails if the golden tests still pass,
if they fail for another reason than a different result, or if the constant is not in the code.
"""

import contextlib
import io
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]


class Constant(NamedTuple):
    """An edit of the package's source, and the golden runs that should notice it."""

    name: str
    old: str
    """Must occur exactly once in the package."""
    new: str
    runs: str = ""
    """An expression for pytest's -k. It only saves time."""


CONSTANTS = [
    Constant("token grant of a row", "settings.width // 8", "settings.width // 7"),
    Constant("token grant of mix()", "settings.width else 256", "settings.width else 257"),
    Constant("nesting threshold, up", "FLAT_UP_TO = 64", "FLAT_UP_TO = 65", "sources-"),
    Constant("nesting threshold, down", "FLAT_UP_TO = 64", "FLAT_UP_TO = 63", "sources-"),
    Constant("nesting branches", "_BRANCHES = 16", "_BRANCHES = 17", "sources-"),
    Constant("inner nesting threshold", "(_BRANCHES if above", "(17 if above", "sources-"),
    Constant("empty component's weight", "min(weights) * 1e-9", "min(weights) * 1e-8"),
    Constant("lane's start, seed", '"lane", lane, step)', '"Lane", lane, step)'),
    Constant("lane's start, step", '"lane", lane, step)', '"lane", lane, 0)', "redeal"),
    Constant("lane's start, offset", "step) % 2**30 + 2**30", "step) % 2**30 + 2**30 + 1"),
    Constant("nested mix's start", "[0], path[-1])", "[0], path[-1] + 1)", "sources-"),
    Constant("mixer rank, share", "return -source.share,", "return source.share,"),
    Constant("mixer rank, seed", "source.seed or 0, source.f", "0, source.f", "tied"),
    Constant("mixer rank, fingerprint", "0, source.fingerprint.digest, name", "0, name", "tied"),
    Constant("source seed", '"source", name, *', '"Source", name, *'),
    Constant("seed's width", '"little") >> 11', '"little") >> 12'),
    Constant("pass key", " * _GOLDEN + (seed", " + (seed"),
    Constant("hash shift", "x ^ (x >> 31)", "x ^ (x >> 32)"),
    Constant("Feistel rounds", "for n in range(1, 7)", "for n in range(1, 9)"),
    Constant("Feistel keys", "for n in range(1, 7)", "for n in range(2, 8)"),
    Constant("Feistel noise", "(row + noise) % height", "(row + (noise >> u64(1))) % height"),
    Constant("Feistel grid", "(size - u64(1))) + u64(1)  # exact", "(size)) + u64(1)  # exact"),
    Constant("MaxText's rounds", "seed % _WORD, _ROUNDS)", "seed % _WORD, 6)", "maxtext"),
    Constant(
        "MaxText's seed",
        "inherited[0] + numbers[kept]",
        "inherited[0] + 0 * numbers[kept]",
        "maxtext",
    ),
    Constant("choices of best fit", "CHOICES = 64", "CHOICES = 128"),
    Constant("block of turns", "BLOCK = 1024", "BLOCK = 1023"),
    Constant("re-deal runs", "_MAX_RUNS = 4", "_MAX_RUNS = 5", "redeal"),
    Constant(
        "re-deal fair share", "len(spans)) // count + 1", "len(spans)) // count + 2", "redeal"
    ),
    Constant("re-deal first lane", "(first_lane + turn) % count", "turn", "redeal"),
    Constant("ramp stairs", "MAX_STAIRS = 100", "MAX_STAIRS = 101", "stairs"),
    Constant("blend's seed", '"blend", run)', '"Blend", run)', "blend"),
    Constant("blend's seed of a pass", '"blend", run)', '"blend", 0)', "blend"),
    Constant("blend's key of a half", "(key + middle)", "(key + low)", "blend"),
    Constant("pack's seed of pieces", '(seed, "pieces")', '(seed, "Pieces")', "pack-"),
    Constant("pack's seed of rows", '(seed, "rows")', '(seed, "Rows")', "pack-"),
]


def golden_tests(folder: Path, runs: str) -> tuple[int, str]:
    """Runs the golden tests on the copy in `folder`, up to the first failure.

    Each call has a new process, forked from a server that has imported only the dependencies.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["grain", "hypothesis", "jax", "numba", "pydantic", "pytest"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_run_pytest, folder, runs).result()


def _run_pytest(folder: Path, runs: str) -> tuple[int, str]:
    os.chdir(folder)
    os.environ["COLUMNS"] = "300"  # pytest cuts its summary to this width
    sys.path.insert(0, str(folder))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main(["tests/golden", "-xq", "--tb=line", "-k", runs])
    return int(status), output.getvalue()


def copy_project(source: Path, copy: Path) -> Path:
    """Copies Numba's cache too, so that only the kernels of an edited file are compiled again."""
    for name in ("grainmix", "tests/golden"):
        shutil.copytree(source / name, copy / name)
    for name in ("pyproject.toml", "tests/conftest.py", "tests/support.py"):
        shutil.copy2(source / name, copy / name)
    return copy


def check(constant: Constant, folder: Path) -> tuple[bool, str]:
    """Whether a golden test caught the change, and which test or why none did."""
    texts = {path: path.read_text() for path in (folder / "grainmix").rglob("*.py")}
    places = [path for path, text in texts.items() for _ in range(text.count(constant.old))]
    if len(places) != 1:
        return False, f"{constant.old!r} occurs {len(places)} times. Update this script."
    places[0].write_text(texts[places[0]].replace(constant.old, constant.new))
    status, output = golden_tests(folder, constant.runs)
    if status == 0:
        return False, "the golden tests still pass. Add a run that depends on this constant."
    if not (failure := re.search(r"^FAILED \S+\[(\S+)\] - .*assert \[", output, re.MULTILINE)):
        return False, f"the changed code does not run:\n{output}"
    return True, failure[1]


def main(word: str = "") -> int:
    chosen = [constant for constant in CONSTANTS if word in constant.name]
    if not chosen:
        sys.exit(f"No constant has {word!r} in its name.")
    with tempfile.TemporaryDirectory() as temporary:
        unchanged = copy_project(ROOT, Path(temporary, "unchanged"))
        status, output = golden_tests(unchanged, "")
        if status:
            sys.exit(f"The golden tests fail with no change:\n{output}")
        caught = 0
        for number, constant in enumerate(chosen):
            passed, detail = check(constant, copy_project(unchanged, Path(temporary, str(number))))
            print(f"{'caught' if passed else 'FAILED'}  {constant.name}: {detail}", flush=True)
            caught += passed
    print(f"{caught} of {len(chosen)} changes were caught.")
    return int(caught < len(chosen))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
