"""Refusing a schedule or an edit that would not do what it seems to, and warning of the rest."""

import functools
import json
import math
from collections.abc import Mapping

from grainmix.change.facts import SourceFacts
from grainmix.change.report import Report
from grainmix.change.steering import decode_shares, timeline_of
from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.recipe.checks import misread_shares
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import SHAPE
from grainmix.state.mixtures import outline
from grainmix.state.model import Run, SourceState
from grainmix.state.settings import Settings

_MOST_BATCHES = 50_000_000
_MOST_RECORDS = 10_000_000_000
"""No run has so many steps, where a step is a batch, or else one record of one host."""

_MOVES_SHOWN = 3


def review(
    old: Run, new: Run, mixture: Mixture, arguments: Settings, step: int, is_edited: bool
) -> list[str]:
    """Refuses a start or change that looks like a mistake. Returns warnings about one that is not.

    Args:
        old: The saved run, whose sources have their new names. Its log is empty at a start.
        arguments: The loader's settings, before the schedule overrides any.
    """
    tokens = new.tokens(step)
    check_entries(mixture, step, tokens, arguments.kind == "rows" or bool(arguments.max_tokens))
    warnings = [
        f"source {quote(name)} gives nothing: its max_epochs comes to less than one record."
        for name, source in new.sources.items()
        if source.cap == 0 and name in mixture.leaves
    ]
    warnings += _overridden_arguments(old, new, arguments, step)
    if not old.log or not (is_edited or old.settings.positions != new.settings.positions):
        return warnings
    before = outline(old.log[-1].mixture)
    if any(_share_jumps(old, name, source) for name, source in new.sources.items()):
        _check_new_ramps(before, mixture, step, tokens)
    _check_overridden_weights(before, mixture, step, tokens)
    warnings += _missed_skips(before, mixture, step)
    warnings += _fixed_shares(old, mixture) if old.shares and is_edited else ()
    if old.settings.positions and mixture.schedule:
        warnings += _moved_entries(before, mixture, old.settings, arguments, step, tokens)
    return warnings


def check_entries(mixture: Mixture, step: int = 0, tokens: int = 0, batched: bool = True) -> None:
    """Refuses a coming entry of the schedule with tokens for steps, or with shares for weights."""
    weighted, most = mixture.with_fixed_shares({}), _MOST_BATCHES if batched else _MOST_RECORDS
    for number, entry in enumerate(mixture.schedule, 1):
        if entry.elapsed(step, tokens) > entry.ramp:
            continue
        for key, value in (("step", entry.start), ("ramp", entry.ramp)):
            if entry.clock == "step" and value >= max(most, 10 * step):
                raise GrainmixError(
                    f'{_entry(mixture, number)} has "{key}": {value:,}, which counts steps and '
                    'looks like a token count. Write "tokens" in place of "step", and give both '
                    "the start and the ramp in tokens. With mix(), give the number of steps."
                )
        if round(sum(entry.weights.values()), 3) in (1, 100):
            end = {"step": step, "tokens": tokens, entry.clock: entry.start + entry.ramp}
            shares = functools.partial(weighted.shares, end["step"], tokens=end["tokens"])
            if fault := misread_shares(entry.weights, mixture.entries, shares):
                raise GrainmixError(f"{_entry(mixture, number)} {fault}")


def kept_unit(given: Mixture, run: Run, sources: Mapping[str, SourceFacts]) -> list[str]:
    """Warns that a blend of token files counts records, because the run began that way."""
    if (
        given.unit == "by_format"
        and run.unit == "records"
        and all(s.is_token_file for s in sources.values())
    ):
        return [
            "the blend's weights count records, as they have in this run. To count tokens from "
            'here on, as Megatron does, resume with load_mixture(blend).with_unit("tokens").'
        ]
    return []


def _entry(mixture: Mixture, number: int) -> str:
    return f"{printable(mixture.file or 'mixture')}: schedule entry {number}"


def _share_jumps(old: Run, name: str, source: SourceState) -> bool:
    before = old.sources[name].share if name in old.sources else 0
    return not math.isclose(before, source.share, rel_tol=0.01)


def _check_new_ramps(before: Mixture, after: Mixture, step: int, tokens: int) -> None:
    """Refuses a new ramp of which the run has missed a stair, so that it would be a jump."""
    known = {entry.when for entry in before.schedule if entry.ramp}
    for number, entry in enumerate(after.schedule, 1):
        now = entry.start + entry.elapsed(step, tokens)
        if entry.ramp and entry.when not in known and now >= entry.stairs()[0]:
            at = f"step {step:,}" if entry.clock == "step" else f"{tokens:,} tokens"
            raise GrainmixError(
                f"{_entry(after, number)} has a new ramp from {entry.when}, and the run is at "
                f"{at}, so the weights would jump. A schedule counts from the start of the run. "
                f'To ramp from here, write "{entry.clock}": {now}, or in a running job a later '
                'point. To jump, remove "ramp".'
            )


def _check_overridden_weights(before: Mixture, after: Mixture, step: int, tokens: int) -> None:
    """Refuses an edit of a weight that a later entry, which is past and unedited, has replaced."""

    def history(mixture: Mixture) -> dict[str, dict[str, float | None]]:
        """For each source and group, the weights that it has had, by when they were set."""
        weights: dict[str, dict[str, float | None]]
        weights = {name: {"": node.source.weight} for name, node in mixture.entries.items()}
        for entry in mixture.full_schedule:
            for name in entry.weights if entry.elapsed(step, tokens) >= entry.ramp else ():
                weights[name][entry.when] = entry.weights[name]
        return weights

    saved = history(before)
    for name, weights in history(after).items():
        old, (*earlier, last) = saved.get(name, {}), weights
        is_edited = any(old.get(when, weights[when]) != weights[when] for when in earlier)
        if name not in saved and weights[""] and weights[last] == 0:  # by a past "replace"
            is_edited = all(name not in entry.weights for entry in after.schedule)
        if is_edited and old.get(last, 0 if name not in saved else None) == weights[last]:
            number = max(n for n, e in enumerate(after.schedule, 1) if e.when == last)
            entry = json.dumps({"step": step, "weights": {name: weights[earlier[-1]]}})
            raise GrainmixError(
                f"{_entry(after, number)} ({last}) is past and has replaced the weight of "
                f"{quote(name)}, so the edit of its earlier weight would have no effect. Undo that "
                f"edit, and before any entry that starts later, add one such as {entry}."
            )


def _missed_skips(before: Mixture, after: Mixture, step: int) -> list[str]:
    known = {entry.start for entry in before.schedule if entry.skip}
    return [
        f"{_entry(after, number)} skips from {entry.when}, and the run is at step {step:,}. To "
        "drop the batches before this step too, resume from an earlier checkpoint."
        for number, entry in enumerate(after.schedule, 1)
        if entry.skip and entry.start < step and entry.start not in known
    ]


def _fixed_shares(old: Run, mixture: Mixture) -> list[str]:
    """Says what becomes of the shares from `set_shares` when the mixture is edited."""
    if not mixture.fixed_shares:
        return ["no source that set_shares() named is left, so the mixture's weights apply again."]
    gone = decode_shares(old.shares, old.sources).keys() - mixture.fixed_shares.keys()
    without = f", without {listing(map(quote, sorted(gone)))}" if gone else ""
    return [
        f"the shares from set_shares() stay in force{without}, so weights and new sources have "
        "no effect. Call set_shares() again, or set_shares(None) to use the weights."
    ]


def _overridden_arguments(old: Run, new: Run, arguments: Settings, step: int) -> list[str]:
    """Warns of a size that the loader was newly given, and that the schedule has replaced."""
    is_new = not (old.log and old.settings.positions)
    return [
        f"the loader's {key} of {value:,} is overridden by the schedule, which has set "
        f"{getattr(new.settings, key):,}. Edit that entry, or add one for step {step:,}."
        for key in SHAPE
        if (value := getattr(arguments, key)) != getattr(new.settings, key)
        if (not step if is_new else value != getattr(old.arguments, key))
    ]


def _moved_entries(
    before: Mixture, after: Mixture, saved: Settings, arguments: Settings, step: int, tokens: int
) -> list[str]:
    """Warns of entries keyed by step that a new shape of batch puts at another token count."""
    old, new = timeline_of(before, saved, step, tokens), timeline_of(after, arguments, step, tokens)
    moves = []
    for number, entry in enumerate(after.schedule, 1):
        has_begun = entry.start <= step
        verb, at = (
            ("ends its ramp", entry.start + entry.ramp) if has_begun else ("begins", entry.start)
        )
        if entry.clock == "step" and at > step and old.tokens_at(at) != new.tokens_at(at):
            counts = f"{new.tokens_at(at):,} tokens, not {old.tokens_at(at):,}"
            moves.append(f"entry {number} {verb} (step {at:,}) at {counts}")
    more = f"; {len(moves) - _MOVES_SHOWN:,} more move too" * (len(moves) > _MOVES_SHOWN)
    return [
        f"the new shape of a batch moves the schedule: {'; '.join(moves[:_MOVES_SHOWN])}{more}. "
        'An entry keyed by "tokens" stays at its token count.'
    ] * bool(moves)


def check_policy(old: Run, after: Mixture, on_change: str, report: Report) -> None:
    """Refuses an edit of the mixture that `on_change` does not allow."""
    removed = set()
    if on_change == "add_only":
        before, now = outline(old.log[-1].mixture), (report.step, old.tokens(report.step))
        live = set(before.shares(now[0], tokens=now[1])) & after.leaves.keys()
        removed = (_leaving(after, *now) - _leaving(before, *now)) & live
        removed |= {change.name for change in report.sources if change.action == "removed"}
    if on_change == "strict" or removed:
        what = f"to remove {listing(sorted(removed))}" if removed else "any change"
        raise GrainmixError(
            f'on_change="{on_change}" refuses {what}, and the mixture changed: '
            f'{report.describe(with_places=False)}. Undo the edit, or use on_change="allow".'
        )


def _leaving(mixture: Mixture, step: int, tokens: int) -> set[str]:
    """The sources that the schedule has at weight 0 at some time after `step`."""
    switches = [switch.present for switch in mixture.switches(step, tokens)]
    absent = (
        mixture.leaves.keys() - mixture.with_fixed_shares({}).shares(step, tokens=tokens).keys()
    )
    staying_out = absent - switches[0].keys() if switches else set()
    return staying_out | {name for switch in switches for name, has in switch.items() if not has}
