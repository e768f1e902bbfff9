"""A fault in the middle of a skip, a restore or a first save, with hosts on threads."""

import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import on_hosts, plain, take


class Flaky:
    """Records that fill a row each. Record 7 cannot be read until it is mended."""

    is_mended = False

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 7 and not self.is_mended:
            raise OSError("the image is truncated")
        return [index] * 4


def start(data, index=0, count=1, **options):
    mixture = {"a": {"data": data, "weight": 1}}
    shape = {"global_batch_size": 2, "seq_len": 4, "packing": "concat", "shuffle": False}
    return iter(grainmix.Loader(mixture, **shape, host_index=index, host_count=count, **options))


def skips(batches):
    log = batches.get_state()["run"]["log"]
    return [(entry["step"], entry["skipped"]) for entry in log if entry["cause"] == "skip"]


@pytest.mark.parametrize("count", [1, 2])
def test_a_skip_that_fails_midway_is_logged_as_far_as_it_came_on_every_host(count):
    def host(index, agree):
        batches = start(data := Flaky(), index, count, agree=agree)
        next(batches)
        with pytest.raises(GrainmixError, match="record 7: the dataset raised OSError"):
            batches.skip(5)
        assert (batches.step, skips(batches)) == (3, [(1, 2)])
        data.is_mended = True
        batches.skip(3)
        assert skips(batches) == [(1, 2), (3, 3)]
        return next(batches)["inputs"][:, 0].tolist(), batches.get_state()

    rows, states = zip(*on_hosts(count, host), strict=True)
    assert [first for own in rows for first in own] == [12, 13]
    assert grainmix.merge_states(states)["step"] == 7


def test_an_interrupted_skip_is_logged():
    class Interrupted(Flaky):
        def __getitem__(self, index):
            if index == 40:
                raise KeyboardInterrupt
            return [index] * 4

    batches = start(Interrupted(), prefetch=0, threads=0)
    with pytest.raises(KeyboardInterrupt):
        batches.skip(45)
    assert batches.step > 0
    assert skips(batches) == [(0, batches.step)]


@pytest.mark.parametrize("way", ["set_state", "restore"])
def test_origins_describe_no_batch_from_before_a_restore(tmp_path, way):
    batches = start([[k] * 4 for k in range(100)])
    state = batches.get_state()
    batches.snapshot().write(tmp_path)
    take(batches, 3)
    assert [origin.index for origin in batches.origins()] == [4, 5]
    getattr(batches, way)(state if way == "set_state" else tmp_path)
    assert batches.origins() == []
    next(batches)
    assert [origin.index for origin in batches.origins()] == [0, 1]


@pytest.mark.parametrize("fault", ["state", "data"])
def test_a_state_that_one_host_refuses_is_adopted_by_none(fault):
    data = [[k] * 4 for k in range(100)]
    saved = start(data, lanes=2)
    take(saved, 5)
    state = saved.get_state()

    def host(index, agree):
        batches = start(data[: 100 - (index and fault == "data")], index, 2, agree=agree)
        with pytest.raises(GrainmixError, match=r"not a grainmix state|has 99 now") as caught:
            batches.set_state({} if index and fault == "state" else state)
        return batches.step, str(caught.value)

    (step, heard), (other_step, cause) = on_hosts(2, host)
    assert (step, other_step, heard) == (0, 0, f"host 1 failed: {cause}")


def test_a_save_before_the_first_batch_compares_the_hosts():
    data = [[k] * 4 for k in range(100)]

    def host(index, agree):
        with pytest.raises(GrainmixError, match="Give all hosts the same mixture"):
            grainmix.MixtureSave(start(data, index, 2, agree=agree, seed=index))
        batches = start(data, index, 2, agree=agree)
        grainmix.MixtureSave(batches)
        return plain(next(batches)["inputs"])

    assert on_hosts(2, host) == [[[0] * 4], [[1] * 4]]
