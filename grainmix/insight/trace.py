"""The name that `grainmix.trace` had in release 0.1."""

from grainmix.tools.history.trace import trace as trace_step

__all__ = ["trace_step"]
