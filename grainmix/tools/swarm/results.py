"""Which cells of a table are the runs' names, their shares and their last losses."""

import fnmatch
import math
import re
import statistics
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from grainmix.errors import listing, quote, suggest
from grainmix.tools.swarm.tables import Table, as_number, words

_NAMES = ("run", "run name", "name", "run id", "id")
_STEPS = ("step", "global step", "train global step", "steps", "iteration", "iter")
_METRICS = ("metric", "key", "tag", "task", "source", "variable")
_VALUES = ("value", "loss")
_UNFINISHED = {"crashed", "failed", "killed", "running", "preempted", "pending", "scheduled"}
_LOSS = {"loss", "losses", "bpb", "nll", "ppl", "perplexity"}
_HELD_OUT = {"eval", "evaluation", "val", "valid", "validation", "test", "holdout", "dev"}
_TRAINING = {"train", "training", "learning", "config", "param", "params", "scale", "aux", "z"}
_VAGUE = _LOSS | _HELD_OUT | {"avg", "mean", "macro", "total", "final", "metric", "metrics"}
_CHART = re.compile(r"(.+?) - (.+)")


class Results(NamedTuple):
    """The losses that a table has for the runs that finished."""

    losses: dict[str, dict[str, float]]
    unfinished: list[str]
    strangers: list[str]
    """The names in the table that are of no known run."""


def read_shares(table: Table) -> dict[str, dict[str, float]]:
    """The shares of each run, by the run's name."""
    key = _column(table, (*_NAMES, "index")) or table.columns[0]
    columns = [c for c in table.numeric() if c != key and c.strip() not in ("", "seed")]
    columns = [c for c in columns if c.startswith("share/")] or columns
    shares: dict[str, dict[str, float]] = {}
    for line, row in table.rows.items():
        found = {c.removeprefix("share/"): table.number(line, c) for c in columns if c in row}
        total = sum(found.values())
        if not (0.97 < total < 1.03 or 97 < total < 103) or min(found.values()) < 0:
            cause = f"the shares ({listing(columns)}) sum to {total:g}, or one is below 0."
            remedy = "Give a column of names, and shares that sum to 1 or 100."
            raise table.fault(f"{cause} {remedy}", line)
        if key not in row or _label(row[key]) in shares:
            raise table.fault(f"the run has no name of its own under {quote(key)}. Give one.", line)
        shares[_label(row[key])] = found
    return shares


def read_losses(
    table: Table, runs: Collection[str], sources: Collection[str], patterns: Sequence[str]
) -> Results:
    """Each run's losses at its last step.

    Args:
        patterns: Name the columns to take. With none, the validation losses are taken.
    """
    table = _by_metric(_by_run(table))
    key, names = _run_names(table, runs)
    step, state = _column(table, _STEPS), _column(table, ("state", "status"))
    numeric = [column for column in table.numeric() if column not in (key, step)]
    tasks = [t for pattern in patterns for t in matching(pattern, numeric, table)]
    tasks = list(dict.fromkeys(tasks)) or _loss_columns(table, numeric, sources)
    last: dict[tuple[str, str], tuple[float, float]] = {}
    unfinished = set()
    for line, row in table.rows.items():
        if (run := names.get(_label(row.get(key)))) is None:
            continue
        if str(row.get(state or "")).lower() in _UNFINISHED:
            unfinished.add(run)
            continue
        at = _step(table, line, step) if step and step in row else -1
        for task in (task for task in tasks if task in row):
            loss, before = table.number(line, task), last.get((run, task))
            if before and at == before[0] == -1 and str(loss) != str(before[1]):
                cause = f"{quote(run)} has a second value of {quote(task)}."
                raise table.fault(f'{cause} Delete a row, or add a column "step".', line)
            if not before or at >= before[0]:
                last[run, task] = at, loss
    losses: dict[str, dict[str, float]] = {}
    for (run, task), (_, loss) in last.items():
        losses.setdefault(run, {})[task] = loss
    unfinished -= losses.keys()
    for task in tasks:
        ends = {run: last[run, task] for run in losses if (run, task) in last}
        usual = statistics.median_high([at for at, _ in ends.values()] or [0])
        for run, (at, loss) in ends.items():
            if min(at, usual) >= 0 and abs(at - usual) > 0.02 * usual and math.isfinite(loss):
                unfinished.add(run)
    strangers = {_label(cell) for cell in table.cells(key)} - names.keys()
    finished = {run: losses[run] for run in runs if run in losses and run not in unfinished}
    return Results(finished, sorted(unfinished), sorted(strangers))


def matching(pattern: str, columns: Sequence[str], table: Table) -> list[str]:
    """The columns that `pattern` names: in full, with wildcards, or by the words in them."""
    found = [c for c in columns if c == pattern] or fnmatch.filter(columns, pattern)
    if not found and len(found := [c for c in columns if _holds(c, pattern)]) > 1:
        found = [c for c in found if set(words(c)) - _VAGUE == set(words(pattern))] or found
    if not found:
        raise table.fault(f"no loss is named {quote(pattern)}. {suggest(pattern, columns)}")
    if len(found) > 1 and not re.search(r"[*?\[]", pattern):
        raise table.fault(f"{quote(pattern)} could be {listing(found)}. Name one, or use *.")
    return found


def _holds(column: str, name: str) -> bool:
    return f" {' '.join(words(name))} " in f" {' '.join(words(column))} "


def _loss_columns(table: Table, columns: Sequence[str], sources: Collection[str]) -> list[str]:
    """The validation losses of single tasks, or else of all tasks together."""
    varied = [c for c in columns if len(set(map(str, table.cells(c)))) > 1]
    named = {c: {w for s in sources if _holds(c, s) for w in words(s)} for c in varied}
    own = {c: set(words(c)) - named[c] for c in varied}  # a source may be called "dev" or "train"
    losses = [c for c in varied if own[c] & _LOSS]
    losses = [c for c in losses if own[c] & _HELD_OUT or not own[c] & _TRAINING]
    plain = [c for c in losses if not own[c] & {"ppl", "perplexity"}] or losses
    held_out = [c for c in plain if own[c] & _HELD_OUT] or plain
    specific = [c for c in held_out if named[c] or own[c] - _VAGUE]
    if not (found := specific or [c for c in varied if c in sources] or held_out):
        remedy = f"Choose with --task, from: {listing(columns, 20)}."
        raise table.fault(f"no column is named like a validation loss. {remedy}")
    return found


def _column(table: Table, names: Iterable[str]) -> str | None:
    columns = {" ".join(words(column)): column for column in reversed(table.columns)}
    return next((columns[name] for name in names if name in columns), None)


def _label(cell: Any) -> str:
    return re.sub(r"(?<=\d)\.0$", "", str(cell))


def _step(table: Table, line: int, column: str) -> float:
    cell = re.sub(r"[,\s]", "", str(table.rows[line][column]))  # thousands may be set apart
    return table.number(line, column) if (step := as_number(cell)) is None else step


def _run_names(table: Table, runs: Collection[str]) -> tuple[str, dict[str, str]]:
    """The column that names the most runs, and the run that each of its cells names."""

    def run_in(cell: str, is_number: bool) -> str | None:
        numbers = re.findall(r"(?<![a-z])run[-_ ]?(\d+)", "run" * is_number + cell.lower())
        numbered = f"run-{int(numbers[-1]):03}" if numbers else None
        return cell if cell in runs else numbered if numbered in runs else None

    found = {}
    for number, column in enumerate(table.columns):
        heading = " ".join(words(column))
        is_name, may_count = heading in _NAMES, heading in (*_NAMES, "index") or not number
        cells = {c for c in map(_label, table.cells(column)) if may_count or not c.isdecimal()}
        runs_in = {cell: run_in(cell, is_name and cell.isdecimal()) for cell in cells}
        found[column] = {cell: run for cell, run in runs_in.items() if run is not None}
    found.pop(_column(table, _STEPS) or "step", None)
    is_named = {c: any(not cell.isdecimal() for cell in cells) for c, cells in found.items()}
    key = max(found, key=lambda c: (is_named[c], bool(found[c] and c), len(found[c])), default="")
    if not found.get(key):
        raise table.fault(f'no column names the runs ({listing(runs, 3)}). Add a column "run".')
    return key, found[key]


def _by_run(table: Table) -> Table:
    """Turns the export of a chart, whose columns are "RUN - METRIC", into a row for each cell."""
    series = {c: m.groups() for c in table.columns if (m := _CHART.fullmatch(c))}
    if len(series) < len(table.columns) - 1 or len(series) < 2:
        return table
    step = next((column for column in table.columns if column not in series), None)
    cells = (
        {"run": run, "step": row.get(step or "", line), metric: row[column]}
        for line, row in table.rows.items()
        for column, (run, metric) in series.items()
        if column in row and not metric.endswith(("__MIN", "__MAX"))
    )
    return Table(table.file, dict(enumerate(cells, 1)))


def _by_metric(table: Table) -> Table:
    """Turns a column of metrics' names and a column of values into a column for each metric."""
    metric, value = _column(table, _METRICS), _column(table, _VALUES)
    if metric is None or value is None:
        return table
    rows = {}
    for line, row in table.rows.items():
        if metric in row and value in row:
            name = str(row[metric]) if words(value) == ["value"] else f"{value}/{row[metric]}"
            rows[line] = {k: v for k, v in row.items() if k not in (metric, value)}
            rows[line][name] = row[value]
    return Table(table.file, rows)
