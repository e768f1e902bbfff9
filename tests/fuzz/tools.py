"""For a long search: FUZZ_EXAMPLES=5000 pytest tests/fuzz"""

import copy
import os

from hypothesis import strategies as st

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "100"))


@st.composite
def mutated(draw, originals, inserts=None):
    """Text or bytes with a few places cut out or written over."""
    data = draw(originals)
    for _ in range(draw(st.integers(1, 3))):
        at, gone = draw(st.integers(0, len(data))), draw(st.integers(0, 2))
        new = draw(st.binary(max_size=2) if inserts is None else inserts)
        data = data[:at] + new + data[at + gone :]
    return data


def places(value):
    """Each container within JSON data, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def edited(chance, original, values):
    """A copy of JSON data with a few values removed, nudged, copied about or replaced."""
    data = copy.deepcopy(original)
    for _ in range(chance.choice([1, 1, 2, 3])):
        if not (found := list(places(data))):
            break
        (holder, key), (other, other_key) = chance.choice(found), chance.choice(found)
        match chance.randrange(5):
            case 0:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(other[other_key])
            case 2 if isinstance(holder, list):
                holder.append(copy.deepcopy(holder[key]))
            case 2 | 3 if isinstance(holder[key], int):
                holder[key] += chance.choice([-1, 1]) * chance.choice([1, 2, 40, 2**31, 2**61])
            case _:
                holder[key] = copy.deepcopy(chance.choice(values))
    return data


ODD = [None, True, 0, -1, 1, 0.5, 1e-320, 1e308, float("nan"), float("inf"), 2**64, 10**400]
ODD += ["", "a", "b", "1", "50%", "\ud800", "\0", "[]", "{}", [], [[]], [1], ["a"], {}, {"a": {}}]
