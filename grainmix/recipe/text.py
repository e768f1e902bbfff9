"""Reading the files that people edit by hand: any usual encoding, comments, trailing commas."""

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from grainmix import credentials
from grainmix.errors import GrainmixError, printable, quote
from grainmix.limits import MAX_NESTING, MAX_RECIPE_BYTES
from grainmix.storage import fs
from grainmix.storage.encoding import as_text
from grainmix.storage.paths import expand as expand

Place = tuple[str | int, ...]
"""The keys and list indices that lead to a value."""

IS_JSON = 'Mixtures are JSON: {"name": {"path": ..., "weight": ...}}.'

_TOKEN = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)|[{}\[\],:]|[^\s"{}\[\],:/#]+'
    r"|[^\S \t\n]",
    re.DOTALL,
)
_YAML = re.compile(r"\s*+(---|\w[\w .-]*+:\s)")


class Document(NamedTuple):
    """A parsed JSON file, and the line on which each key or list item stands."""

    value: Any
    lines: dict[Place, int]


def located(origin: str, lines: Mapping[Place, int], *place: str | int) -> str:
    """`origin`, with the line of `place` or of the nearest value around it that has one."""
    keys = tuple(unicodedata.normalize("NFC", k) if isinstance(k, str) else k for k in place)
    for size in range(len(keys), 0, -1):
        if keys[:size] in lines:
            return f"{origin}, line {lines[keys[:size]]}"
    return origin


def read_text(path: str) -> str:
    """The text of a file in any encoding that JSON allows, with "\\n" for its line ends."""
    try:
        data = fs.read_bytes(path, MAX_RECIPE_BYTES + 1)
    except OSError as error:
        cause = printable(error.strerror or error)
        raise GrainmixError(f"{printable(path)}: {cause}. Check the path.") from error
    if len(data) > MAX_RECIPE_BYTES:
        raise GrainmixError(
            f"{printable(path)} is over the limit of {MAX_RECIPE_BYTES >> 20} MB. "
            "Give the file that lists the data, not the data itself."
        )
    try:
        return as_text(data).read().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise GrainmixError(
            f"{printable(path)}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8."
        ) from None


def parse_json(text: str, origin: str) -> Document:
    """Parses JSON that may have comments and trailing commas, but no key twice."""
    plain, lines = _scan(text, origin)
    if not plain.strip():
        raise GrainmixError(f"{origin} is empty. List the sources in it.")
    try:
        return Document(json.loads(plain), lines)
    except json.JSONDecodeError as error:
        line = credentials.redact(text.split("\n")[error.lineno - 1])
        near = line[max(0, min(error.colno, len(line)) - 30) :][:60].strip()
        raise GrainmixError(
            f"{origin}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}) "
            f"near `{printable(near)}`. {_remedy(plain, error)}"
        ) from None
    except ValueError as error:
        raise GrainmixError(f"{origin}: a number has too many digits. Shorten it.") from error


def _remedy(plain: str, error: json.JSONDecodeError) -> str:
    if error.msg == "Extra data" and error.colno == 1 and plain[error.pos] == "{":
        return (
            "It looks like data, with a record on each line. Name it as a source in a mixture: "
            '{"name": {"path": ..., "format": "jsonl"}}.'
        )
    if plain.startswith("```", error.pos):
        return "Remove the lines of the Markdown code fence."
    if _YAML.match(plain):
        return f"It looks like YAML. {IS_JSON}"
    return "Check the quotes, commas and brackets there."


def _scan(text: str, origin: str) -> tuple[str, dict[Place, int]]:
    """Blanks what strict JSON forbids, keeping every offset, and notes where the keys are."""
    plain = list(text)
    lines: dict[Place, int] = {}
    place: list[str | int] = []  # an int inside a list, a str inside an object
    line, counted = 1, 0
    last, last_at, before_last = "", 0, ""
    for match in _TOKEN.finditer(text):
        token, at = match[0], match.start()
        line, counted = line + text.count("\n", counted, at), at
        if token[0] in "/#" or token.isspace():  # pasted text has no-break spaces
            plain[at : match.end()] = re.sub(r"[^\n]", " ", token)
            continue
        if last and not place:
            break  # json.loads reports what follows the first value
        if place and isinstance(place[-1], int):
            lines.setdefault(tuple(place), line)
        if token in ("{", "["):
            place.append("" if token == "{" else 0)
            if len(place) > MAX_NESTING:
                raise GrainmixError(
                    f"{origin}, line {line}: nested over {MAX_NESTING} deep. Use fewer groups."
                )
        elif token in ("}", "]"):
            del place[-1:]
            if last == "," and before_last not in ("{", "[", ",", ":"):
                plain[last_at] = " "
        elif token == "," and place and isinstance(place[-1], int):
            place[-1] += 1
        elif token == ":" and place and isinstance(place[-1], str) and last.startswith('"'):
            place[-1] = _key(last)
            if tuple(place) in lines:
                raise GrainmixError(
                    f"{origin}, line {line}: {quote(place[-1])} is given twice, here and on line "
                    f"{lines[tuple(place)]}. Remove or rename one."
                )
            lines[tuple(place)] = line
        last, last_at, before_last = token, at, last
    return "".join(plain), lines


def _key(token: str) -> str:
    try:
        return unicodedata.normalize("NFC", json.loads(token))
    except ValueError:
        return token  # json.loads reports it, with its place
