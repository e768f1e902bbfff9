"""The arguments of a `Loader` or of `mix()` that a state holds."""

from dataclasses import dataclass, replace
from typing import Literal

from grainmix.errors import GrainmixError

PACKINGS = ("best_fit", "concat", "none")
OVERFLOWS = ("split", "truncate", "drop")
PAIR_LAYOUTS = ("maxtext", "joined")

CUTTING = (
    "seq_len",
    "packing",
    "overflow",
    "max_segments_per_seq",
    "max_prompt_length",
    "balance_steps",
    "pad_documents_to",
    "pair_layout",
    "one_segment",
)
"""The settings that decide how records are cut into pieces and placed."""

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
    """For preference pairs, the part of `seq_len` that holds the prompt."""
    even_end: bool = False
    """Whether lanes share out the end of each pass, and stop rules apply over all lanes."""
    warmup_steps: int | None = None
    warmup_tokens: int | None = None
    """The budget of `batch_by_tokens` at step 0. It reaches `max_tokens` at `warmup_steps`."""
    balance_steps: int | None = None
    """How many steps a lane plans at once, if more than one."""
    pad_documents_to: int | None = None
    """Each piece takes a multiple of so many places, if that is more than one."""
    one_segment: bool | None = None
    pair_layout: str | None = None
    """Is "joined" if a pair's prompt and answer share `seq_len`. None for MaxText's layout."""

    def budget(self, step: int) -> int | None:
        """The budget of `batch_by_tokens` at a step."""
        if not (self.max_tokens and self.warmup_tokens and self.warmup_steps):
            return self.max_tokens
        rise = (self.max_tokens - self.warmup_tokens) * min(step, self.warmup_steps)
        return self.warmup_tokens + rise // self.warmup_steps

    def for_pairs(self) -> "Settings":
        """These settings for preference pairs, which come one to a row."""
        if self.pair_layout == "joined":
            return replace(self, packing="none")
        seq_len = self.seq_len or 0
        prompt = self.max_prompt_length or seq_len // 2
        if not 0 < prompt < seq_len:
            raise GrainmixError(
                f"max_prompt_length is {prompt:,}, which leaves no room for an answer. Give less "
                f"than seq_len, {seq_len:,}."
            )
        return replace(self, max_prompt_length=prompt, packing="none")

    @property
    def is_in_step(self) -> bool:
        """Whether all hosts are at the same step. Under `mix()`, each host has its own."""
        return self.kind == "rows"

    @property
    def has_pairs(self) -> bool:
        return bool(self.max_prompt_length) or self.pair_layout == "joined"

    @property
    def cuts_records(self) -> bool:
        """Whether records are cut into pieces. Pairs, and the records of `mix()`, stay whole."""
        return self.kind == "rows" and not self.has_pairs

    @property
    def width(self) -> int:
        """The places in one row of a batch, or 0 if that is not known. A pair has two answers."""
        seq_len = self.seq_len or 0
        return 2 * seq_len - (self.max_prompt_length or 0) if self.has_pairs else seq_len

    @property
    def positions(self) -> int | None:
        """The places in a global batch, padding included. None if its shape is not known."""
        return (self.global_batch_size or 0) * self.width or None

    @property
    def segment_limit(self) -> int:
        """The most documents in a row, or 0 for any number."""
        return (self.max_segments_per_seq or 0) * self.cuts_records

    @property
    def essential(self) -> "Settings":
        """These settings, with those that cannot alter a batch at their defaults."""
        return replace(self, tokenizer_name=None, on_change="allow")
