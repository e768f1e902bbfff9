"""Limits on input. Each is well above real use, and passing one is refused at once."""

MAX_RECIPE_BYTES = 32 << 20
"""Size of a mixture file or a manifest."""

MAX_NESTING = 40
"""Brackets open at one place of such a file. A level of groups takes two."""

MAX_SOURCES = 50_000
"""Sources in one mixture."""

MAX_INLINE_ENTRIES = 10_000
"""Excluded records, or values of one condition, that stand in the mixture itself."""

MAX_HOLDOUT = 1_000_000
"""Records that one source holds out for validation."""

MAX_RECORD_BYTES = 256 << 20
"""Size of one stored record."""

MAX_RECORDS = 1 << 48
"""Records in one source."""

MAX_INDEX_BYTES = 512 << 20
"""Size of a file of `grainmix index`, which takes about 100 bytes for each data file."""

MAX_FILES_TO_COUNT = 100_000
"""Files of one source that a host opens at the start of a new run, for want of an index."""

MAX_REMOTE_FILES_TO_COUNT = 10_000
"""The same for files in a bucket."""

MAX_BYTES_TO_COUNT = 100 << 30
"""Bytes of one source that a host then reads, where counting takes a read of the whole file."""

MAX_HOST_WAIT_SECONDS = 3600
"""How long a JAX process waits for the others to start, restore or write their part of a save."""
