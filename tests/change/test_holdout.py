"""`holdout` keeps records from training, and `validation()` delivers exactly those."""

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError, Loader, load_mixture
from grainmix.state import codec
from grainmix.tools.history.as_schedule import as_schedule
from tests.support import (
    SOURCE_IDS,
    assert_resumes,
    on_hosts,
    plain,
    resumed,
    take,
    tokens_of,
    write_array_record,
)

SHAPE = {"global_batch_size": 8, "seq_len": 32}
PINNED = [28, 104, 126, 127, 160, 165, 189, 194, 217, 236]
"""The 10 of 300 records that are held out. Saved runs depend on this choice."""


def held(loader, **shape):
    return sorted(tokens_of(loader.validation(**shape)).tolist())


def records_in(corpus, name, tokens):
    """The indices of a source's records whose first token is among `tokens`."""
    return np.flatnonzero(np.isin([record[0] for record in corpus.records[name]], tokens))


@pytest.fixture
def mixture(three):
    weights = {"a": 3, "b": {"weight": 1, "holdout": 10}, "c": {"weight": 1, "holdout": 0}}
    return three.mixture(weights, holdout=40)


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
def test_each_token_is_either_trained_on_or_validated_on(three, mixture, shuffle):
    loader = Loader(mixture | {"max_epochs": 2, "shuffle": shuffle}, **SHAPE, lanes=2)
    trained, validated = tokens_of(loader).tolist(), held(loader)
    assert sorted(trained + 2 * validated) == sorted(2 * three.ids("a", "b", "c").tolist())
    assert set(trained).isdisjoint(validated)
    assert [len(records_in(three, name, validated)) for name in "abc"] == [40, 10, 0]


def test_the_sample_is_fixed_for_good_and_spread_over_the_source(three, mixture):
    validated = held(Loader(mixture, **SHAPE))
    assert records_in(three, "b", validated).tolist() == PINNED
    assert set(records_in(three, "a", validated) // 100) == set(range(5))


def test_seed_weights_order_and_schedule_do_not_change_validation(three, mixture):
    def noisy(record, rng):
        return np.append(record["text"], rng.integers(1, 1000))

    mixture["sources"]["a"]["transform"] = noisy
    schedule = [{"step": 0, "global_batch_size": 16}, {"step": 5, "weights": {"b": 0}}]
    other = load_mixture(mixture | {"unit": "tokens", "shuffle": "blocks", "schedule": schedule})
    loader = Loader(other.with_weights({"a": 0.01}), **SHAPE, seed=7)
    expected = plain(list(Loader(mixture, **SHAPE).validation()))
    assert plain(list(loader.validation())) == expected
    batches = iter(loader)
    take(batches, 8)
    batches.set_state(batches.get_state())
    batches.set_shares({"c": 1})
    assert plain(list(loader.validation())) == expected


@pytest.mark.parametrize("can_agree", [True, False])
def test_every_host_gets_as_many_batches_and_together_each_token_once(mixture, can_agree, caplog):
    def host(index, agree):
        hosts = {"host_index": index, "host_count": 4, "agree": agree if can_agree else None}
        return list(Loader(mixture, **SHAPE, **hosts).validation())

    parts = on_hosts(4, host)
    assert len(set(map(len, parts))) == 1
    assert sorted(np.concatenate([tokens_of(p) for p in parts])) == held(Loader(mixture, **SHAPE))
    assert not caplog.text


def test_validation_takes_its_own_shape_and_the_loaders_sharding(mixture):
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    loader = Loader(mixture, **SHAPE, sharding=sharding, lanes=8)
    batches = list(loader.validation(global_batch_size=4, seq_len=100))
    assert {(b["inputs"].shape, b["inputs"].sharding) for b in batches} == {((4, 100), sharding)}
    assert sorted(tokens_of(batches)) == held(loader)
    with pytest.raises(GrainmixError, match="6 cannot be divided among 4 hosts"):
        Loader(mixture, **SHAPE, host_index=0, host_count=4).validation(global_batch_size=6)


def test_ids_are_those_of_the_run_after_sources_came_went_and_were_renamed(three):
    first = iter(Loader(three.mixture({"b": 1, "c": 1}, holdout=10), **SHAPE))
    take(first, 3)
    renamed = {"a": 1, "z": {"path": three.pattern("c"), "weight": 1}}
    loader = Loader(three.mixture(renamed, holdout=10), **SHAPE)
    validation = loader.validation()  # made before the restore, as a trainer's set-up does
    batches = resumed(loader, first.get_state())
    next(iter(loader))  # a look at a first batch must not replace the run
    assert iter(validation).source_ids == batches.source_ids == {"b": 0, "z": 1, "a": 2}
    pairs = {
        (token // SOURCE_IDS, number)
        for batch in validation
        for token, number in zip(batch["inputs"].flat, batch["source_ids"].flat, strict=True)
    }
    assert pairs == {(0, -1), (1, 2), (3, 1)}
    assert held(loader) == held(Loader(three.mixture({"a": 1, "c": 1}, holdout=10), **SHAPE))


@pytest.mark.parametrize("new_files", ["adopt", "ignore"])
def test_the_holdout_stays_when_files_arrive(three, new_files):
    mixture = three.mixture({"a": 1}, holdout=40, new_files=new_files, max_epochs=1)
    first = Loader(mixture, **SHAPE)
    batches, before = iter(first), held(first)
    got, late = take(batches, 5), np.arange(1, 2001)
    path = three.folder / "a/a-late.array_record"  # it sorts before the first file
    write_array_record(path, ({"text": record} for record in np.split(late, 200)))
    loader = Loader(mixture, **SHAPE, lanes=2)
    got += resumed(loader, batches.get_state())
    assert held(loader) == before
    everything = [*late.tolist() * (new_files == "adopt"), *three.ids("a").tolist()]
    assert sorted([*tokens_of(got).tolist(), *before]) == everything


@pytest.mark.parametrize(("before", "name"), [(0, "a"), (5, "a"), (0, "renamed")])
def test_a_holdout_that_grows_takes_only_unread_records(three, before, name):
    batches = iter(Loader(three.mixture({"a": 1}, holdout=before), **SHAPE))
    got = take(batches, 10)
    edited = three.mixture({name: {"path": three.pattern("a")}}, holdout=20, max_epochs=1)
    loader = Loader(edited, **SHAPE)
    got += resumed(loader, batches.get_state())
    assert len(records_in(three, "a", held(loader))) == 20
    assert sorted([*tokens_of(got).tolist(), *held(loader)]) == three.ids("a").tolist()


def test_a_holdout_may_shrink_and_may_be_given_to_a_source_not_yet_read(three):
    def mixture(a, b):
        weights = {"a": {"weight": 1, "holdout": a}, "b": {"weight": 0, "holdout": b}}
        return three.mixture(weights, schedule=[{"step": 9, "weights": {"b": 1}}])

    loader = Loader(mixture(30, 0), **SHAPE)
    batches = iter(loader)
    take(batches, 3)
    before = records_in(three, "a", held(loader))
    assert "holdout 30 → 10" in str(batches.update(mixture(10, 7)))
    after = [records_in(three, name, held(loader)) for name in "ab"]
    assert list(map(len, after)) == [10, 7]
    assert set(after[0]) < set(before)


def test_what_a_source_excludes_or_slices_off_is_not_validated_on(three):
    def indices(**keys):
        loader = Loader(three.mixture({"b": keys}, holdout=10), **SHAPE)
        return records_in(three, "b", held(loader)).tolist()

    places = [f"part-0000.array_record:{index}" for index in PINNED[:2]]
    assert indices(exclude={"records": places}) == PINNED[2:]
    assert len(sliced := indices(slice="100:120")) == 10
    assert set(sliced) < set(range(100, 120))


def test_training_and_validation_resume_exactly(mixture):
    loader = Loader(mixture, **SHAPE, lanes=2)
    assert_resumes(loader, 4)
    assert_resumes(loader.validation(), 4)


def test_mix_holds_out_the_same_records_as_a_loader(three):
    mixture = three.mixture({"b": 1}, holdout=10, max_epochs=1)
    streams = [grainmix.mix(mixture, host_index=k, host_count=2) for k in range(2)]
    assert sorted(record.index for s in streams for record in s.validation()) == PINNED
    assert sorted([*(record.index for s in streams for record in s), *PINNED]) == [*range(300)]


@pytest.mark.slow
def test_workers_hold_out_and_validate_the_same_records(mixture):
    mixture |= {"max_epochs": 1}
    alone, helped = (Loader(mixture, **SHAPE, workers=count) for count in (0, 1))
    assert plain([*helped, *helped.validation()]) == plain([*alone, *alone.validation()])


def test_a_run_with_a_holdout_can_be_traced_and_written_as_a_schedule(three, mixture, tmp_path):
    batches = iter(Loader(mixture, **SHAPE))
    got = take(batches, 30)
    (tmp_path / "30").mkdir()
    batches.snapshot().write(tmp_path / "30")
    pieces = grainmix.trace(tmp_path / "30", 25)["pieces"]
    traced = [three.records[p["source"]][p["index"]][p["first"] : p["stop"]] for p in pieces]
    assert np.array_equal(np.concatenate(traced), tokens_of([got[25]], truncated=True))
    fields, _ = as_schedule(codec.load(batches.get_state()).run)
    assert plain(take(Loader(fields, **SHAPE), 30)) == plain(got)


def test_a_holdout_that_cannot_be_met_is_refused(three, mixture):
    with pytest.raises(GrainmixError, match=r'"b" has 300 records.*leaves none'):
        next(iter(Loader(three.mixture({"a": 1, "b": 1}, holdout=300), **SHAPE)))
    with pytest.raises(GrainmixError, match="a size that a stream does not tell"):
        load_mixture({"sources": {"s": {"data": lambda *_: [], "weight": 1}}, "holdout": 5})
    with pytest.raises(GrainmixError, match="a number of records"):
        load_mixture(three.mixture({"a": 1}, holdout="2%"))
    with pytest.raises(GrainmixError, match="nothing to validate on"):
        Loader(three.mixture({"a": 1}), **SHAPE).validation()
    with pytest.raises(GrainmixError, match="follows the training run"):
        iter(Loader(mixture, **SHAPE).validation()).set_shares({"a": 1})
