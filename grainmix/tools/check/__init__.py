"""`grainmix check`: the faults of a mixture and its data."""
