"""Real JAX processes on 127.0.0.1, and real Orbax. host.py is what each process runs."""

import contextlib
import json
import os
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest
from filelock import FileLock

import grainmix
from scripts import processes
from tests.hosts.host import EDITED, MESHES, SHAPE, WEIGHTS
from tests.support import ROOT, Corpus, lengths, plain, take, tokens_of, write_array_record

SCENARIOS = "saving local_disks restoring sharded watching updating disagreeing ending failing"

each_size = pytest.mark.parametrize("count", [2, 3])


def write_sources(folder):
    corpus = Corpus(folder)
    for seed, name in enumerate("abc"):
        corpus.add(name, lengths(300, seed=seed), files=2)
    records = [b"\xff" if index == 301 else {"text": [index] * 9} for index in range(400)]
    write_array_record(folder / "bad/0.array_record", records)
    return corpus.add("tiny", [5]).add("long", [900, *lengths(40)])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("copy"))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The folder in which a job of 2 processes has run, then one of 3: once for all workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jobs"
    with FileLock(folder.with_suffix(".lock")), contextlib.chdir(ROOT):
        if not folder.exists():
            write_sources(folder)
            command = [sys.executable, "-m", "tests.hosts.host", folder, *SCENARIOS.split()]
            assert [processes.launch(command, count) for count in (2, 3)] == [0, 0]
    return folder


@pytest.fixture
def seen(jobs):
    def by_host(count, scenario, key=None):
        files = (jobs / f"of-{count}/seen-{index}.json" for index in range(count))
        hosts = [json.loads(file.read_text())[scenario] for file in files]
        return [host[key] for host in hosts] if key else hosts

    return by_host


def joined(hosts):
    """Global batches, from each host's list of batches."""
    return [
        {key: [row for part in parts for row in part[key]] for key in parts[0]}
        for parts in zip(*hosts, strict=True)
    ]


def alone(corpus, weights=WEIGHTS, **options):
    """The unbroken run, on one process."""
    return iter(grainmix.Loader(corpus.mixture(weights), **SHAPE, **options))


@each_size
def test_processes_make_the_global_batches_of_one_with_as_many_lanes(corpus, seen, count):
    assert joined(seen(count, "saving")) == plain(take(alone(corpus, lanes=count), 10))


@each_size
def test_a_save_on_two_goes_on_with_the_unbroken_runs_batches(corpus, seen, count):
    unbroken = joined(seen(2, "saving"))
    assert joined(seen(count, "restoring", "v0")) == unbroken[5:]
    assert joined(seen(count, "restoring", "v1")) == unbroken[7:]
    four_lanes = plain(take(alone(corpus, lanes=4), 7))
    assert seen(count, "restoring", "shared") == [four_lanes[4:]] * count


@each_size
def test_a_save_on_several_goes_on_on_one(corpus, jobs, seen, count):
    unbroken, batches = joined(seen(count, "saving")), alone(corpus)
    with ocp.CheckpointManager(jobs / f"of-{count}/v0") as manager:
        manager.restore(5, args=ocp.args.Composite(data=grainmix.MixtureRestore(batches)))
    assert plain(take(batches, 5)) == unbroken[5:]


@each_size
def test_lanes_dealt_anew_lose_and_repeat_nothing(corpus, seen, count):
    delivered = joined(seen(2, "saving"))[:5] + joined(seen(count, "restoring", "dealt"))
    assert np.array_equal(np.sort(tokens_of(delivered)), corpus.ids("a", "b"))


@each_size
@pytest.mark.parametrize("mesh", MESHES)
def test_each_device_holds_its_part_of_the_global_batch(corpus, seen, count, mesh):
    expected = take(alone(corpus, lanes=4), 2)[1]["inputs"]
    covered = np.zeros(expected.shape, bool)
    for shards in seen(count, "sharded", mesh):
        for (rows, columns), data in shards:
            assert data == expected[slice(*rows), slice(*columns)].tolist()
            covered[slice(*rows), slice(*columns)] = True
    assert covered.all()


@each_size
def test_a_watched_edit_takes_effect_at_one_step_once_all_can_use_it(corpus, seen, count):
    batches = alone(corpus, lanes=count)
    expected = take(batches, 3)
    batches.update(corpus.mixture(EDITED))
    expected += take(batches, 12)
    batches.update(corpus.mixture({**EDITED, "c": 4}))
    assert joined(seen(count, "watching", "batches")) == plain(expected + take(batches, 3))
    assert seen(count, "watching", "log") == [[[0, "start"], [3, "watch"], [15, "watch"]]] * count
    for warnings in seen(count, "watching warnings"):
        half_written, unopened = (line for line in warnings if "stay on the old mixture" in line)
        assert "step 6" in half_written
        assert "not valid JSON" in half_written
        assert "step 9" in unopened
        assert "matches no file" in unopened


@each_size
def test_an_update_changes_all_hosts_or_none(corpus, seen, count):
    for differing, missing in seen(count, "updating", "refusals"):
        assert "Give all hosts the same mixture" in differing
        assert 'source "gone"' in missing
    batches = alone(corpus, lanes=count)
    expected = take(batches, 4)
    batches.update(corpus.mixture(EDITED))
    assert joined(seen(count, "updating", "batches")) == plain(expected + take(batches, 4)[2:])


@each_size
def test_hosts_with_different_mixtures_or_seeds_are_all_refused(seen, count):
    for refusals in seen(count, "disagreeing"):
        assert all("Give all hosts the same mixture" in refusal for refusal in refusals)


@each_size
def test_a_finite_mixture_of_uneven_sources_ends_at_one_step_on_all(corpus, seen, count):
    unaided = seen(count, "ending", "alone")
    assert len(set(unaided)) > 1
    delivered = joined(seen(count, "ending", "local"))
    assert min(unaided) < len(delivered) < max(unaided)  # hosts share out the end
    assert np.array_equal(np.sort(tokens_of(delivered)), corpus.ids("tiny", "long"))
    assert seen(count, "ending", "global") == [delivered] * count


@each_size
def test_a_bad_record_on_one_host_of_a_finite_run_stops_all_at_one_step(seen, count):
    errors, steps = zip(*seen(count, "failing"), strict=True)
    assert all("record 301" in error for error in errors)
    assert len(set(steps)) == 1


def test_an_agree_that_does_not_give_every_hosts_message_is_refused(corpus):
    batches = alone(corpus, host_index=1, host_count=2, agree=lambda message: [message])
    with pytest.raises(grainmix.GrainmixError, match="Return every host's"):
        next(batches)


@each_size
def test_hosts_that_save_to_their_own_disks_resume_from_them(seen, count):
    assert all(unbroken == resumed for unbroken, resumed in seen(count, "local_disks"))
