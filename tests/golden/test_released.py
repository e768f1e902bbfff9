"""Today's code gives the recorded batches, in new runs and from the first release's states.

A failure names the parts that differ: "batches"; "lanes", which are the lanes of `get_state()`
at the end; "stats"; or "run", which is the digest that a checkpoint holds. record.py says when
the digests may be recorded again, and how to see a difference in full.
"""

import json

import pytest

import grainmix
from tests.golden.data import write_files
from tests.golden.file_runs import CONVERSIONS
from tests.golden.runs import DIGESTS, digests, outcome
from tests.golden.scenarios import RUNS

RECORDED = json.loads(DIGESTS.read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    write_files(folder)
    return folder


@pytest.fixture(autouse=True)
def _own_cache(folder, monkeypatch):
    """All runs share one cache, since making a folder for each would take longer than the run."""
    monkeypatch.setenv("GRAINMIX_CACHE", str(folder / "cache"))


@pytest.mark.parametrize("name", RECORDED)
def test_a_run_gives_the_recorded_batches(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    found = digests(outcome(RUNS[name]))
    assert [part for part, digest in RECORDED[name].items() if found.get(part) != digest] == []


def test_every_run_was_recorded():
    assert list(RUNS) == list(RECORDED)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_convert_keeps_the_shards_that_the_release_wrote(name, tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    plan = tmp_path / name / ".convert" / "plan.json"
    plan.write_text(plan.read_text().replace("/data", str(tmp_path)))
    conversion = grainmix.convert(out=name, **CONVERSIONS[name])
    assert conversion.kept == len(conversion.shards) == 1
