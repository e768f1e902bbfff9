"""The options that all decoders of a run share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from grainmix.errors import GrainmixError, whole_number
from grainmix.text.tokenizers.interface import Tokenizer
from grainmix.text.transform import Transforms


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
    vocab_size: int | None = None
    """As the user gave it. See `id_limit`."""
    transforms: Transforms = field(default_factory=dict)
    seed: int = 0
    """The seed of the run, for transforms that take `rng`."""
    only_tokens: bool = False
    """True makes every value a `Tokens` even without a tokenizer, for a `Loader` and `pack`."""
    only_lengths: bool = False
    """True for a replay that looks at no ids. Token files then give zeros in their place."""

    def __post_init__(self) -> None:
        for name in ("add_bos", "add_eos", "shuffle"):
            if (value := getattr(self, name)) not in (True, False):
                raise GrainmixError(f"{name} is {value!r}. Give True or False.")
        if self.vocab_size is not None:
            whole_number("vocab_size", self.vocab_size)

    @property
    def id_limit(self) -> int | None:
        """The size of the model's vocabulary, if it is known."""
        return self.vocab_size or (self.tokenizer.vocab_size if self.tokenizer else None)

    @property
    def wants_tokens(self) -> bool:
        """Whether records must become token ids."""
        return not self.whole or self.only_tokens or self.tokenizer is not None
