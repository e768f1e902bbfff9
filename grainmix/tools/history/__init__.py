"""`grainmix inspect`, `diff` and `trace`: what a checkpoint says of its run."""
