"""Limits on input. Each is well above real use, and passing one is refused at once."""

MAX_RECIPE_BYTES = 32 << 20
"""Size of a mixture file or a manifest."""

MAX_NESTING = 40
"""Brackets open at one place of such a file. A level of groups takes two."""

MAX_SOURCES = 50_000
"""Sources in one mixture."""

MAX_RECORD_BYTES = 256 << 20
"""Size of one stored record."""

MAX_RECORDS = 1 << 48
"""Records in one source."""
