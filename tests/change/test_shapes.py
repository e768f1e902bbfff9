"""Schedules in tokens, and schedules that change the shape of a batch."""

import math

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError, Loader, load_mixture
from tests.support import assert_resumes, on_hosts, plain, resumed, take, tokens_of

START = {"global_batch_size": 4, "seq_len": 32}
SCHEDULE = [
    {"step": 2, "global_batch_size": 8},
    {"tokens": 700, "ramp": 900, "weights": {"a": 1, "c": 4}},
    {"tokens": 1000, "seq_len": 16},
    {"tokens": 1500, "global_batch_size": 12, "seq_len": 64},
]
SHAPES = [(0, 0, 4, 32), (2, 256, 8, 32), (5, 1024, 8, 16), (9, 1536, 12, 64)]


@pytest.fixture
def ramped(three):
    return three.mixture({"a": 3, "b": 1, "c": 0}, schedule=SCHEDULE, unit="tokens")


def test_batches_have_the_shapes_that_were_announced(ramped):
    loader = Loader(ramped, **START)
    batches = iter(loader)
    assert loader.shapes() == batches.shapes() == SHAPES
    got = [batch["inputs"].shape for batch in take(batches, 6)]
    assert batches.shapes() == [(6, 1152, 8, 16), SHAPES[3]]
    got += [batch["inputs"].shape for batch in take(batches, 5)]
    assert got == [(4, 32)] * 2 + [(8, 32)] * 3 + [(8, 16)] * 4 + [(12, 64)] * 2
    assert batches.tokens == sum(map(math.prod, got))


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_every_token_comes_once_through_changes_of_shape_and_a_resize(three, ramped, packing):
    ramped |= {"max_epochs": 1}
    first = iter(Loader(ramped, **START, packing=packing, lanes=4))
    batches = take(first, 4)
    batches += resumed(Loader(ramped, **START, packing=packing, lanes=2), first.get_state())
    assert np.array_equal(np.sort(tokens_of(batches)), three.ids("a", "b", "c"))


def test_a_resume_at_any_step_is_exact(ramped):
    assert_resumes(Loader(ramped, **START, lanes=2), 12)


def test_a_schedule_gives_the_batches_of_resumes_with_new_arguments(three):
    mixture = three.mixture({"a": 1, "b": 1})
    by_hand, state = [], None
    for count, (_, _, rows, length) in zip([2, 3, 4, 3], SHAPES, strict=True):
        loader = Loader(mixture, global_batch_size=rows, seq_len=length)
        batches = resumed(loader, state) if state else iter(loader)
        by_hand += take(batches, count)
        state = batches.get_state()
    scheduled = mixture | {"schedule": [entry for entry in SCHEDULE if "weights" not in entry]}
    assert plain(take(Loader(scheduled, **START), 12)) == plain(by_hand)


@pytest.mark.parametrize("blocks", [None, [1, 0, 1, 0]])
def test_hosts_get_their_rows_of_every_shape(ramped, blocks):
    count = len(blocks or "ab")
    whole = take(Loader(ramped, **START, lanes=2), 11)

    def host(index, agree):
        hosts = {"host_index": index, "host_count": count, "host_blocks": blocks, "agree": agree}
        batches = iter(Loader(ramped, **START, **hosts))
        for batch in whole:
            half = np.split(np.arange(len(batch["inputs"])), 2)[(blocks or [0, 1])[index]]
            assert np.array_equal(next(batches)["inputs"], batch["inputs"][half])
            assert {origin.row for origin in batches.origins()} == set(half.tolist())

    on_hosts(count, host)


def test_sharded_batches_follow_the_schedule(ramped):
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    sharded = take(Loader(ramped, **START, sharding=sharding), 11)
    assert plain(sharded) == plain(take(Loader(ramped, **START), 11))
    assert all(batch["inputs"].sharding == sharding for batch in sharded)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"lanes": 4}, "from step 900, 4 lanes do not divide a batch of 6"),
        ({"host_index": 0, "host_count": 4}, "from step 900, .* 6 cannot be divided among 4"),
    ],
)
def test_a_size_that_cannot_be_divided_is_refused_at_the_start(three, arguments, cause):
    sizes = [{"step": 900, "global_batch_size": 6}, {"step": 990, "global_batch_size": 8}]
    with pytest.raises(GrainmixError, match=cause):
        next(iter(Loader(three.mixture({"a": 1}, schedule=sizes), **START, **arguments)))
    batches = iter(Loader(three.mixture({"a": 1}), **START, **arguments))
    with pytest.raises(GrainmixError, match=cause):
        batches.update(three.mixture({"a": 1}, schedule=sizes))
    assert batches.shapes() == [SHAPES[0]]


def test_a_run_grows_to_hosts_that_could_not_divide_its_past_shapes(three):
    mixture = three.mixture({"a": 1}, schedule=[{"step": 2, "global_batch_size": 16}])
    small = iter(Loader(mixture, **START, lanes=4))
    take(small, 3)
    large = resumed(Loader(mixture, **START, host_index=7, host_count=8), small.get_state())
    assert np.array_equal(next(large)["inputs"], next(small)["inputs"][14:])


def test_an_entry_stays_at_its_token_count_through_a_new_batch_size(three, caplog):
    mixture = three.mixture({"a": 1, "b": 0}, schedule=[{"tokens": "4K", "weights": {"b": 1}}])
    batches = iter(Loader(mixture, **START))
    for rows in 16, 8:
        take(batches, 3)
        state = batches.get_state()
        batches = resumed(Loader(mixture, global_batch_size=rows, seq_len=32), state)
    while not batches.stats()["b"]["share"]:
        next(batches)
    assert (batches.step, batches.tokens) == (15, 3 * 128 + 3 * 512 + 9 * 256)
    assert "moves the schedule" not in caplog.text


def test_a_new_batch_size_reports_how_it_moves_entries_that_count_steps(three):
    mixture = three.mixture({"a": 1, "b": 1}, schedule=[{"step": 100, "weights": {"b": 3}}])
    batches = iter(Loader(mixture, **START))
    take(batches, 10)
    assert not resumed(Loader(mixture, **START), batches.get_state()).report.warnings
    larger = resumed(Loader(mixture, global_batch_size=16, seq_len=32), batches.get_state())
    assert "(step 100) at 47,360 tokens, not 12,800" in larger.report.warnings[0]


def test_an_argument_that_the_schedule_overrides_draws_a_warning_only_when_it_is_new(ramped):
    batches = iter(Loader(ramped, **START))
    batches.skip(4)
    same = resumed(Loader(ramped, **START), batches.get_state())
    assert (same.get_state(), same.report.warnings) == (batches.get_state(), ())
    other = resumed(Loader(ramped, global_batch_size=2, seq_len=32), batches.get_state())
    assert "global_batch_size of 2 is overridden" in other.report.warnings[0]


def test_removing_a_past_entry_brings_back_the_loaders_own_shape(three, ramped):
    batches = iter(Loader(ramped, **START))
    take(batches, 10)
    batches.update(ramped | {"schedule": []})
    assert (next(batches)["inputs"].shape, batches.tokens) == ((4, 32), 1536 + 768 + 128)


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ([{"step": 1, "tokens": 1, "seq_len": 8}], 'both "step" and "tokens"'),
        ([{"step": 1}], "changes nothing"),
        ([{"step": 1, "seq_len": "32K"}], "all its digits"),
        ([{"step": 1, "global_batch_size": 0}], "above 0"),
        ([{"step": 1, "ramp": 5, "global_batch_size": 8}], "an entry for each stage"),
        ([{"tokens": 9, "seq_len": 8}, {"tokens": 9, "seq_len": 4}], "Use 10 tokens or later"),
        ([{"tokens": 999, "seq_len": 8}, {"step": 2, "seq_len": 4}], "before entry 1"),
        (
            [{"step": 1, "ramp": 9, "weights": {"a": 2}}, {"tokens": 500, "weights": {"a": 3}}],
            "before entry 1",
        ),
    ],
)
def test_a_schedule_in_doubt_is_refused(three, schedule, cause):
    with pytest.raises(GrainmixError, match=cause):
        next(iter(Loader(three.mixture({"a": 1}, schedule=schedule), **START)))


def test_mix_refuses_entries_that_need_rows(ramped):
    with pytest.raises(GrainmixError, match="needs the rows of a Loader"):
        grainmix.mix(ramped)


def test_the_sources_needed_are_those_that_get_a_share_at_some_step():
    rng = np.random.default_rng(0)
    leaves = {name: {"path": name} for name in "abcd"}
    for _ in range(100):
        a, b, c, d = ({**leaf, "weight": int(rng.integers(2))} for leaf in leaves.values())
        sources = {"g": {"weight": 1, "sources": {"a": a, "b": b}}, "c": c, "d": d}
        schedule, step = [], 0
        for ramp in rng.integers(0, 4, 4).tolist():
            named = {str(name): int(rng.integers(2)) for name in rng.choice(list("abcdg"), 2)}
            schedule.append({"step": step, "ramp": ramp, "weights": named})
            step += max(ramp, 1) + int(rng.integers(2))
        fields = {"sources": sources | {"e": {"path": "e", "weight": 1}}, "schedule": schedule}
        mixture = load_mixture(fields)
        for first in range(step + 1):
            later = (name for at in range(first, step + 1) for name in mixture.shares(at))
            assert mixture.needed(first) == list(dict.fromkeys(later))


def test_a_token_budget_warms_up_and_loses_nothing(three):
    stream = grainmix.mix(three.mixture({"a": 1}, max_epochs=1))
    warm = stream.batch_by_tokens(1000, warmup_steps=4, warmup_tokens=200, overflow="drop")
    lists = list(warm)
    sizes = [sum(len(record.value) for record in records) for records in lists]
    for size, budget in zip(sizes, [200, 400, 600, 800, 1000, 1000], strict=False):
        assert 0.95 * budget < size <= budget
    assert sorted(record.index for records in lists for record in records) == list(range(500))
    assert_resumes(warm, 6)
    with pytest.raises(GrainmixError, match="warmup_steps too"):
        stream.batch_by_tokens(1000, warmup_tokens=10)


def test_preference_pairs_follow_a_batch_size_and_refuse_a_length_at_the_start():
    data = [{"p": [1, 2], "c": [k], "r": [4]} for k in range(5, 35)]
    source = {"data": data, "prompt": "p", "chosen": "c", "rejected": "r", "max_epochs": 1}

    def loader(**sizes):
        mixture = {"sources": {"s": source}, "schedule": [{"tokens": 100, **sizes}]}
        return Loader(mixture, global_batch_size=4, seq_len=8, max_prompt_length=3, provenance=True)

    batches = list(ramped := loader(global_batch_size=8))
    assert ramped.shapes() == [(0, 0, 4, 13), (2, 104, 8, 13)]
    assert [batch["chosen_ids"].shape for batch in batches] == [(4, 5)] * 2 + [(8, 5)] * 3
    firsts = np.concatenate([batch["chosen_ids"][:, 0] for batch in batches])
    assert sorted(firsts[firsts > 0]) == list(range(5, 35))
    assert plain(grainmix.source_losses(np.arange(8), batches[-1], 1)) == [[2.5], [6]]
    assert_resumes(ramped, 4)
    with pytest.raises(GrainmixError, match="preference pairs cannot follow"):
        next(iter(loader(seq_len=16)))
