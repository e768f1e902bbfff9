"""Stages of a schedule, and what someone on call can do with only the mixture file."""

import json
import logging

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError, load_mixture
from tests.support import (
    ROOT,
    Corpus,
    assert_resumes,
    lengths,
    on_hosts,
    plain,
    resumed,
    shared,
    take,
    tokens_of,
)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    corpus = Corpus(tmp_path_factory.mktemp("data"))
    return corpus.add("a", lengths(300)).add("b", lengths(300)).add("c", lengths(300))


def loader(mixture, **options):
    return grainmix.Loader(mixture, **{"global_batch_size": 4, "seq_len": 32, **options})


def grouped(*schedule):
    members = {"x": {"weight": 3}, "y": {"weight": 1}}
    sources = {"g": {"weight": 1, "sources": members}, "a": {"weight": 1}, "b": {"weight": 0}}
    stages = [{"step": k + 1, "replace": True, "weights": w} for k, w in enumerate(schedule)]
    return load_mixture({"tokens": 1, "sources": sources, "schedule": stages})


@pytest.mark.parametrize(
    ("stages", "shares"),
    [
        ([{"b": 5}], {"b": 1}),
        ([{"b": 1, "g": 1}], {"b": 0.5, "x": 0.375, "y": 0.125}),
        ([{"y": 1, "a": 1}], {"a": 0.5, "y": 0.5}),
        ([{"b": 1}, {"g": 1}], {"x": 0.75, "y": 0.25}),
    ],
)
def test_replace_keeps_only_what_the_entry_names(stages, shares):
    assert grouped(*stages).shares(9) == shares
    assert grouped(*stages).needed(9) == list(shares)


def test_a_member_of_a_dropped_group_cannot_come_back_alone():
    with pytest.raises(GrainmixError, match="Name the group too"):
        grouped({"b": 1}, {"x": 1, "b": 1})


def test_a_replacing_stage_drops_sources_and_refuses_a_new_one_that_it_would_hide(corpus):
    stage = [{"step": 3, "replace": True, "weights": {"b": 1}}]
    with iter(loader(corpus.mixture({"a": 1, "b": 0}, schedule=stage))) as batches:
        assert corpus.tokens_by_source(take(batches, 3)).keys() == {"a"}
        assert corpus.tokens_by_source(take(batches, 3)).keys() == {"b"}
        with pytest.raises(GrainmixError, match='has replaced the weight of "c"'):
            batches.update(corpus.mixture({"a": 1, "b": 0, "c": 1}, schedule=stage))
        stage.append({"step": 6, "weights": {"c": 1}})
        batches.update(corpus.mixture({"a": 1, "b": 0, "c": 1}, schedule=stage))
        assert corpus.tokens_by_source(take(batches, 3)).keys() == {"b", "c"}


def test_smollm3s_stages_are_planned_as_published(tmp_path):
    plan = grainmix.plan(ROOT / "configs/smollm3.jsonc", steps="4.72M", plot=tmp_path / "plan.svg")
    assert (plan["tokens"], plan["warnings"]) == (4_720_000 * 576 * 4096, [])
    assert [len(stage["sources"]) for stage in plan["stages"]] == [41, 46, 56]
    assert all(stage["name"] in (tmp_path / "plan.svg").read_text() for stage in plan["stages"])
    published = json.loads(shared("reference/smollm3_stages.json").read_text())["stages"]
    for ours, theirs in zip(plan["stages"], published, strict=True):
        total = sum(theirs["weights"].values())
        assert (ours["name"], ours["from"]["step"]) == (theirs["name"], theirs["first_step"])
        assert {name: s["share"] for name, s in ours["sources"].items()} == pytest.approx(
            {name: weight / total for name, weight in theirs["weights"].items()}
        )


def test_the_report_shows_an_edit_of_a_future_stage(corpus):
    def mixture(*schedule):
        return corpus.mixture({"a": 1, "b": 1}, schedule=schedule)

    stage = {"step": 100, "name": "decay", "weights": {"a": 2}}
    with iter(loader(mixture(stage))) as batches:
        next(batches)
        edited = stage | {"step": 90, "replace": True, "weights": {"a": 3}, "seq_len": 64}
        assert batches.update(mixture(edited, {"step": 95, "skip": 2})).settings == (
            'schedule entry 1 ("decay", step 90): moved from step 100, seq_len none → 64, '
            "weights a 2 → 3, b kept → 0",
            "schedule entry 2 (step 95) added, skip 2",
        )
        assert str(batches.update(mixture(edited))) == "schedule entry (step 95) removed"


def test_a_stage_for_other_hosts_waits_for_them(corpus):
    def job(count, state=None, **keys):
        schedule = [{"step": 3, "global_batch_size": 3, "seq_len": 64, **keys}]
        mixture = corpus.mixture({"a": 1}, max_epochs=1, schedule=schedule)

        def host(index, agree):
            batches = iter(loader(mixture, host_index=index, host_count=count, agree=agree))
            if state:
                batches.set_state(state)
                return list(batches), None
            early = take(batches, 3)
            with pytest.raises(GrainmixError, match="step 3 begins a stage that is for other"):
                next(batches)
            return early, batches.get_state()

        batches, states = zip(*on_hosts(count, host), strict=True)
        return [batch for own in batches for batch in own], states

    with pytest.raises(GrainmixError, match='"other_hosts": true'):
        job(2)
    early, states = job(2, other_hosts=True)
    late, _ = job(3, grainmix.merge_states(states), other_hosts=True)
    assert late[0]["inputs"].shape == (1, 64)
    assert np.array_equal(np.sort(tokens_of(early + late)), corpus.ids("a"))


def test_a_skip_in_the_schedule_gives_the_batches_of_a_call(corpus, tmp_path, caplog):
    with iter(loader(corpus.mixture({"a": 1, "b": 2}))) as batches:
        expected = take(batches, 2)
        batches.skip(10)
        expected = plain(expected + take(batches, 3))
    schedule = [{"step": 2, "skip": 6}, {"step": 5, "skip": 7}]
    skipping = loader(corpus.mixture({"a": 1, "b": 2}, schedule=schedule))
    assert_resumes(skipping, 4)
    with iter(skipping) as batches:
        assert plain(take(batches, 5)) == expected
        assert batches.step == 15
        assert batches.snapshot(1).state.step == 1  # a trainer's queue may reach back this far
        batches.save(tmp_path / "run")
    assert grainmix.trace(tmp_path / "run", range(1, 13), verify=True)["skipped_steps"] == [
        *range(2, 12)
    ]
    plan = grainmix.plan(skipping, steps=15)
    assert (plan["steps"], plan["batches"]) == (15, 5)

    with iter(loader(corpus.mixture({"a": 1, "b": 2}))) as batches:
        take(batches, 3)
        batches.update(skipping.mixture)
        assert "resume from an earlier checkpoint" in caplog.text
        assert plain(take(batches, 3)) == expected[2:]


def test_a_skip_may_run_past_the_end_of_a_mix():
    mixture = {"data": range(9), "max_epochs": 1, "shuffle": False, "sources": {"a": {}}}
    schedule = [{"step": 1, "skip": 2}, {"step": 5, "skip": 99}]
    assert [r.value for r in grainmix.mix(mixture | {"schedule": schedule})] == [0, 3, 4]


@pytest.mark.parametrize("period", [1, 2, 7, 13, 14])
def test_mask_repeats_takes_the_loss_off_just_the_pieces_that_repeat(period):
    def record(before, length):
        return [*range(100, 100 + before), *np.resize(np.arange(1, period + 1), length), 99]

    records = [record(k * 5, 32 * period - short) for k in range(90) for short in (0, 1)]
    source = {"data": records, "max_epochs": 1, "shuffle": False, "mask_repeats": True}
    options = {"global_batch_size": len(records), "seq_len": 1024, "packing": "none"}
    (batch,) = loader({"a": source}, **options)
    is_masked = ~batch["targets_segmentation"].any(1)
    assert is_masked.tolist() == [period <= 13, False] * 90


def test_mask_repeats_can_be_switched_on_and_is_counted():
    records = [[7] * 40 if k % 3 == 0 else [*range(10, 30)] for k in range(600)]

    def mixture(**keys):
        return {
            "sources": {"a": {"data": records, "holdout": 30, **keys}, "b": {"data": records[::-1]}}
        }

    options = {"seq_len": 100, "provenance": True, "lanes": 2}
    with iter(loader(mixture(), **options)) as batches:
        take(batches, 2)
        state, unmasked = batches.get_state(), take(batches, 5)
    masking = loader(mixture(mask_repeats=True), **options)
    with resumed(masking, state) as batches:
        assert str(batches.report) == "mask_repeats on for a"
        count = 0
        for before, after in zip(unmasked, batches, strict=False):
            is_hit = (before["inputs"] == 7) & (before["source_ids"] == batches.source_ids["a"])
            before["targets_segmentation"][is_hit] = 0
            assert plain(before) == plain(after)
            count += is_hit.sum()
        metrics = batches.metrics()
        assert (metrics["masked_repeat_tokens/a"], metrics["masked_repeat_tokens/b"]) == (count, 0)
        assert count > 0 == batches.metrics()["masked_repeat_tokens/a"]
        assert any(b["targets_segmentation"][b["inputs"] == 7].any() for b in masking.validation())
    with pytest.raises(GrainmixError, match="needs the rows of a Loader"):
        list(grainmix.mix(mixture(mask_repeats=True)))


@pytest.mark.parametrize("keys", [{"max_epochs": 3}, {"stop": "all_exhausted"}])
def test_passes_that_were_asked_for_are_no_warnings(keys, caplog):
    caplog.set_level(logging.INFO, "grainmix")
    sources = {"a": {"data": range(5), "weight": 1}, "b": {"data": range(20), "weight": 1}}
    list(grainmix.mix({"sources": sources, **keys}))
    assert "starts pass 2" in caplog.text
    assert {record.levelno for record in caplog.records} == {logging.INFO}
