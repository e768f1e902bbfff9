"""`grainmix index`: counting a corpus once."""
