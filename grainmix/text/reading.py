"""The options that all decoders of a run share, and each source's warnings about its records."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from grainmix.errors import GrainmixError, quote
from grainmix.text.pairs import PairShape
from grainmix.text.tokenizers.interface import Tokenizer
from grainmix.text.transform import Transforms

log = logging.getLogger("grainmix")

_MAX_WARNINGS = 20


@dataclass(frozen=True)
class Reading:
    """The tokenizer, transforms and other options with which a run reads all of its sources."""

    whole: bool
    """True for `mix()` and `blend()`, which deliver values rather than rows."""
    tokenizer: Tokenizer | None = None
    add_bos: bool = True
    add_eos: bool = True
    shuffle: bool = True
    length: Callable[[Any], int] | None = None
    pair_shape: PairShape | None = None
    """Set for a `Loader` of preference pairs, which takes no other source."""
    takes_pairs: bool = True
    logs: bool = True
    """If False, warnings about records are counted but not logged."""
    transforms: Transforms = field(default_factory=dict)
    seed: int = 0
    """The seed of the run, for transforms that take `rng`."""
    only_tokens: bool = False
    """True makes every value a `Tokens` even without a tokenizer, as `pack` needs."""

    def __post_init__(self) -> None:
        for name in ("add_bos", "add_eos", "shuffle"):
            if (value := getattr(self, name)) not in (True, False):
                raise GrainmixError(f"{name} is {value!r}. Give True or False.")

    @property
    def wants_tokens(self) -> bool:
        """Whether records must become token ids."""
        return not self.whole or self.only_tokens or self.tokenizer is not None


class RecordWarnings:
    """Counts the warnings about one source's records, and logs the first of each kind."""

    def __init__(self, source: str, logs: bool) -> None:
        self._who, self._logs = f"source {quote(source)}", logs
        self.counts = Counter[str]()
        """For each warning, the number of records that it was about."""

    def add(self, warning: str) -> None:
        if warning not in self.counts:
            if len(self.counts) >= _MAX_WARNINGS:  # a warning may quote a record's own words
                return
            if self._logs:
                log.warning("grainmix: %s: %s.", self._who, warning)
        self.counts[warning] += 1
