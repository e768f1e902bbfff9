"""Where a run stands, its JSON form, and upgrades of older forms. Nothing here reads a file."""
