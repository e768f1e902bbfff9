"""Which errors of a file are transient and retried, and which are permanent."""

import errno
import logging
import time
from collections.abc import Callable
from typing import Any

import tenacity

from grainmix.errors import GrainmixError, printable

log = logging.getLogger("grainmix")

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


def retrying(
    is_transient: Callable[[Any], bool],
    where: Callable[[Any], str],
    sleep: Callable[[float], Any] = time.sleep,
) -> tenacity.Retrying:
    """Takes a call, and makes it again after each of `RETRY_SECONDS` while its error is transient.

    Args:
        where: Takes the error, and gives the start of the warning about it.
    """

    def warn(attempt: Any) -> None:
        error = attempt.outcome.exception()
        cause = printable(error) or type(error).__name__
        message = "%s: a read failed (%s). Trying again in %g s."
        log.warning(message, where(error), cause, attempt.upcoming_sleep)

    return tenacity.Retrying(
        sleep=sleep,
        stop=tenacity.stop_after_attempt(len(RETRY_SECONDS) + 1),
        wait=lambda attempt: (*RETRY_SECONDS, 0)[attempt.attempt_number - 1],
        retry=tenacity.retry_if_exception(is_transient),
        before_sleep=warn,
        reraise=True,
    )
