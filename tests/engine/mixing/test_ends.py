"""Passes, caps, slices and the stop rules."""

from collections import Counter

import numpy as np
import pytest

import grainmix
from tests.support import lengths, resumed, take, tokens_of


def stream(small=None, big=None, **options):
    sources = {
        "small": {"data": range(10), "weight": 1, **(small or {})},
        "big": {"data": range(100), "weight": 1, **(big or {})},
    }
    return grainmix.mix({"sources": sources, **options})


def counts(records):
    return Counter(record.source for record in records)


def test_a_source_of_65537_records_delivers_every_one(corpus):
    mixture = corpus.add("a", [1] * 65_537).mixture({"a": 1}, max_epochs=1)
    batches = grainmix.Loader(mixture, global_batch_size=8, seq_len=512)
    assert np.array_equal(np.sort(tokens_of(batches)), corpus.ids("a"))


def test_a_source_at_its_cap_leaves_and_the_stream_ends_with_the_last():
    records = list(stream(small={"max_epochs": 2.55}, max_epochs=0.5))
    assert counts(records) == {"small": 25, "big": 50}
    assert counts(records[-20:]) == {"big": 20}


@pytest.mark.parametrize(("cap", "count"), [(None, 10), (3, 30), (0.5, 5)])
def test_first_exhausted_ends_with_a_first_pass_or_a_cap(cap, count):
    got = counts(stream(small={"max_epochs": cap}, stop="first_exhausted"))
    assert got["small"] == count
    assert abs(got["big"] - count) <= 1


def test_an_end_that_leaves_data_or_schedule_unused_is_warned_of(caplog):
    list(stream(max_epochs=1))
    assert not caplog.text
    list(stream(stop="first_exhausted", schedule=[{"step": 500, "weights": {"big": 2}}]))
    assert "with records left in big, before the schedule's step 500" in caplog.text


def test_a_cap_of_less_than_one_record_is_warned_of(caplog):
    assert counts(stream(max_epochs=0.05)) == {"big": 5}
    assert '"small" gives nothing' in caplog.text


def test_all_exhausted_repeats_sources_until_each_has_had_a_pass():
    records = list(stream(stop="all_exhausted"))
    assert sorted(r.index for r in records if r.source == "big") == list(range(100))
    assert records[-1].source == "big"
    assert abs(counts(records)["small"] - 100) <= 1


def test_first_exhausted_is_refused_for_a_source_smaller_than_the_lanes(corpus):
    mixture = corpus.add("a", [2] * 3).mixture({"a": 1}, stop="first_exhausted")
    with pytest.raises(grainmix.GrainmixError, match="3 records, fewer than the 4 lanes"):
        next(iter(grainmix.Loader(mixture, global_batch_size=4, seq_len=4, lanes=4)))


def test_exhaustion_survives_a_checkpoint_until_the_source_goes_or_its_cap_rises():
    records = iter(stream(stop="first_exhausted"))
    early, state = list(records), records.get_state()
    again = resumed(stream(stop="first_exhausted"), state)
    assert list(again) == []
    assert (again.step, again.stats()["small"]["exhausted"]) == (len(early), True)

    rest = list(resumed(stream(small={"weight": 0}, stop="first_exhausted"), state))
    assert sorted(r.index for r in early + rest if r.source == "big") == list(range(100))
    records.update(records.mixture.to_dict() | {"max_epochs": 2})
    assert counts(records)["small"] == 10


def test_lowering_a_cap_loses_nothing_once_it_is_raised_again(corpus):
    corpus.add("a", lengths(200))

    def loader(epochs, lanes):
        mixture = corpus.mixture({"a": 1}, max_epochs=epochs)
        return grainmix.Loader(mixture, global_batch_size=6, seq_len=16, lanes=lanes)

    batches = iter(loader(1, 3))
    delivered = take(batches, 8)
    for epochs, lanes in (0.1, 2), (0.97, 6), (1, 1):
        batches = resumed(loader(epochs, lanes), batches.get_state())
        delivered += list(batches)
    assert np.array_equal(np.sort(tokens_of(delivered)), corpus.ids("a"))


def test_a_new_pass_is_logged_when_it_is_delivered(caplog):
    records = iter(stream(big={"weight": 0}))
    take(records, 10)
    assert not caplog.text
    next(records)
    assert 'source "small" starts pass 2' in caplog.text


def test_a_slice_is_taken_before_shuffling_so_held_out_records_never_leak():
    def indices(cut, **keys):
        mixture = {"a": {"data": range(1001), "slice": cut, "max_epochs": 3, **keys}}
        return [record.value for record in grainmix.mix(mixture)]

    assert sorted(indices(":98%")) == sorted([*range(980)] * 3)
    assert indices("98%:", shuffle=False) == [*range(980, 1001)] * 3
    assert indices("1000:") == [1000] * 3


def test_hosts_of_a_stream_divide_each_pass_and_can_change_in_number():
    mixture = {"a": {"data": range(101), "max_epochs": 1}}
    first = [iter(grainmix.mix(mixture, host_index=k, host_count=3)) for k in range(3)]
    seen = [record for k, host in enumerate(first) for record in take(host, 5 + 9 * k)]
    state = grainmix.merge_states(host.get_state() for host in first)
    for k in range(2):
        seen += resumed(grainmix.mix(mixture, host_index=k, host_count=2), state)
    assert sorted(record.value for record in seen) == list(range(101))
