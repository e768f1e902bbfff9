"""Faults of one of two real JAX processes, around saving and restoring. See faulty_host.py."""

import contextlib
import json
import sys

import orbax.checkpoint as ocp
import pytest

from scripts import processes
from tests.hosts.faulty_host import GLOO_SECONDS
from tests.support import ROOT

pytestmark = pytest.mark.slow


def run(folder, *scenarios):
    with contextlib.chdir(ROOT):
        command = [sys.executable, "-m", "tests.hosts.faulty_host", folder, *scenarios]
        assert processes.launch(command, 2) == 0
    return [json.loads((folder / f"seen-{index}.json").read_text()) for index in range(2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def hosts(folder):
    return run(folder, "saves", "restores")


@pytest.mark.parametrize("api", ["async", "sync", "v1"])
def test_a_write_that_fails_on_one_host_fails_the_save_on_all(folder, hosts, api):
    for seen in hosts:
        assert "lane-00001.json cannot be written (No space left on device)" in seen[f"full {api}"]
    assert "host 1 failed" in hosts[0][f"full {api}"]
    assert not (folder / ("full-v1" if api == "v1" else f"full-{api}/0")).exists()


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("stale", "Give all hosts the same mixture"),
        ("stale by hand", "Give all hosts the same mixture"),
        ("stale stream", "Give all hosts the same mixture"),
        ("unopened", 'source "a"'),
        ("unlisted", "run.json cannot be looked up (Input/output error)"),
        ("uneven", "host 0 is at step 1 and host 1 at step 2"),
    ],
)
def test_a_save_that_could_not_be_restored_is_refused_on_all(folder, hosts, case, cause):
    assert all(cause in seen[case] for seen in hosts)
    assert ocp.utils.checkpoint_steps(folder / case) == []


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        *((f"seed{way}", "saved with seed 0") for way in ("", " by hand", " stream", " v1")),
        ("data", "had 99 records when saved and has 98 now"),
        ("file", "lane-00001.json is missing"),
        ("state", "is not a grainmix state"),
        ("alone", "Restore on all hosts or on none"),
    ],
)
def test_a_restore_that_one_host_refuses_fails_on_all_with_the_cause(hosts, case, cause):
    assert all(cause in seen[case] for seen in hosts)


def test_after_those_faults_no_host_has_moved_and_the_job_can_save_and_restore(hosts):
    assert [(seen["step"], seen["sound"], seen["restored"]) for seen in hosts] == [
        (3, None, None)
    ] * 2


def test_hosts_wait_for_one_that_opens_later_than_a_collective_would_wait(tmp_path):
    quick, slow = run(tmp_path, "late")
    assert quick["rows"] == slow["rows"] == 2
    assert quick["waited"] > GLOO_SECONDS
