"""Which rows are this host's, and messages among hosts."""
