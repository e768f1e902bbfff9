"""The permutation, which is part of the checkpoint format."""

import numpy as np
import pytest

from grainmix.state.order import Order


@pytest.mark.parametrize("size", [1, 2, 3, 13, 100, 2**16 + 1, 2**18 + 1])
def test_each_pass_is_a_permutation(size):
    order = Order(range(5, 5 + size), seed=size)
    for first in 0, 7 * size:
        assert sorted(order.indices(range(first, first + size))) == list(range(5, 5 + size))


@pytest.mark.parametrize("size", [17, 10**5 + 3, 10**11, 2**48])
def test_many_positions_at_once_give_what_each_gives_alone(size):
    order, positions = Order(range(size), seed=2**53 - 1), range(size - 9, 3 * size, size // 14)
    assert order.indices(positions).tolist() == [order.indices([p])[0] for p in positions]


def test_a_shuffle_leaves_no_trace_of_the_stored_order_or_of_other_passes():
    size = 20_000
    orders = [
        Order(range(size), seed).indices(range(p * size, (p + 1) * size))
        for seed in (0, 1)
        for p in (0, 1)
    ]
    series = np.array([range(size), *orders, np.roll(orders[0], 1), np.roll(orders[0], 2)])
    assert abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.03


def test_every_record_is_about_as_likely_to_come_first():
    firsts = np.bincount([Order(range(7), seed).indices([0])[0] for seed in range(7000)])
    assert abs(firsts - 1000).max() < 120
