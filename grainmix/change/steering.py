"""What is in force at a step of a run: the shape of a batch, fixed shares and the unit."""

import base64
import struct
from collections.abc import Mapping
from dataclasses import replace

from grainmix.change.facts import SourceFacts
from grainmix.errors import GrainmixError, printable, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import shape_at
from grainmix.recipe.timeline import Shape, Timeline
from grainmix.state.mixtures import outline
from grainmix.state.model import Run, SourceState
from grainmix.state.settings import Settings


def timeline_of(mixture: Mixture, settings: Settings, step: int = 0, tokens: int = 0) -> Timeline:
    """The rest of a run of rows whose loader was given `settings`."""
    assert settings.global_batch_size
    assert settings.seq_len
    start = Shape(step, tokens, settings.global_batch_size, settings.width)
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
    """`mixture` with the run's fixed shares, less those of sources that it no longer lists.

    If `mixture` leaves its unit open and the run has had weights, it takes the run's unit too.
    """
    if mixture.unit == "by_format" and run.log and not outline(run.log[-1].mixture).is_union:
        mixture = mixture.with_unit(run.unit)
    shares = decode_shares(run.shares, run.sources)
    return mixture.with_fixed_shares({n: s for n, s in shares.items() if n in mixture.leaves})


def with_unit_of(mixture: Mixture, sources: Mapping[str, SourceFacts]) -> Mixture:
    """Settles a unit of "by_format": tokens if the `sources` are token files, and else records."""
    if mixture.unit != "by_format":
        return mixture
    tokens = [name for name, source in sources.items() if source.is_token_file]
    if tokens and (others := [name for name in sources if not sources[name].is_token_file]):
        raise GrainmixError(
            f"{printable(mixture.file or 'mixture')}: a blend's weights count tokens over token "
            f"files, such as {quote(tokens[0])}, and records over other files, such as "
            f'{quote(others[0])}. For both kinds, write the long form with "unit": "tokens" or '
            '"records", or use load_mixture(blend).with_unit("tokens").'
        )
    return mixture.with_unit("tokens" if tokens else "records")
