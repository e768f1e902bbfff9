"""Which errors of a file are transient and retried, and which are permanent."""

import errno

from grainmix.errors import GrainmixError

RETRY_SECONDS: tuple[float, ...] = (0.1, 0.3, 1, 3, 10, 30)

LASTING = (
    errno.ENOENT,
    errno.EACCES,
    errno.EPERM,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOSPC,
    errno.ECANCELED,  # a remote call that has had its retries
)
"""The faults of the system that trying again will not cure."""


class Unreadable(GrainmixError):
    """A fault of a file that trying again will not cure, unlike most kinds of `OSError`.

    The message follows the file's path, and gives the cause and a remedy.
    """


class Corrupt(GrainmixError):
    """Some of the records asked for are damaged. Others in the file may be sound."""
