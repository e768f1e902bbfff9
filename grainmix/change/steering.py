"""What the schedule and `set_shares` put in force at a step of a run, and warnings about that."""

import base64
import struct
from collections.abc import Mapping
from dataclasses import replace

from grainmix.errors import GrainmixError, listing, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import SHAPE, shape_at
from grainmix.recipe.timeline import Shape, Timeline, token_count_warnings
from grainmix.state.mixtures import outline
from grainmix.state.model import Run, SourceState
from grainmix.state.settings import Settings

_MOVES_SHOWN = 3


def timeline_of(mixture: Mixture, settings: Settings, step: int = 0, tokens: int = 0) -> Timeline:
    """The rest of a run of rows whose loader was given `settings`."""
    assert settings.global_batch_size
    assert settings.seq_len
    start = Shape(step, tokens, settings.global_batch_size, settings.seq_len)
    return Timeline(mixture.schedule, start)


def tokens_before(step: int, run: Run, mixture: Mixture, settings: Settings) -> int:
    """The token count. An imported run has none, and is taken to have had `settings` all along."""
    if run.settings.positions or not settings.positions:
        return run.tokens(step)
    return timeline_of(mixture, settings).tokens_at(step)


def shaped(settings: Settings, mixture: Mixture, step: int, tokens: int) -> Settings:
    """The loader's `settings` with the sizes that the schedule has set by then."""
    sizes = shape_at(step, tokens, mixture.schedule) if settings.positions else {}
    return replace(settings, **sizes) if sizes else settings  # type: ignore[arg-type]


def encode_shares(shares: Mapping[str, float], sources: Mapping[str, SourceState]) -> str:
    """Fixed shares as a log keeps them: in base64, one double for each source id."""
    by_id = {sources[name].id: share for name, share in shares.items() if name in sources}
    values = [by_id.get(number, 0.0) for number in range(max(by_id, default=-1) + 1)]
    return base64.b64encode(struct.pack(f"<{len(values)}d", *values)).decode()


def decode_shares(text: str, sources: Mapping[str, SourceState]) -> dict[str, float]:
    """The inverse of `encode_shares`, under the names that the sources have in `sources`."""
    try:
        by_id = dict(enumerate(struct.iter_unpack("<d", base64.b64decode(text))))
    except (ValueError, struct.error):
        raise GrainmixError("the state's log is damaged. Restore an unedited checkpoint.") from None
    shares = ((name, by_id.get(source.id, (0.0,))[0]) for name, source in sources.items())
    return {name: share for name, share in shares if share} if text else {}


def steered(mixture: Mixture, run: Run) -> Mixture:
    """`mixture` with the run's fixed shares, less those of sources that it no longer lists."""
    shares = decode_shares(run.shares, run.sources)
    return mixture.with_fixed_shares({n: s for n, s in shares.items() if n in mixture.leaves})


def fixed_share_warnings(old: Run, mixture: Mixture, is_edited: bool) -> list[str]:
    """Says what becomes of the shares from `set_shares` when the mixture is edited."""
    if not (old.shares and is_edited):
        return []
    if not mixture.fixed_shares:
        return ["no source that set_shares() named is left, so the mixture's weights apply again."]
    gone = decode_shares(old.shares, old.sources).keys() - mixture.fixed_shares.keys()
    without = f", without {listing(map(quote, sorted(gone)))}" if gone else ""
    return [
        f"the shares from set_shares() stay in force{without}, so weights and new sources have "
        "no effect. Call set_shares() again, or set_shares(None) to use the weights."
    ]


def schedule_warnings(
    old: Run, mixture: Mixture, settings: Settings, step: int, tokens: int, is_edited: bool
) -> list[str]:
    """Warns of a schedule that will not do what it seems to, given the loader's `settings`."""
    if not settings.positions:
        return []
    warnings = token_count_warnings(mixture.schedule)
    if not mixture.schedule:
        return warnings
    is_new = not (old.log and old.settings.positions)
    in_force = shaped(settings, mixture, step, tokens)
    warnings += [
        f"the loader's {key} of {value:,} is overridden by the schedule, which has set "
        f"{getattr(in_force, key):,}. Edit that entry, or add one for step {step:,}."
        for key in SHAPE
        if (value := getattr(settings, key)) != getattr(in_force, key)
        if (not step if is_new else value != getattr(old.arguments, key))
    ]
    if not is_new and (is_edited or in_force.positions != old.settings.positions):
        before = timeline_of(outline(old.log[-1].mixture), old.settings, step, tokens)
        warnings += _moved_entries(mixture, before, timeline_of(mixture, settings, step, tokens))
    return warnings


def _moved_entries(mixture: Mixture, before: Timeline, after: Timeline) -> list[str]:
    now, moves = after.shapes[0].step, []
    for number, entry in enumerate(mixture.schedule, 1):
        if entry.clock == "step":
            verb, step = ("begins", entry.start)
            if step <= now:
                verb, step = "ends its ramp", entry.start + entry.ramp
            if step > now and (old := before.tokens_at(step)) != (new := after.tokens_at(step)):
                moves.append(
                    f"entry {number} {verb} (step {step:,}) at {new:,} tokens, not {old:,}"
                )
    more = f"; {len(moves) - _MOVES_SHOWN:,} more move too" * (len(moves) > _MOVES_SHOWN)
    return [
        f"the new shape of a batch moves the schedule: {'; '.join(moves[:_MOVES_SHOWN])}{more}. "
        'An entry keyed by "tokens" stays at its token count.'
    ] * bool(moves)
