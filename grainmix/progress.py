"""A progress bar on standard error, for work that keeps a person waiting."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from grainmix.errors import printable

_SHOWING = threading.Lock()


@contextmanager
def progress(
    title: str, total: int | None, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar. Only a terminal shows one, and one at a time."""
    console = Console(stderr=True)
    if not (console.is_terminal and _SHOWING.acquire(blocking=False)):
        yield lambda amount: None
        return
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn() if in_bytes else bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    try:
        redirect = sys.stdout.isatty()  # or lines meant for a file would go to the terminal
        bar = bars.Progress(*columns, console=console, transient=True, redirect_stdout=redirect)
        with bar:
            task = bar.add_task(printable(title), total=total)
            yield lambda amount: bar.advance(task, amount)
    finally:
        _SHOWING.release()
