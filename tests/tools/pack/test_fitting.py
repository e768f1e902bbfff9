from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from grainmix.tools.pack.fitting import lay_out
from tests.tools.pack.tools import plain_best_fit_decreasing


def rows_of(lengths, seq_len, max_segments=None, seed=0):
    layout = lay_out(np.array(lengths), seq_len, max_segments, seed)
    assert sorted(layout.pieces) == list(range(len(lengths)))
    return [row.tolist() for row in np.split(np.array(lengths)[layout.pieces], layout.edges[1:-1])]


@given(st.lists(st.integers(1, 24), min_size=1, max_size=120), st.integers(24, 60))
def test_rows_are_as_full_as_those_of_plain_best_fit_decreasing(lengths, seq_len):
    fills = Counter(map(sum, rows_of(lengths, seq_len)))
    assert fills == Counter(plain_best_fit_decreasing(lengths, seq_len))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=120), st.integers(1, 5))
def test_no_row_has_too_many_pieces_or_tokens(lengths, most):
    assert all(0 < len(row) <= most and sum(row) <= 20 for row in rows_of(lengths, 20, most))


def test_rows_are_in_an_order_of_the_seed_and_not_of_length():
    lengths = np.random.default_rng(0).integers(1, 200, 4000).tolist()
    longest = [max(row) for row in rows_of(lengths, 256)]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.1
    assert rows_of(lengths, 256) == rows_of(lengths, 256) != rows_of(lengths, 256, seed=1)
