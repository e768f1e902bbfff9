"""Turning the pieces that a lane draws into rows, arrays and batches."""
