"""Saving and restoring an iterator through Orbax."""
