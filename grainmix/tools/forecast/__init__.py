"""`grainmix plan` and `grainmix weights`: what a mixture will deliver."""
