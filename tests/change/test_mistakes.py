"""A schedule or an edit that would not do what it seems to is refused, and its remedy works."""

import json
import re

import pytest

import grainmix
from grainmix import GrainmixError, Loader, load_mixture
from tests.support import plain, resumed, take, write_array_record

SHAPE = {"global_batch_size": 2, "seq_len": 8}
ANNEAL = {"a": 1, "b": 9}


@pytest.fixture
def two(corpus):
    return corpus.add("a", [8] * 200).add("b", [8] * 200)


def running(two, steps=30, schedule=(), **options):
    batches = iter(Loader(two.write({"a": 9, "b": 1}, schedule=schedule), **SHAPE, **options))
    take(batches, steps)
    return batches


def grouped(**options):
    members = {"b": {"data": [[2]], "weight": 3}, "c": {"data": [[3]], "weight": 1}}
    sources = {"a": {"data": [[1]], "weight": 60}, "g": {"weight": 40, "sources": members}}
    return load_mixture({"sources": sources, **options})


@pytest.mark.parametrize("shares", [{"a": 0.5, "b": 0.3, "c": 0.2}, {"a": 500, "b": 300, "c": 200}])
def test_shares_of_the_whole_are_refused_as_weights_and_the_error_gives_the_rest(shares):
    with pytest.raises(GrainmixError, match=r"would get .*, not 0.*set_shares") as error:
        grouped().with_weights(shares)
    line = json.loads("{" + re.search(r"add (.*?)\. Or", str(error.value))[1] + "}")
    assert float(grouped().with_weights(shares | line).shares()["b"]) == 0.3


@pytest.mark.parametrize(
    "weights",
    [{"b": 0.2, "c": 0.8}, {"g": 0.6, "a": 0.4}, {"b": 3, "a": 50}, {"a": 1, "b": 0.5, "c": 0.5}],
)
def test_weights_that_are_plainly_relative_to_siblings_are_taken(weights):
    taken = grouped().with_weights(weights).weights()
    assert {name: float(taken[name]) for name in weights} == weights


def test_shares_of_the_whole_are_refused_in_a_schedule():
    entry = {"step": 5, "weights": {"a": 0.5, "b": 0.3, "c": 0.2}}
    with pytest.raises(GrainmixError, match=r'schedule entry 1 .* add "g": 0\.5'):
        next(iter(Loader(grouped(schedule=[entry]), **SHAPE)))
    entry["weights"]["g"] = 0.5
    assert next(iter(Loader(grouped(schedule=[entry]), **SHAPE)))["inputs"].any()


@pytest.mark.parametrize("when", [{"step": "800B"}, {"step": 10, "ramp": "50M"}])
def test_a_step_that_is_a_token_count_is_refused(two, when):
    schedule = [{**when, "weights": ANNEAL}]
    with pytest.raises(GrainmixError, match=r'entry 1 .* looks like a token count. Write "tokens"'):
        running(two, 1, schedule)
    batches = running(two, 1, [{"step": "2M", "weights": ANNEAL}])
    with pytest.raises(GrainmixError, match="looks like a token count"):
        batches.update(two.mixture({"a": 9, "b": 1}, schedule=schedule))


def test_a_ramp_in_steps_beside_a_start_in_tokens_is_refused(two):
    def first(ramp):
        schedule = [{"tokens": "1M", "ramp": ramp, "weights": ANNEAL}]
        mixture = two.mixture({"a": 1, "b": 0}, schedule=schedule)
        return next(iter(Loader(mixture, global_batch_size=4, seq_len=512)))

    with pytest.raises(GrainmixError, match='so many steps, write "ramp": 409600'):
        first(200)
    assert set(two.tokens_by_source([first(409600)])) == {"a"}


def test_mix_may_count_more_steps_since_each_is_a_record(two):
    def first(step):
        schedule = [{"step": step, "weights": ANNEAL}]
        return next(iter(grainmix.mix(two.mixture({"a": 1, "b": 0}, schedule=schedule))))

    assert first("200M").source == "a"
    with pytest.raises(GrainmixError, match="looks like a token count"):
        first("800B")


@pytest.mark.parametrize(
    ("when", "line"),
    [
        ({"step": 0, "ramp": 20}, '"step": 30'),
        ({"step": 0, "ramp": 60}, '"step": 30'),
        ({"tokens": 100, "ramp": 100}, '"tokens": 480'),
    ],
)
def test_a_new_ramp_in_the_past_is_refused_on_every_route(two, caplog, when, line):
    batches = running(two, watch=1)
    state = batches.get_state()
    file = two.write({"a": 9, "b": 1}, schedule=[{**when, "weights": ANNEAL}])
    message = f"entry 1 has a new ramp .* write {line},"
    with pytest.raises(GrainmixError, match=message):
        resumed(Loader(file, **SHAPE), state)
    with pytest.raises(GrainmixError, match=message):
        batches.update()
    next(batches)
    assert re.search(f"stay on the old mixture.*{message}", caplog.text)
    assert batches.stats()["b"]["share"] == 0.1

    schedule = [{**when, **json.loads(f"{{{line}}}"), "weights": ANNEAL}]
    branch = resumed(Loader(two.mixture({"a": 9, "b": 1}, schedule=schedule), **SHAPE), state)
    assert branch.stats()["b"]["share"] == 0.1
    take(branch, 60)
    assert branch.stats()["b"]["share"] == 0.9


@pytest.mark.parametrize(
    ("edited", "share"),
    [
        ({"step": 20, "ramp": 40}, 0.3),  # the same ramp, made longer
        ({"tokens": 320, "ramp": 320}, 0.5),  # the same ramp, in tokens
        ({"step": 25}, 0.9),
    ],
)
def test_a_ramp_that_is_under_way_may_be_edited(two, edited, share):
    batches = running(two, schedule=[{"step": 20, "ramp": 20, "weights": ANNEAL}])
    batches.update(two.mixture({"a": 9, "b": 1}, schedule=[{**edited, "weights": ANNEAL}]))
    assert batches.stats()["b"]["share"] == pytest.approx(share)


def test_a_ramp_that_is_seen_before_its_first_stair_is_taken(two):
    batches = running(two)
    schedule = [{"step": 25, "ramp": 1000, "weights": ANNEAL}]
    batches.update(two.mixture({"a": 4, "b": 1}, schedule=schedule))
    assert batches.stats()["b"]["share"] == 0.2


def test_the_report_names_a_new_entry_that_is_past(two):
    schedule = [{"step": 10, "weights": ANNEAL}]
    report = running(two).update(two.mixture({"a": 9, "b": 1}, schedule=schedule))
    assert "schedule entry 1 (step 10) is past, and applies at once" in str(report)


def test_an_edit_of_a_weight_that_a_past_entry_has_replaced_is_refused(two):
    schedule = [{"step": 2, "weights": {"a": 1}}]
    batches = running(two, schedule=schedule)
    with pytest.raises(GrainmixError, match=r'entry 1 \(step 2\) is past .* of "a"') as error:
        batches.update(two.mixture({"a": 3, "b": 1}, schedule=schedule))
    entry = json.loads(re.search(r"such as (.*)\.$", str(error.value))[1])
    batches.update(two.mixture({"a": 9, "b": 1}, schedule=[*schedule, entry]))
    assert batches.stats()["a"]["share"] == 0.75
    batches.update(two.mixture({"a": 9, "b": 3}, schedule=[*schedule, entry]))
    assert batches.stats()["a"]["share"] == 0.5


def test_a_new_name_for_a_source_with_more_files_goes_on_unless_it_restarts(two):
    source = {"path": two.pattern("a"), "weight": 1, "max_epochs": 1}
    records = iter(grainmix.mix({"old": source}))
    first = take(records, 50)
    write_array_record(two.folder / "a/part-0001.array_record", [{"text": [7]}])

    def rest(mixture):
        return list(resumed(grainmix.mix(mixture), records.get_state()))

    assert sorted(record.index for record in first + rest({"new": source})) == list(range(201))
    adopted = rest({"old": source | {"new_files": "adopt"}})
    assert sorted(record.index for record in first + adopted) == list(range(201))
    assert len(rest({"new": source | {"restart": 1}})) == 201


def test_a_refused_edit_leaves_the_run_as_it_was(two):
    batches, twin = running(two), running(two)
    with pytest.raises(GrainmixError, match="new ramp"):
        batches.update(
            two.mixture({"a": 9, "b": 1}, schedule=[{"step": 0, "ramp": 9, "weights": ANNEAL}])
        )
    assert plain(take(batches, 5)) == plain(take(twin, 5))
