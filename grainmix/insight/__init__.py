"""What a mixture will do and what a run did, worked out with the loader's own parts."""
