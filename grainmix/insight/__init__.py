"""Keeps the import path `grainmix.tools.history.trace` of release 0.1 working."""
