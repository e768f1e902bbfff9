"""The option `--transforms`, which gives a command the functions that a mixture names."""

import importlib
import os
import sys
from typing import Annotated, Any

import typer

from grainmix.errors import GrainmixError, printable, quote, shown, suggest

Transforms = Annotated[
    list[str] | None,
    typer.Option(
        help="A function that the mixture names, or a dict of them.", metavar="MODULE:NAME"
    ),
]


def imported(names: list[str] | None) -> dict[str, Any]:
    """Imports each `module:name`, from the working directory too. The module may be a .py file."""
    functions: dict[str, Any] = {}
    for text in names or ():
        where, _, name = text.rpartition(":")
        if not (where and name):
            raise typer.BadParameter(
                "give a module and a name in it, such as augment:fim.", param_hint="--transforms"
            )
        module = _import(where)
        if not hasattr(module, name):
            hint = suggest(name, (known for known in vars(module) if not known.startswith("_")))
            raise GrainmixError(f"{printable(where)} has no {quote(name)}. {hint}")
        found = getattr(module, name)
        named = dict(found) if hasattr(found, "items") else {name: found}
        if not all(map(callable, named.values())):
            raise GrainmixError(
                f"{printable(text)} is {shown(found)}. Name a function, or a dict of functions."
            )
        functions |= named
    return functions


def _import(where: str) -> Any:
    folder, name = os.path.split(where.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))  # it stays, as worker processes import it too
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise GrainmixError(
            f"--transforms: {printable(where)} cannot be imported ({type(error).__name__}: "
            f"{printable(error)}). Give a module that Python can import from here, or a .py file."
        ) from error
