"""The record at a position of a pass. Nothing here reads a file."""
