"""What the commands compute, with the loader's own parts."""
