"""The settings of a run, a row of its results, and clocks for time and memory."""

import operator
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_RELATIONS = {"≥": operator.ge, "≤": operator.le}


@dataclass(frozen=True)
class Bench:
    """Where the data goes, and how long to measure."""

    folder: Path
    quick: bool
    large: bool
    """Whether to run the cases at full size that are otherwise scaled down to save time."""
    weights: Path | None
    """A file whose lines begin with the weights of the case with thousands of sources."""
    release: Path | None
    """The folder that holds the released package. Without it, comparisons with it are left out."""
    formats: tuple[str, ...] = ()
    """The formats of the cases that take each in turn. The default is all."""

    def scaled(self, full: int, quick: int) -> int:
        return quick if self.quick else full


class Result(NamedTuple):
    """One row of the table."""

    what: str
    value: float
    unit: str
    target: tuple[str, float] | None = None
    detail: str = ""

    @property
    def met(self) -> bool | None:
        return bool(_RELATIONS[self.target[0]](self.value, self.target[1])) if self.target else None


def compare(
    what: str, rates: Mapping[str, float], name: str, base: str, least: float | None = None
) -> Result:
    """The speed of the entrant `name` as a multiple of that of `base`."""
    detail = f"{rates[name]:.3g} / {rates[base]:.3g} Mtok/s"
    target = None if least is None else ("≥", least)
    return Result(what, rates[name] / rates[base], f"× {base}", target, detail)


def timed(action: Callable[[], object], repeats: int = 1) -> float:
    """The least of some timings, in CPU seconds of all this process's threads."""
    times = []
    for _ in range(repeats):
        began = time.process_time()
        action()
        times.append(time.process_time() - began)
    return min(times)


def memory_mb(field: str = "VmHWM") -> float:
    """A figure of Linux's for this process. The default is its peak, mapped files included."""
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def reset_peak() -> float:
    """Starts the peak of memory afresh, and returns the MB that the process holds now."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory_mb()
