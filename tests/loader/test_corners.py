"""Changes in combination."""

import functools
import itertools
import shutil
from collections import Counter

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.loader.saved import Saved
from grainmix.state import codec
from tests.support import lengths, plain, resumed, take, tokens_of, write_array_record

HANDLER = grainmix.MixtureCheckpointHandler()


@pytest.fixture
def two(corpus):
    return corpus.add("a", lengths(200, 8, seed=1)).add("b", lengths(200, 8, seed=2))


def loader(mixture, **options):
    return grainmix.Loader(mixture, **{"global_batch_size": 4, "seq_len": 16, **options})


def after(steps, dataset):
    batches = iter(dataset)
    return take(batches, steps), batches.get_state()


def scaled(record, by):
    return record["text"] * by


def test_a_new_iterator_takes_over_from_one_that_read_the_file_again(two):
    dataset = loader(two.write({"a": 1}))
    batches = iter(dataset)
    next(batches)
    two.write({"b": 1})
    batches.update()
    again = resumed(dataset, batches.get_state())
    assert plain(take(again, 3)) == plain(take(batches, 3))


def test_an_update_goes_on_over_the_data_of_a_copied_project(two, tmp_path_factory):
    file = two.folder / "mixture.json"
    file.write_text('{"a": "a"}')
    batches = iter(loader(file))
    batches.update({"b": "b"})
    copy = shutil.copytree(two.folder, tmp_path_factory.mktemp("copy") / "project")
    again = resumed(loader(copy / "mixture.json"), batches.get_state())
    next(again)
    assert again.origins()[0].file.startswith(str(copy))


def test_a_rare_source_gets_its_share_through_many_deals():
    mixture = {"a": {"data": [[1]], "weight": 0.99}, "rare": {"data": [[2]], "weight": 0.01}}
    state, tokens = None, Counter()
    for lanes in [1, 2] * 30:
        dataset = loader(mixture, global_batch_size=2, packing="concat", lanes=lanes)
        batches = resumed(dataset, state) if state else iter(dataset)
        tokens.update(tokens_of(take(batches, 1)).tolist())
        state = batches.get_state()
    assert abs(tokens[2] - 60 * 32 * 0.01) <= 7


def test_a_rename_that_is_in_doubt_is_refused(two):
    def twins(*names):
        return loader({n: {"path": two.pattern("a"), "transform": lambda r: r} for n in names})

    _, state = after(3, twins("p", "q"))
    with pytest.raises(GrainmixError, match="Rename one source at a time"):
        resumed(twins("p2", "q2"), state)
    assert str(resumed(twins("p2", "q"), state).report).startswith("p2 renamed from p")


def test_another_partial_of_a_transform_is_another_transform(two):
    def source(name, by):
        transform = functools.partial(scaled, by=by)
        return loader({name: {"path": two.pattern("a"), "transform": transform, "max_epochs": 1}})

    _, state = after(3, source("p", 1))
    for name in "pq":
        with pytest.raises(GrainmixError, match=r'Keep its transform in transforms=."scaled"'):
            resumed(source(name, 2), state)


def test_a_source_may_take_the_name_of_one_that_never_started(two):
    schedule = [{"step": 900, "weights": {"b": 1}}]
    early, state = after(3, loader(two.mixture({"a": 1, "b": 0}, schedule=schedule)))
    batches = resumed(loader({"b": {"path": two.pattern("a"), "max_epochs": 1}}), state)
    assert np.array_equal(np.sort(tokens_of(early + list(batches))), two.ids("a"))
    batches.update({"b": {"path": two.pattern("a")}, "c": {"path": two.pattern("b")}})
    assert len(set(batches.source_ids.values())) == 2


def test_a_schedule_that_moves_weight_between_twins_is_no_rename():
    twins = {"a": {"data": range(9), "weight": 1}, "b": {"data": range(9), "weight": 0}}
    schedule = [{"step": 4, "weights": {"a": 0, "b": 1}}]
    with pytest.raises(GrainmixError, match="would come again"):
        list(grainmix.mix({"sources": twins, "schedule": schedule, "max_epochs": 1}))
    twins["b"]["restart"] = 1
    records = grainmix.mix({"sources": twins, "schedule": schedule, "max_epochs": 1})
    assert Counter(record.source for record in records) == {"a": 4, "b": 9}
    twins = {name: {**keys, "data": [[1]] * 9} for name, keys in twins.items()}
    rows = loader(
        {"sources": twins, "schedule": schedule, "max_epochs": 1},
        global_batch_size=1,
        packing="none",
    )
    assert len(list(rows)) == 4 + 9


def test_a_new_folder_with_the_same_file_names_is_left_out(two):
    shutil.move(two.folder / "a", two.folder / "crawl/2026")
    dataset = loader({"a": str(two.folder / "crawl/*/*.array_record")})
    expected, (_, state) = after(6, dataset)[0], after(3, dataset)
    shutil.move(two.folder / "b", two.folder / "crawl/2025")
    assert plain(take(resumed(dataset, state), 3)) == plain(expected[3:])


def test_unshuffled_ties_fall_the_same_way_by_schedule_and_by_update(two):
    two.add("c", lengths(200, 8, seed=3))
    schedule = [{"step": 2, "weights": {"a": 1}}, {"step": 4, "weights": {"b": 1}}]
    mixture = two.mixture({"a": 0, "b": 0, "c": 1}, schedule=schedule)
    expected, _ = after(12, loader(mixture, shuffle=False))
    batches = iter(loader(two.mixture({"b": 1}), shuffle=False))
    delivered = []
    for names, steps in ("c", 2), ("ac", 2), ("abc", 8):
        batches.update(two.mixture(dict.fromkeys(names, 1)))
        delivered += take(batches, steps)
    assert plain(delivered) == plain(expected)


def test_add_only_refuses_a_removal_by_the_schedule(two):
    _, state = after(3, loader(two.mixture({"a": 1, "b": 1})))
    mixture = two.mixture({"a": 1, "b": 1}, schedule=[{"step": 4, "weights": {"b": 0}}])
    with pytest.raises(GrainmixError, match="refuses to remove b"):
        resumed(loader(mixture, on_change="add_only"), state)


def test_a_checkpoint_whose_first_host_ended_alone_is_read(corpus, tmp_path):
    mixture = corpus.add("a", [2, 200]).mixture({"a": 1}, max_epochs=1)
    hosts = [iter(loader(mixture, shuffle=False, host_index=k, host_count=2)) for k in (0, 1)]
    delivered = list(hosts[0]) + take(hosts[1], 4)
    for k, host in enumerate(hosts):
        Saved(codec.load(host.get_state()), (k,), with_run=k == 0).write(tmp_path)
    batches = HANDLER.restore(
        tmp_path, grainmix.MixtureRestore(iter(loader(mixture, shuffle=False)))
    )
    assert np.array_equal(np.sort(tokens_of(delivered + list(batches))), corpus.ids("a"))


def test_a_stage_needs_no_files_of_a_source_that_the_schedule_has_parked(two, tmp_path):
    mixture = two.mixture({"a": 1, "b": 1}, schedule=[{"step": 2, "weights": {"b": 0}}])
    dataset = loader(mixture).map(plain)
    batches = iter(dataset)
    take(batches, 4)
    HANDLER.save(tmp_path, grainmix.MixtureSave(batches))
    shutil.rmtree(two.folder / "b")
    assert take(HANDLER.restore(tmp_path, grainmix.MixtureRestore(iter(dataset))), 3) == take(
        batches, 3
    )


def streams(mixture, state=None):
    hosts = [grainmix.mix(mixture, host_index=k, host_count=2) for k in (0, 1)]
    return [resumed(host, state) if state else iter(host) for host in hosts]


def test_hosts_of_a_stream_either_side_of_a_schedule_entry_go_through_an_edit(two, tmp_path):
    two.add("c", lengths(200, 8, seed=3))
    schedule = [{"step": 10, "weights": {"a": 0, "b": 1}}]
    hosts = streams(two.mixture({"a": 1, "b": 0}, schedule=schedule, max_epochs=0.9))
    seen = take(hosts[0], 4) + take(hosts[1], 60)
    for k, host in enumerate(hosts):
        Saved(codec.load(host.get_state()), (k,), with_run=k == 0).write(tmp_path)
    write_array_record(two.folder / "b/early.array_record", [{"text": [1]}] * 30)

    schedule = [{"step": 10, "weights": {"a": 0, "b": 1, "c": 0}}]
    edited = two.mixture({"a": 1, "b": 0, "c": 1}, schedule=schedule, max_epochs=1)
    hosts = streams(edited, HANDLER.restore(tmp_path))
    seen += take(hosts[0], 3)
    state = grainmix.merge_states(host.get_state() for host in hosts)
    seen += itertools.chain(*streams(two.mixture(dict.fromkeys("abc", 1), max_epochs=1), state))
    assert np.array_equal(np.sort(np.concatenate([r.value for r in seen])), two.ids(*"abc"))
