"""Choosing which source gives the next piece in a lane."""
