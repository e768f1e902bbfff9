"""Turns, lanes, read-ahead, packing and arrays: from a state to the next batch."""
