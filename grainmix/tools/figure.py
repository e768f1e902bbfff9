"""The file that `--plot` writes: its formats, its style, and what it may replace."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grainmix.errors import GrainmixError, printable
from grainmix.extras import Extra
from grainmix.storage import fs

FORMATS = ("png", "svg", "pdf")

_CREATOR = "grainmix --plot"
"""Marks our pictures, which are the only files that a new picture may replace."""
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
}


def check_format(path: str) -> str:
    format = os.path.splitext(path)[1][1:].lower()
    if format not in FORMATS:
        raise GrainmixError(f"cannot draw {printable(path)}. End its name in .png, .svg or .pdf.")
    return format


@contextmanager
def figure_in(path: str, width: float, height: float) -> Iterator[Any]:
    """Yields a Matplotlib figure of so many inches, and then writes it to `path`."""
    format = check_format(path)
    if fs.exists(path) and _CREATOR.encode() not in fs.read_bytes(path):
        raise GrainmixError(
            f"{printable(path)} is not a picture from --plot. Delete it, or choose another name."
        )
    matplotlib = Extra("matplotlib", "plot", "--plot")
    figures = Extra("matplotlib.figure", "plot", "--plot")
    picture = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = figures.Figure(figsize=(width, height), dpi=110, layout="constrained")
        yield figure
        figure.savefig(picture, format=format, metadata={"Creator": _CREATOR})
    fs.write_bytes(path, picture.getvalue())
