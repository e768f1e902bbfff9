"""Which of a source's records are left out: exclusions, filters and holdouts."""
