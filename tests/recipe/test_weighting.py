import json
import math

import numpy as np
import pytest

from grainmix import GrainmixError, temperature_weights, unimax_weights
from tests.support import shared

SIZES = {"en": 8100, "de": 1600, "is": 100}


@pytest.mark.parametrize(
    ("temperature", "parts"), [(1, [81, 16, 1]), (2, [9, 4, 1]), (math.inf, [1, 1, 1])]
)
def test_temperature_goes_from_size_to_equal_weights(temperature, parts):
    weights = temperature_weights(SIZES, temperature)
    assert list(weights.values()) == pytest.approx([part / sum(parts) for part in parts])


def test_a_low_temperature_does_not_overflow():
    assert temperature_weights({"a": 10**12, "b": 10**6}, 0.01) == {"a": 1, "b": 0}


def test_unimax_reproduces_the_published_example():
    example = json.loads(shared("reference/published_mixtures.json").read_text())["unimax"]
    counts, budget, epochs, expected = example["example"].values()
    assert unimax_weights(counts, budget, epochs) == pytest.approx(expected, abs=1e-12)


def test_unimax_caps_small_sources_and_evens_out_the_rest():
    assert unimax_weights(SIZES, 1000, 2) == pytest.approx({"en": 0.4, "de": 0.4, "is": 0.2})
    assert unimax_weights(SIZES, 10_000, 2) == pytest.approx({"en": 0.66, "de": 0.32, "is": 0.02})
    assert unimax_weights(SIZES, 19_600, 2) == pytest.approx(temperature_weights(SIZES, 1))


def test_sizes_may_be_narrow_numpy_ints():
    sizes = {"a": np.int32(2**30), "b": np.int32(2**30)}
    assert unimax_weights(sizes, 2**32, 4) == {"a": 0.5, "b": 0.5}


def test_a_budget_that_the_caps_cannot_meet_is_refused_with_a_cap_that_can():
    with pytest.raises(GrainmixError, match=r"20,000 is more than 2 epochs.*allow 2\.05 epochs"):
        unimax_weights(SIZES, 20_000, 2)
    assert sum(unimax_weights(SIZES, 20_000, 2.05).values()) == pytest.approx(1)


@pytest.mark.parametrize("bad", [0, -1, math.nan, "3", None])
def test_an_argument_that_is_no_positive_number_is_refused(bad):
    calls = {
        'source "a"': lambda: temperature_weights({"a": bad}, 2),
        "temperature": lambda: temperature_weights(SIZES, bad),
        "budget": lambda: unimax_weights(SIZES, bad, 2),
        "max_epochs": lambda: unimax_weights(SIZES, 10, bad),
    }
    for name, call in calls.items():
        with pytest.raises(GrainmixError, match=name):
            call()
