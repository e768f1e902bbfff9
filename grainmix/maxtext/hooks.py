"""Replacing functions of MaxText at run time. None is a declared API, so each is checked."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from grainmix.errors import GrainmixError, printable

TESTED_VERSION = "0.2.7"


class Hook(NamedTuple):
    """A function of MaxText, with the names of the parameters that we rely on."""

    module: str
    name: str
    parameters: tuple[str, ...]

    def find(self) -> Callable[..., Any]:
        """The function, refused if it has moved or its parameters have changed."""
        path = f"maxtext.{self.module}"
        try:
            module = importlib.import_module(path)
        except ImportError as error:
            if (error.name or "").startswith("maxtext."):
                raise moved(f"{error.name} is missing") from error
            raise GrainmixError(
                f"{path} cannot be imported ({printable(error)}). Install the packages that "
                "MaxText needs for it."
            ) from error
        function: Callable[..., Any] | None = getattr(module, self.name, None)
        if not callable(function):
            raise moved(f"{path} has no {self.name}()")
        found = tuple(inspect.signature(function).parameters)
        if found[: len(self.parameters)] != self.parameters:
            raise moved(
                f"{path}.{self.name} takes ({', '.join(found)}) and not "
                f"({', '.join(self.parameters)})"
            )
        return function


def check_installed() -> None:
    if importlib.util.find_spec("maxtext") is None:
        raise GrainmixError(
            "MaxText is not installed here. Install grainmix into the environment in which your "
            f"MaxText job runs. Version {TESTED_VERSION} is tested, and needs Python 3.12."
        )


def moved(what: str) -> GrainmixError:
    """The error for a MaxText whose insides are not as expected."""
    version = getattr(sys.modules.get("maxtext"), "__version__", "of unknown version")
    return GrainmixError(
        f"grainmix cannot hook into MaxText {version}: {what}. Install maxtext=={TESTED_VERSION}, "
        "or call grainmix.loaders_from_config(config.get_keys()) from the trainer."
    )


@contextlib.contextmanager
def replaced(replacements: Mapping[Hook, Callable[..., Any]]) -> Iterator[None]:
    """Replaces each function wherever MaxText has imported it, after checking all of them.

    A replacement takes the original function, and then the arguments of the call.
    """
    originals = {hook: hook.find() for hook in replacements}
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("maxtext.")]
    with contextlib.ExitStack() as undo:
        for hook, original in originals.items():
            for module in modules:
                if getattr(module, "__dict__", {}).get(hook.name) is original:
                    vars(module)[hook.name] = functools.partial(replacements[hook], original)
                    undo.callback(vars(module).__setitem__, hook.name, original)
        yield
