"""How often a run trained on given records, and in which steps."""
