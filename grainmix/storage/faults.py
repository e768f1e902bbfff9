"""The lasting faults of a file, which are not retried."""

from grainmix.errors import GrainmixError


class Unreadable(GrainmixError):
    """A fault of a file that trying again will not cure, unlike most kinds of `OSError`.

    The message follows the file's path, and gives the cause and a remedy.
    """


class Corrupt(GrainmixError):
    """Some of the records asked for are damaged. Others in the file may be sound."""
