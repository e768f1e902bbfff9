"""Finding, opening and selecting a source's records."""
