"""The small values of a recipe, as people type them: names, weights, counts and slices."""

import math
import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator, StrictStr, WithJsonSchema

from grainmix import credentials
from grainmix.errors import quote, shown
from grainmix.limits import MAX_SOURCES

TOO_MANY = f"there are over {MAX_SOURCES:,} sources. List many paths in one source."

_NUMBER = r"(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})"
_AMOUNT = re.compile(rf"\s*([+-]?{_NUMBER}(?:[eE][+-]?\d{{1,3}})?)\s*([%KMBT]?)\s*", re.ASCII)
_BOUND = rf"\s*(-?{_NUMBER}\s*%|-?\d{{1,30}})?\s*"
_SLICE = re.compile(f"{_BOUND}:{_BOUND}", re.ASCII)
_SCALE: dict[str, int | Fraction] = {
    "": 1,
    "%": Fraction(1, 100),
    "K": 10**3,
    "M": 10**6,
    "B": 10**9,
    "T": 10**12,
}


class Percent(float):
    """A weight that was typed with a percent sign: "40%" is 0.4."""


def exact(number: float) -> Fraction:
    """The decimal that was typed, so that 0.1 + 0.2 is 0.3 and 0.4/0.6 is 40/60."""
    return Fraction(repr(float(number)))


def normalised(weights: Mapping[str, float]) -> dict[str, Fraction]:
    """Each weight's part of their sum. The weights are read as `exact` reads them."""
    ratios = [Decimal(repr(weight)).as_integer_ratio() for weight in weights.values()]
    scale = math.lcm(*(denominator for _, denominator in ratios))
    whole = [numerator * (scale // denominator) for numerator, denominator in ratios]
    total = sum(whole)
    return {name: Fraction(part, total) for name, part in zip(weights, whole, strict=True)}


def _amount(value: Any, suffixes: str) -> float:
    """`value` as a float, or NaN if it is not a number."""
    try:
        if isinstance(value, str):
            match = _AMOUNT.fullmatch(value)
            if not match or match[2] not in suffixes:
                return math.nan
            number = float(Fraction(match[1]) * _SCALE[match[2]])
            return Percent(number) if match[2] == "%" else number
        if isinstance(value, Percent):
            return value
        is_scalar = isinstance(value, numbers.Number) or getattr(value, "shape", None) == ()
        return float(value) if is_scalar and not isinstance(value, bool) else math.nan
    except (OverflowError, TypeError, ValueError):
        return math.nan


def _refuse(value: Any, wanted: str) -> ValueError:
    return ValueError(f"found {shown(value)}. Give {wanted}.")


def parse_weight(value: Any) -> float:
    """Reads 0.4, "0.4" or "40%"."""
    if not 0 <= (weight := _amount(value, "%")) < math.inf:
        raise _refuse(value, 'a finite number that is not negative, such as 0.4 or "40%"')
    return weight


def parse_count(value: Any) -> int:
    """Reads 1000, 1e3, "1000" or "1K"; also M, B and T."""
    count = _amount(value, "KMBT")
    if not (0 <= count < 2**63 and count.is_integer()):
        raise _refuse(value, 'a whole number that is not negative, such as 5000 or "1.4T"')
    return int(count)


def _parse_size(value: Any) -> int:
    """Takes no suffix, since a length of "32K" could be 32,000 or 32,768."""
    size = _amount(value, "")
    if not (1 <= size < 2**31 and size.is_integer()):
        raise _refuse(value, "a whole number above 0 with all its digits, such as 32768")
    return int(size)


def _parse_epochs(value: Any) -> float:
    if not 0 < (epochs := _amount(value, "")) < math.inf:
        raise _refuse(value, "a number above 0, such as 1 or 2.5, or leave it out for no cap")
    return epochs


def _check_name(name: str) -> str:
    if not name.strip():
        raise ValueError("a name is empty. Name the source.")
    return canonical_name(name)


def canonical_name(name: object) -> str:
    """A source's name with one spelling of its accents, and without the secrets of a URL."""
    return credentials.redact(unicodedata.normalize("NFC", str(name)))


def _check_members(members: Any) -> Any:
    """Refuses too many before any is parsed, and two spellings of one accented name."""
    if isinstance(members, Mapping):
        if len(members) > MAX_SOURCES:
            raise ValueError(TOO_MANY)
        names = Counter(map(canonical_name, members))
        for name, count in names.items():
            if count > 1:
                raise ValueError(f"{quote(name)} is given twice. Remove or rename one.")
    return members


def _check_slice(text: Any) -> str:
    match = _SLICE.fullmatch(text) if isinstance(text, str) else None
    if not match or any(abs(float(b[:-1])) > 100 for b in match.groups("") if b.endswith("%")):
        raise _refuse(text, 'start:stop in records or up to 100%, such as "1000:" or ":98%"')
    return str(text)


def slice_bounds(text: str | None, size: int) -> range:
    """The records that a `slice` keeps. ":98%" and "98%:" never overlap and leave no gap.

    >>> slice_bounds(":98%", 1001), slice_bounds("98%:", 1001), slice_bounds("-10:", 1001)
    (range(0, 980), range(980, 1001), range(991, 1001))
    """

    def bound(typed: str | None) -> int | None:
        if typed is None or not typed.endswith("%"):
            return None if typed is None else int(typed)
        fraction = Fraction(typed[:-1].strip()) / 100
        return math.floor((fraction + (fraction < 0)) * size)

    match = _SLICE.fullmatch(text or ":")
    assert match, "slices are checked when the recipe is made"
    return range(size)[bound(match[1]) : bound(match[2])]


def _parse_sample(value: Any) -> int | str:
    amount = _amount(value, "%KMBT")
    if isinstance(amount, Percent) and isinstance(value, str) and 0 < amount <= 1:
        return value.strip()
    is_count = 1 <= amount < 2**63 and amount.is_integer() and not isinstance(amount, Percent)
    if not is_count or str(value).strip() == "1.0":  # which may mean all
        raise _refuse(value, 'a number of records, such as 50000, or a percentage, such as "10%"')
    return int(amount)


def sample_size(sample: int | str, records: int) -> int:
    """How many of `records` a `sample` asks for. A percentage is rounded down, to at least 1.

    >>> sample_size("10%", 1005), sample_size("1e-3%", 1005), sample_size(50, 1005)
    (100, 1, 50)
    """
    if isinstance(sample, int):
        return sample
    return max(1, math.floor(Fraction(sample[:-1].strip()) / 100 * records))


def _schema(**number: Any) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [number, {"type": "string", "pattern": r"^\s*\+?[0-9.]"}]})


BY_NAME = BeforeValidator(_check_members)
Name = Annotated[StrictStr, AfterValidator(_check_name)]
Weight = Annotated[float, PlainValidator(parse_weight), _schema(type="number", minimum=0)]
Count = Annotated[int, PlainValidator(parse_count), _schema(type="integer", minimum=0)]
Size = Annotated[int, PlainValidator(_parse_size), _schema(type="integer", minimum=1)]
Epochs = Annotated[float, PlainValidator(_parse_epochs), _schema(type="number", exclusiveMinimum=0)]
SampleSize = Annotated[int | str, PlainValidator(_parse_sample), _schema(type="integer", minimum=1)]
Slice = Annotated[
    str,
    PlainValidator(_check_slice),
    WithJsonSchema({"type": "string", "pattern": f"^{_SLICE.pattern}$"}),
]
