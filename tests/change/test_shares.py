"""`set_shares`, `keep_share`, `extra`, `metrics` and the loss of each source."""

import json
import time

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import grainmix
from grainmix import GrainmixError, Loader
from grainmix.engine.lane import Lane
from grainmix.state import log
from tests.support import assert_resumes, on_hosts, plain, resumed, take, tokens_of

SHAPE = {"global_batch_size": 8, "seq_len": 64}
WANTED = {"a": 0.1, "b": 0.2, "c": 0.7}


def delivered(corpus, batches):
    counts = corpus.tokens_by_source(batches)
    return {name: count / counts.total() for name, count in counts.items()}


def asked(batches):
    return {name: stats["share"] for name, stats in batches.stats().items() if stats["share"]}


def test_shares_override_groups_and_the_schedule_until_they_are_released(three, grouped):
    schedule = [{"step": 2, "weights": {"c": 20}}, {"step": 40, "weights": {"c": 60}}]
    loader = Loader(grouped(schedule=schedule), **SHAPE)
    batches = iter(loader)
    take(batches, 5)
    batches.set_shares(WANTED)
    take(batches, 5)
    again = resumed(loader, batches.get_state())
    rest = take(again, 150)
    assert plain(rest) == plain(take(batches, 150))
    assert delivered(three, rest) == approx(WANTED, abs=0.015)
    assert asked(again) == WANTED
    again.set_shares(None)
    assert asked(resumed(loader, again.get_state())) == {"a": 0.25, "b": 0.25, "c": 0.5}


def test_shares_give_the_batches_of_the_same_weights_in_an_update(three):
    one, other = (iter(Loader(three.mixture({"a": 1, "b": 1, "c": 0}), **SHAPE)) for _ in "12")
    for shares in (WANTED, {"a": 0.5, "b": 0, "c": 0.5}, {"a": 3, "b": 1, "c": 1}):
        one.set_shares(shares)
        other.update(three.mixture(shares))
        assert plain(take(one, 4)) == plain(take(other, 4))


@pytest.mark.parametrize("prefetch", [0, 3])
def test_steering_at_every_few_steps_delivers_each_token_once(three, grouped, prefetch):
    batches, rng = (
        iter(Loader(grouped(max_epochs=1), **SHAPE, prefetch=prefetch)),
        np.random.default_rng(0),
    )
    got = []
    for count in [2, 2, 2, 1, 5, 3, 3, 3]:
        got += take(batches, count)
        batches.set_shares(dict(zip("abc", rng.permutation([0, 0.3, 0.7]), strict=True)))
    batches.set_shares(None)
    assert np.array_equal(np.sort(tokens_of([*got, *batches])), three.ids("a", "b", "c"))


def test_shares_follow_a_rename_and_say_that_they_outrank_an_edit(three):
    batches = iter(Loader(three.mixture({"a": 1, "b": 1, "c": 1}), **SHAPE))
    next(batches)
    batches.set_shares({"a": 1, "b": 3, "c": 4})
    report = batches.update(three.mixture({"z": {"path": three.pattern("a"), "weight": 9}, "b": 1}))
    assert asked(batches) == {"z": 0.25, "b": 0.75}
    assert 'stay in force, without "c"' in report.warnings[0]
    assert "weights apply again" in batches.update(three.mixture({"c": 1})).warnings[0]
    assert asked(batches) == {"c": 1}


@pytest.mark.parametrize(
    ("shares", "cause"),
    [
        ({"g": 0.6, "c": 0.4}, "is a group"),
        ({"aa": 1}, 'Did you mean "a"'),
        ({"a": float("nan"), "b": 1, "c": 1}, 'share of "a"'),
        ({"a": 0, "b": 0, "c": 0}, "every share is 0"),
        ({"c": 0.5}, "leave out a, b"),
        ([0.5, 0.5], "source: share"),
    ],
)
def test_shares_in_doubt_are_refused_and_change_nothing(grouped, shares, cause):
    batches = iter(Loader(grouped(), **SHAPE))
    state = batches.get_state()
    with pytest.raises(GrainmixError, match=cause):
        batches.set_shares(shares)
    assert batches.get_state() == state


def test_hosts_that_set_different_shares_all_keep_the_old_ones(grouped):
    def host(index, agree):
        batches = iter(Loader(grouped(), **SHAPE, host_index=index, host_count=2, agree=agree))
        next(batches)
        with pytest.raises(GrainmixError, match="host 1"):
            batches.set_shares(WANTED | {"a": 0.1 + index})
        return asked(batches)

    assert on_hosts(2, host) == [{"a": 0.3, "b": 0.3, "c": 0.4}] * 2


def test_calls_of_set_shares_have_their_own_room_in_the_log(grouped, monkeypatch):
    assert min(log.MAX_SHARE_ENTRIES, log.MAX_LOG_BYTES // (200 + 11 * 30)) >= 10_000
    monkeypatch.setattr(log, "MAX_LOG_ENTRIES", 2)
    monkeypatch.setattr(log, "MAX_SHARE_ENTRIES", 10)
    batches = iter(Loader(grouped(), **SHAPE))
    for call in range(1, 20):
        batches.set_shares(WANTED | {"a": call})
        assert len(batches.get_state()["run"]["log"]) == min(call + 1, 12)


@pytest.mark.parametrize(("keep_share", "share"), [(True, 0.6), (False, 3 / 7)])
def test_a_group_keeps_the_share_of_a_capped_member_only_if_asked(
    three, grouped, keep_share, share
):
    loader = Loader(grouped({"keep_share": keep_share}, {"max_epochs": 0.05}), **SHAPE, lanes=2)
    assert delivered(three, take(loader, 200)[20:]) == approx(
        {"b": share, "c": 1 - share}, abs=0.01
    )
    if keep_share:
        assert_resumes(loader, 8)


def test_extra_comes_back_from_a_state_and_from_a_checkpoint(grouped, tmp_path):
    loader = Loader(grouped(), **SHAPE)
    batches = iter(loader)
    bare = batches.get_state()
    batches.extra["curve"] = {"losses": [2.5]}
    state = batches.get_state()
    batches.extra["curve"]["losses"].append(2.0)
    batches.snapshot().write(tmp_path)
    again = resumed(loader, grainmix.merge_states([state]))
    held = again.extra
    assert held == {"curve": {"losses": [2.5]}}
    again.restore(tmp_path)
    assert held == {"curve": {"losses": [2.5, 2.0]}}
    again.set_state(bare)
    assert (held, again.get_state()) == ({}, bare)


@pytest.mark.parametrize("value", [np.zeros(2), {1: 2}, [{"x": {3}}]])
def test_extra_that_would_not_come_back_the_same_is_refused(grouped, value):
    batches = iter(Loader(grouped(), **SHAPE))
    batches.extra["x"] = value
    with pytest.raises(GrainmixError, match="extra cannot be saved"):
        batches.get_state()


@pytest.mark.parametrize("blocks", [[0, 1], [0, 0, 1]])
def test_metrics_count_all_hosts_since_the_last_call(three, grouped, blocks):
    mixture = grouped(schedule=[{"step": 15, "weights": {"c": 240}}])
    whole = iter(Loader(mixture, **SHAPE, lanes=2, packing="none"))
    batches = take(whole, 20)

    def host(index, agree):
        hosts = {"host_index": index, "host_count": len(blocks), "host_blocks": blocks}
        own = iter(Loader(mixture, **SHAPE, **hosts, agree=agree, packing="none"))
        take(own, 10)
        own.metrics()
        take(own, 10)
        return own.metrics()

    metrics, *others = on_hosts(len(blocks), host)
    assert all(other == json.loads(json.dumps(metrics)) for other in others)
    shares, totals = delivered(three, batches[10:]), three.tokens_by_source(batches)
    for name, members in {"a": "a", "b": "b", "c": "c", "g": "ab"}.items():
        assert metrics[f"share_delivered/{name}"] == approx(sum(shares[m] for m in members))
        assert metrics[f"tokens/{name}"] == sum(totals[m] for m in members)
    assert metrics["passes/b"] == whole.stats()["b"]["passes"]
    assert metrics["share_asked/g"] == approx((0.6 + 0.2) / 2)
    assert metrics["padding"] == approx(1 - len(tokens_of(batches[10:])) / (10 * 8 * 64))


def test_metrics_after_a_resize_begin_at_the_resume(three, grouped):
    first = iter(Loader(grouped(), **SHAPE, lanes=4))
    before = take(first, 10)
    batches = resumed(Loader(grouped(), **SHAPE, lanes=2), first.get_state())
    after, metrics = take(batches, 5), batches.metrics()
    assert metrics["share_delivered/c"] == approx(delivered(three, after)["c"])
    assert metrics["tokens/c"] == three.tokens_by_source(before + after)["c"]
    assert batches.metrics()["share_delivered/c"] == 0


def test_metrics_count_the_time_spent_waiting():
    records, began = iter(grainmix.mix({"a": {"data": range(3)}})), time.perf_counter()
    next(records)
    elapsed = time.perf_counter() - began
    assert 0 < records.metrics()["wait_seconds"] <= elapsed
    assert records.metrics()["wait_seconds"] == 0


def test_source_losses_are_the_means_over_each_sources_targets_under_jit(grouped):
    import jax

    batch = take(Loader(grouped(), **SHAPE, provenance=True, packing="none"), 9)[-1]
    has_target = batch["targets_segmentation"] > 0
    losses = np.where(has_target, np.random.default_rng(0).random((8, 64)), np.nan)
    means, counts = jax.jit(grainmix.source_losses, static_argnums=2)(losses, batch, 4)
    own = [losses[has_target & (batch["source_ids"] == k)] for k in range(4)]
    assert counts.tolist() == list(map(len, own))
    assert means.tolist() == approx([part.mean() if len(part) else 0 for part in own])
    with pytest.raises(GrainmixError, match="one loss for each token"):
        grainmix.source_losses(losses.mean(), batch, 4)


@pytest.mark.parametrize("unit", ["records", "tokens"])
@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_a_running_iterator_takes_new_shares_as_a_resumed_one_does(grouped, unit, packing):
    mixture = grouped({"keep_share": True}, {"max_epochs": 0.2}, unit=unit)
    loader, rng = Loader(mixture, **SHAPE, packing=packing, lanes=2), np.random.default_rng(1)
    batches = iter(loader)
    for call, count in enumerate([2, 2, 2, 2, 3, 1, 1, 1, 4, 4, 4, 4, 4]):
        shares = dict(zip("abc", rng.choice([0.011, 0.5, 1, 1.5], 3), strict=True))
        batches.set_shares(shares if call % 6 else None)
        with resumed(loader, batches.get_state()) as again:
            assert plain(take(batches, count)) == plain(take(again, count))
            assert batches.get_state() == again.get_state()


def test_regular_calls_make_no_batch_twice_and_read_no_record_twice(monkeypatch):
    made, read, step = [], [], Lane.step
    monkeypatch.setattr(Lane, "step", lambda lane, n: made.append(n) or step(lane, n))
    sources = {
        name: {
            "data": [[k] * 9 for k in range(first, first + 5000)],
            "transform": lambda record: read.append(record[0]) or record,
        }
        for name, first in (("a", 1), ("b", 9000))
    }
    with iter(Loader(sources, **SHAPE, prefetch=3)) as batches:
        for call in range(10):
            batches.set_shares({"a": 2 + call % 2, "b": 3})
            take(batches, 5)
            if not call:
                read.clear()  # the checks before the first batch read a sample of the records
    assert made[-35:] == list(range(15, 50))  # two calls have shown the period
    assert len(read) == len(set(read)) > 0


def test_new_shares_take_up_no_edit_of_an_exclusion_list(three):
    (listed := three.folder / "leaked.txt").write_text("part-0000.array_record:1\n")
    mixture = three.mixture({"a": {"weight": 1, "exclude": {"records": str(listed)}}, "b": 1})
    with iter(Loader(mixture, **SHAPE)) as batches:
        next(batches)
        listed.write_text("part-0000.array_record:1\npart-0000.arr")  # it is still being written
        assert "excludes" not in str(batches.set_shares({"a": 1, "b": 2}))
