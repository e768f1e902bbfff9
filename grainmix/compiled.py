"""Compiling loops with Numba."""

import contextlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F, nogil: bool = False) -> F:
    """Compiles `function` on first use, and keeps the machine code for later processes if it can.

    Numba compiles a kernel again only when the kernel's own file changes. So keep kernels that
    call each other in one file, with the constants that they use.
    """
    plain: Any = numba.njit(function, nogil=nogil, **_OPTIONS)
    try:
        kept: Any = numba.njit(function, cache=True, nogil=nogil, **_OPTIONS)
    except RuntimeError:  # neither the package's folder nor the home folder can be written
        return cast(F, plain)

    def compile(types: tuple[Any, ...]) -> Any:
        try:
            return type(kept).compile(kept, types)
        except (OSError, EOFError, pickle.UnpicklingError):  # the cache is full, shut or damaged
            _drop_index(kept.stats.cache_path, function.__qualname__)
            if types not in kept.overloads:  # a failure to save comes after compiling
                plain.compile(types)
                kept.add_overload(plain.overloads[types])
            return kept.overloads[types].entry_point

    kept.compile = compile
    return cast(F, kept)


def long_kernel(function: F) -> F:
    """A `kernel` that lets other threads run. Getting the GIL back can take 5 ms."""
    return kernel(function, nogil=True)


def helper(function: F) -> F:
    """Marks a function that only kernels call. It compiles sooner, as Python needs no way in."""
    marked: F = register_jitable(error_model="numpy")(function)
    return marked


def _drop_index(folder: str, name: str) -> None:
    """Numba writes a kernel's index first, so after a failure it may point to outdated code."""
    with contextlib.suppress(OSError):
        for index in Path(folder).glob(f"*.{name}-*.nbi"):
            index.unlink()
