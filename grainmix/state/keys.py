"""The JSON keys of checkpoint format 1, each in the order of its class's fields.

A field may be renamed. Its key may not, since saved states and their digests hold the key.
"""

SETTINGS = (
    *("kind", "seed", "lanes", "global_batch_size", "seq_len", "packing", "overflow"),
    *("max_segments_per_seq", "max_tokens", "count", "max_total_tokens"),
    *("tokenizer", "tokenizer_name", "add_bos", "add_eos", "on_change", "grain_workers"),
    "max_prompt_length",
)
COUNTS = (
    *("records", "tokens", "truncated_records", "truncated_tokens"),
    *("dropped_records", "dropped_tokens", "bad_records"),
)
FINGERPRINT = ("files", "counts", "start", "stop", "reading", "ends", "sizes")
SOURCE = ("id", "seed", "fingerprint", "share", "started", "cap", "overflow", "totals", "inherited")
CHANGE = ("step", "cause", "summary", "mixture", "file", "settings", "renamed", "skipped")
RUN = ("settings", "unit", "stop", "sources", "recipe", "file_digest", "log")
CURSOR = ("next", "pieces", "strides", "credit", "counts")
LANE = ("step", "picks", "pending", "cursors", "ended")
