"""The recipe: what a mixture file says, parsed and frozen. Nothing here opens a source."""
