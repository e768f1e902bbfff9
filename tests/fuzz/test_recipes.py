"""Whatever is typed gives the right mixture or a GrainmixError."""

import contextlib
import json
import math
import random
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grainmix import GrainmixError, load_mixture
from grainmix.recipe.text import parse_json
from grainmix.recipe.values import slice_bounds
from tests.fuzz.tools import EXAMPLES, ODD, edited, mutated
from tests.recipe.test_forms import LONG

TRICKY = st.text('a"\\/*#,:{}[] \n\xa0é', max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=8,
)
GAPS = ["", " ", "\n", "\t", "\xa0", '// "a": [,\n', "# */ }\n", '/* " // \n ,] */', "/**/"]
# Without "/" and "~", no string can name a bucket or a file outside the empty working directory.
WORDS = st.lists(st.sampled_from([*"a*,;:.-%$ 01e\n\0\ud800", "0.5", "nan", ".json"])).map("".join)
WEIGHTED = st.dictionaries(st.text("ab_", min_size=1), st.integers(1, 999), min_size=1, max_size=4)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_hand(value, chance):
    """`value` as JSON with comments and trailing commas."""
    if isinstance(value, dict):
        items = [f"{by_hand(key, chance)}:{by_hand(item, chance)}" for key, item in value.items()]
        text = "{%s}"
    elif isinstance(value, list):
        items, text = [by_hand(item, chance) for item in value], "[%s]"
    else:
        items, text = [json.dumps(value, ensure_ascii=False)], "%s"
    comma = "," * (text != "%s" and bool(items) and chance.random() < 0.5)
    return chance.choice(GAPS) + text % (",".join(items) + comma + chance.choice(GAPS))


def shares_or_refusal(mixture, **options):
    """The shares, or None. A mixture that loads must be whole, and survive its own JSON."""
    try:
        loaded = load_mixture(mixture, **options)
    except GrainmixError as error:
        message = str(error)
    else:
        again = load_mixture(json.loads(json.dumps(loaded.to_dict(), default=list)))
        for step in (0, 105, 10**30):
            assert sum(loaded.shares(step).values()) == 1
            assert again.shares(step) == loaded.shares(step)
        return loaded.shares()
    assert message.replace("\n", "").isprintable()
    return None


@settings(max_examples=EXAMPLES)
@given(VALUES, st.integers())
def test_comments_and_trailing_commas_change_no_value(value, seed):
    assert parse_json(by_hand(value, random.Random(seed)), "file").value == value


@settings(max_examples=2 * EXAMPLES)
@given(mutated(VALUES.map(json.dumps), TRICKY))
def test_damaged_json_is_refused_or_read_as_json_reads_it(text):
    try:
        expected = [json.loads(text)]
    except ValueError:
        expected = None
    try:
        found = [parse_json(text, "file").value]
    except GrainmixError as error:
        found = expected if "given twice" in str(error) else None
    forgivable = any(mark in text for mark in "/#,\xa0")
    assert found == expected or (expected is None and forgivable)


@settings(max_examples=5 * EXAMPLES)
@given(st.integers())
def test_any_edit_of_a_mixture_loads_whole_or_is_refused(seed):
    shares_or_refusal(edited(random.Random(seed), LONG, ODD))


@settings(max_examples=EXAMPLES)
@given(mutated(st.sampled_from(["utf-8", "utf-16"]).map(json.dumps(LONG, indent=1).encode)))
def test_any_bytes_in_a_file_load_whole_or_are_refused(tmp_path, data):
    (tmp_path / "m.json").write_bytes(data)
    shares_or_refusal(tmp_path / "m.json")


@settings(max_examples=EXAMPLES)
@given(WEIGHTED)
def test_the_flat_forms_give_the_shares_that_were_typed(weights):
    shares = {name: Fraction(weight, sum(weights.values())) for name, weight in weights.items()}
    flat = [str(item) for name, weight in weights.items() for item in (weight, name)]
    assert shares_or_refusal(";".join(f"{n},{w}" for n, w in weights.items())) == shares
    assert shares_or_refusal({"train": flat}, split="train") == shares
    assert shares_or_refusal({"train": " ".join(flat)}, split="train") == shares


@settings(max_examples=2 * EXAMPLES)
@given(WORDS, st.lists(WORDS | st.sampled_from(ODD), max_size=4) | st.sampled_from(ODD))
def test_any_string_or_manifest_loads_whole_or_is_refused(text, blend):
    shares_or_refusal(text)
    shares_or_refusal({"train": text}, split="train")
    shares_or_refusal({"train": blend}, split="train")


BOUNDS = st.none() | st.integers(-120, 120) | st.decimals(-100, 100, places=1)


@settings(max_examples=EXAMPLES)
@given(BOUNDS, BOUNDS, st.integers(0, 100) | st.integers(0, 2**48))
def test_a_slice_is_pythons_with_percentages_rounded_down(start, stop, size):
    def typed(bound):
        return "" if bound is None else f"{bound}" + "%" * (not isinstance(bound, int))

    def index(bound):
        if bound is None or isinstance(bound, int):
            return bound
        return math.floor(Fraction(bound + 100 * (bound < 0)) * size / 100)

    source = load_mixture({"a": {"path": "a", "slice": f"{typed(start)}:{typed(stop)}"}}).leaves[
        "a"
    ]
    assert slice_bounds(source.slice, size) == range(size)[index(start) : index(stop)]


@settings(max_examples=2 * EXAMPLES)
@given(mutated(st.sampled_from([":98%", "1.5%:-3", " 7 : "]), st.text("0:.-% e\n٣", max_size=2)))
def test_any_slice_keeps_records_of_the_source_or_is_refused(text):
    with contextlib.suppress(GrainmixError):
        kept = slice_bounds(load_mixture({"a": {"path": "a", "slice": text}}).leaves["a"].slice, 50)
        assert set(kept) <= set(range(50))
