"""Compiling loops with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compiles `function` on first use, and keeps the machine code for later processes.

    Numba compiles a kernel again only when the kernel's own file changes. So keep kernels that
    call each other in one file, with the constants that they use.
    """
    try:
        return cast(F, numba.njit(function, cache=True, error_model="numpy"))
    except RuntimeError:  # neither the package's folder nor the home folder can be written
        return cast(F, numba.njit(function, error_model="numpy"))
