"""The JSON keys of a state, each tuple in the order of its class's fields.

A field may be renamed. Its key may not, since saved states and their digests hold the key.
"""

SETTINGS = (
    *("kind", "seed", "lanes", "global_batch_size", "seq_len", "packing", "overflow"),
    *("max_segments_per_seq", "max_tokens", "count", "max_total_tokens"),
    *("tokenizer", "tokenizer_name", "add_bos", "add_eos", "on_change", "grain_workers"),
    *("max_prompt_length", "even_end", "warmup_steps", "warmup_tokens"),
)
COUNTS = (
    *("records", "tokens", "truncated_records", "truncated_tokens"),
    *("dropped_records", "dropped_tokens", "bad_records"),
    *("excluded_records", "filtered_records"),
)
FINGERPRINT = (
    "files",
    "counts",
    "start",
    "stop",
    "reading",
    "ends",
    "sizes",
    "samples",
    "adopted",
    "compressed",
)
SOURCE = (
    *("id", "seed", "fingerprint", "share", "started", "cap", "overflow", "totals", "inherited"),
    *("eras", "blocks", "selection"),
)
CHANGE = (
    *("step", "cause", "summary", "mixture", "file", "settings", "renamed", "skipped"),
    *("adopted", "selected", "shares", "at_tokens"),
)
RUN = (
    *("settings", "unit", "stop", "sources", "recipe", "file_digest", "log", "revision"),
    *("token_offset", "shares", "extra"),
)

FORMAT_2 = frozenset(
    {
        *("even_end", "excluded_records", "filtered_records", "eras", "blocks", "selection"),
        *("adopted", "selected", "deposit", "stream", "max_prompt_length"),
        *("warmup_steps", "warmup_tokens", "shares", "at_tokens", "extra"),
    }
)
"""Keys that are written only when they are not empty. A state that has none is of format 1."""

FIRST_MIXTURE = frozenset(
    {
        *("sources", "unit", "stop", "max_epochs", "schedule"),
        *("step", "weights", "ramp"),
    }
)
FIRST_SOURCE = frozenset(
    {
        *("path", "data", "sources", "weight", "max_epochs", "slice", "shuffle", "format"),
        *("field", "prompt", "completion", "messages", "transform", "overflow", "tokens"),
    }
)
"""The keys of a mixture with its schedule, and of a source, that a log of format 1 may hold."""

IGNORABLE = frozenset({"samples", "compressed"})
"""More keys that are written only when they are not empty. Readers of format 1 pass over them."""
