"""The changes that the planner cannot honour, each with its cause and a remedy."""

from collections.abc import Iterable

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.model import Run, State
from grainmix.state.selection import part_of
from grainmix.state.settings import Settings

AFRESH = 'or change the source\'s "restart" to start it afresh.'


def check_settings(saved: Settings, wanted: Settings) -> None:
    if saved.kind != wanted.kind:
        makers = {"rows": "a Loader", "records": "mix()"}
        raise GrainmixError(
            f"the state was saved by {makers[saved.kind]} and cannot go on in "
            f"{makers[wanted.kind]}. Restore it into {makers[saved.kind]}."
        )
    if saved.seed not in (None, wanted.seed):
        raise GrainmixError(
            f"the state was saved with seed {saved.seed} and the seed is now {wanted.seed}, "
            f"which would lose and repeat records. Use seed={saved.seed}. For another order of "
            'what is unread, change "reshuffle" in the mixture.'
        )
    if saved.tokenizer and wanted.tokenizer and saved.tokenizer != wanted.tokenizer:
        raise GrainmixError(
            f"the state was saved with tokenizer {printable(saved.tokenizer)} and it is now "
            f"{printable(wanted.tokenizer)}, which would cut records elsewhere. Use "
            f"{printable(saved.tokenizer_name or 'the saved tokenizer')} as before."
        )
    for key in ("add_bos", "add_eos") if saved.tokenizer and wanted.tokenizer else ():
        if (before := getattr(saved, key)) != getattr(wanted, key):
            raise GrainmixError(
                f"the state was saved with {key}={before}, and changing that would cut records "
                f"elsewhere. Use {key}={before}."
            )


def check_fingerprint(name: str, saved: Fingerprint, found: Fingerprint) -> None:
    if saved != found:
        raise GrainmixError(f"source {quote(name)}: {_difference(saved, found)}, {AFRESH}")


def check_holdout(name: str, before: int, found: str) -> None:
    """Refuses a larger holdout of records that were read, unless it was drawn from unread ones."""
    after, drawn = part_of(found, "holdout")
    if after > before and not drawn:
        raise GrainmixError(
            f'source {quote(name)} has been read, and its "holdout" would grow from {before:,} to '
            f"{after:,} records. Only the loader's own iterator can draw them from unread ones. "
            f'Resume that once with this mixture, or give this source "holdout": {before}.'
        )


def handed_over(name: str) -> GrainmixError:
    return GrainmixError(
        f"source {quote(name)} has handed its records over to other sources, so set_shares() "
        "cannot bring it back. Call set_shares(None), and give it a weight with update()."
    )


def check_cap(name: str, cap: int | None, size: int, first: int, ceiling: int) -> None:
    """A new order cannot end where the old one would have, if that is inside a pass under way."""
    passes, rest = divmod(cap or 0, size)
    if rest and first <= passes < ceiling:
        raise GrainmixError(
            f'source {quote(name)} would go on in a new order, and its "max_epochs" ends inside a '
            "pass that has begun, so it would give other records. Give it "
            f'"max_epochs": {passes + 1}.'
        )


def count_changed(file: str, saved: int, found: int) -> str:
    """The first half of the message for a file that gained or lost records."""
    what = printable(file) or "the dataset"
    return f"{what} had {saved:,} records when saved and has {found:,} now. Restore it"


def _difference(saved: Fingerprint, found: Fingerprint) -> str:
    counts = dict(zip(found.files, found.counts, strict=True))
    if missing := [file or "a dataset in memory" for file in saved.files if file not in counts]:
        return f"the path no longer matches {listing(missing)}. Restore what is missing"
    for file, count in zip(saved.files, saved.counts, strict=True):
        if counts[file] != count:
            return count_changed(file, count, counts[file])
    if (saved.start, saved.stop) != (found.start, found.stop):
        return (
            f"its slice kept records {saved.start:,}:{saved.stop:,} when saved and keeps "
            f"{found.start:,}:{found.stop:,} now. Restore the slice"
        )
    for key in sorted({*saved.reading, *found.reading}):
        before, after = saved.reading.get(key, "not set"), found.reading.get(key, "not set")
        if before != after:
            return f"{key} was {quote(before)} when saved and is {quote(after)} now. Restore it"
    ends = listing(dict.fromkeys([saved.files[0], saved.files[-1]])) or "the dataset"
    return f"the first or last record of {ends} is not what was saved. Restore the data"


def check_rename(former: list[str], names: list[str]) -> None:
    if len(former) > 1 and len(names) > 1:
        raise GrainmixError(
            f"the mixture drops {listing(map(quote, former))} and adds "
            f"{listing(map(quote, names))}, all with the same records, so which was renamed to "
            "which is in doubt. Rename one source at a time, with the others in the mixture under "
            "their old names."
        )


def check_sizes(run: Run, names: Iterable[str]) -> None:
    lanes = run.settings.lanes
    for name in names:
        size = run.limit(run.sources[name])
        if run.stop == "first_exhausted" and size < lanes:
            raise GrainmixError(
                f"source {quote(name)} gives {size:,} records, fewer than the {lanes:,} lanes, so "
                'stop "first_exhausted" would end some lanes at once. Use fewer lanes or '
                "another stop rule."
            )


def check_redeal(run: Run, lanes: int) -> None:
    streams = [n for n, s in run.sources.items() if s.fingerprint.is_sequential and run.is_bound(n)]
    if streams:
        raise GrainmixError(
            f"source {quote(streams[0])} is a stream, whose saved places belong to its "
            f"{run.settings.lanes} lanes and cannot be divided among {lanes}. Use "
            f"lanes={run.settings.lanes}, which works on any number of hosts."
        )


def check_lanes(state: State, needed: range | tuple[int, ...]) -> None:
    if missing := [lane for lane in needed if lane not in state.lanes]:
        raise GrainmixError(
            f"the state holds lanes {listing(state.lanes)} of {state.run.settings.lanes}, and "
            f"this host needs {listing(missing)}. Pass merge_states() of all hosts' states, or "
            "restore from a checkpoint that all hosts wrote."
        )


class NeedsAllLanes(GrainmixError):
    """A source is to begin an era or a view, and this host lacks the other lanes' cursors."""

    def __init__(self, name: str) -> None:
        self.name = name
        super().__init__(
            f"source {quote(name)} changes its records or its order, which needs to know how far "
            "every lane has read. Pass agree=, or restore all hosts from a checkpoint or from "
            "merge_states() of their states."
        )
