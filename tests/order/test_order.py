"""The permutation, which is part of the checkpoint format."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grainmix.order.blocks import encode_blocks
from grainmix.order.eras import Era
from grainmix.order.positions import Order
from grainmix.order.sample import Sample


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


ERAS = st.lists(
    st.tuples(
        st.integers(0, 90), st.integers(0, 40), st.integers(1, 9), st.sampled_from([0, 3, 25])
    ),
    min_size=1,
    max_size=6,
)


@given(ERAS, st.integers(1, 60), st.integers(1, 9), st.sampled_from([None, 1, 2]))
def test_through_any_eras_each_pass_has_every_record_once_at_a_known_position(
    changes, size, block, seed
):
    eras, start, earlier = [], 0, np.zeros(0)
    for further, added, lanes, window in changes:
        start, size = start + further * bool(eras), size + added
        eras = [*eras, Era(start, size, lanes, window)] if start else [Era(0, size, lanes, window)]
        blocks = encode_blocks(np.arange(0, 3 + size, block))
        order = Order(range(3, 3 + size), seed, None, tuple(eras), blocks)
        assert order.indices(range(start)).tolist() == earlier[:start].tolist()
        earlier = order.indices(range(start + 90))
    for number in range(order.passes.place(start)[0] + 3):
        positions = range(order.passes.start(number), order.passes.start(number + 1))
        assert sorted(order.indices(positions)) == list(range(3, 3 + len(positions)))
        assert order.positions(order.indices(positions), number).tolist() == list(positions)
        assert order.positions([2, 3 + len(positions)], number).tolist() == [-1, -1]
    assert len(positions) == size


@pytest.mark.parametrize("window", [0, 50])
def test_adopted_records_are_spread_evenly_over_the_rest_of_a_pass(window):
    eras = (Era(0, 10_000, 4, window), Era(4_000, 12_000, 4, window))
    order = Order(range(12_000), 1, None, eras, encode_blocks(np.arange(0, 12_000, 50)))
    is_new = order.indices(range(4_000, 12_000)) >= 10_000
    assert abs(is_new.reshape(-1, 200).sum(1) - 50).max() <= 4


def test_a_huge_source_adopts_without_overflow():
    size = 2**47
    order = Order(range(2 * size), 1, None, (Era(0, size), Era(5, 2 * size)))
    indices = order.indices(range(2 * size - 1000, 2 * size))
    assert len(set(indices)) == 1000
    assert abs((indices >= size).sum() - 500) <= 1
    assert order.positions(indices, 0).tolist() == list(range(2 * size - 1000, 2 * size))


@pytest.mark.parametrize("inherited", [None, (0, 2), (2**32 - 1, 2), (123456789, 1)])
@pytest.mark.parametrize("size", [1, 2, 97, 2**16, 2**16 + 2, 2**17 + 1, 10**7, 10**11, 2**48])
def test_the_position_of_a_record_is_found_from_its_index(size, inherited):
    order = Order(range(4, 4 + size), 7, inherited)
    for number in range(3):
        positions = number * size + np.unique(np.linspace(0, size - 1, 40).astype(int))
        assert order.positions(order.indices(positions), number).tolist() == positions.tolist()


@pytest.mark.parametrize("window", [0, 6])
def test_only_the_records_of_a_growing_sample_have_positions(window):
    eras = (Era(0, 20, 2, window), Era(27, 50, 3, window))
    blocks, sample = encode_blocks(np.arange(0, 105, 7)), Sample(3, 100, (20, 50))
    order = Order(range(5, 105), 1, None, eras, blocks, sample)
    for number, positions in enumerate([range(20), range(20, 70), range(70, 120)]):
        found = order.positions(range(110), number)
        assert sorted(found[found >= 0]) == list(positions)
        assert found[order.indices(positions)].tolist() == list(positions)
