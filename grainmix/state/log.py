"""Adding to a run's log of changes, within its limits."""

from dataclasses import replace

from grainmix.state.model import Cause, Change, Run

MAX_LOG_ENTRIES = 1000
MAX_SHARE_ENTRIES = 10_000
"""Calls of `set_shares` have a limit of their own, apart from `MAX_LOG_ENTRIES`."""

MAX_LOG_BYTES = 8 << 20
"""The limit for entries of `set_shares`, and again for all other entries."""


def logged(run: Run, change: Change) -> Run:
    """`run` with one more entry in its log, less the oldest ones if the log is full."""
    # Sized by names, not by the entries' text: paths may differ between hosts, logs may not.
    entry_bytes = 500 + sum(200 + len(name) for name in run.sources)
    entry_bytes += 100 * change.mixture.count('"weights":')
    edits = max(1, min(MAX_LOG_ENTRIES, MAX_LOG_BYTES // entry_bytes))
    calls = min(MAX_SHARE_ENTRIES, MAX_LOG_BYTES // (200 + 11 * len(run.sources)))
    log = (*run.log, replace(change, shares=run.shares))[-(edits + calls) :]
    if change.cause is not Cause.SET_SHARES:
        places = [at for at, entry in enumerate(log) if entry.cause is not Cause.SET_SHARES]
        log = log[places[-edits - 1] + 1 :] if len(places) > edits else log
    return replace(run, log=log)


def with_skip(run: Run, step: int, count: int) -> Run:
    """`run` with an entry for `count` batches that were skipped from `step` on."""
    summary, last = f"skipped {count:,} {'batch' if count == 1 else 'batches'}", run.log[-1]
    return logged(
        run, Change(step, Cause.SKIP, summary, last.mixture, last.file, run.arguments, {}, count)
    )
