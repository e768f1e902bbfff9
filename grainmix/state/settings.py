"""The arguments of a `Loader` or of `mix()` that a state holds."""

from dataclasses import dataclass, replace
from typing import Literal

PACKINGS = ("best_fit", "concat", "none")
OVERFLOWS = ("split", "truncate", "drop")

CUTTING = ("seq_len", "packing", "overflow", "max_segments_per_seq", "max_prompt_length")
"""The settings that decide how records are cut into pieces."""

BUDGET = ("max_tokens", "count", "max_total_tokens", "warmup_steps", "warmup_tokens")
"""The settings of `batch_by_tokens`, which has an `overflow` too."""


@dataclass(frozen=True)
class Settings:
    """The arguments that shape batches. None is "does not apply" or "not known"."""

    kind: Literal["rows", "records"]
    """A `Loader` makes rows, and `mix()` whole records."""
    seed: int | None
    lanes: int
    global_batch_size: int | None = None
    seq_len: int | None = None
    packing: str | None = None
    overflow: str | None = None
    max_segments_per_seq: int | None = None
    max_tokens: int | None = None
    count: str | None = None
    max_total_tokens: int | None = None
    tokenizer: str | None = None
    """What identifies the tokenizer, wherever it is kept."""
    tokenizer_name: str | None = None
    """The file or hub name that it was last loaded from."""
    add_bos: bool = True
    add_eos: bool = True
    on_change: str = "allow"
    grain_workers: int = 1
    """The processes of `mp_prefetch` on each host. Each runs one lane of a `mix()`."""
    max_prompt_length: int | None = None
    """Set for preference pairs. `seq_len` is then the room for a prompt and both its answers."""
    even_end: bool = False
    """Whether lanes share out the end of the data, and stop rules apply over all lanes."""
    warmup_steps: int | None = None
    warmup_tokens: int | None = None
    """The budget of `batch_by_tokens` at step 0. It reaches `max_tokens` at `warmup_steps`."""

    def budget(self, step: int) -> int | None:
        """The budget of `batch_by_tokens` at a step."""
        if not (self.max_tokens and self.warmup_tokens and self.warmup_steps):
            return self.max_tokens
        rise = (self.max_tokens - self.warmup_tokens) * min(step, self.warmup_steps)
        return self.warmup_tokens + rise // self.warmup_steps

    @property
    def is_in_step(self) -> bool:
        """Whether all hosts are at the same step. Under `mix()`, each host has its own."""
        return self.kind == "rows"

    @property
    def positions(self) -> int | None:
        """The places in a global batch, padding included. None if its shape is not known."""
        return (self.global_batch_size or 0) * (self.seq_len or 0) or None

    @property
    def segment_limit(self) -> int:
        """The most documents in a row, or 0 for any number. A preference pair counts as one."""
        return 0 if self.max_prompt_length else self.max_segments_per_seq or 0

    @property
    def essential(self) -> "Settings":
        """These settings, with those that cannot alter a batch at their defaults."""
        return replace(self, tokenizer_name=None, on_change="allow")
