"""Today's code gives the batches that the first release gave, in new runs and in resumed ones.

A failure names the parts that differ: "batches"; "lanes", which are the lanes of `get_state()`
at the end; "stats"; or "run", which is the digest that a checkpoint holds. Never record the
digests from later code. record.py says how to add a run and how to see a difference in full.
"""

import json

import pytest

import grainmix
from grainmix.change import planner
from grainmix.state.settings import PACKINGS
from tests.golden.data import write_files
from tests.golden.file_runs import CONVERSIONS
from tests.golden.loader_runs import UNITS
from tests.golden.runs import DIGESTS, digests, released_states
from tests.golden.scenarios import RUNS

RELEASED = json.loads(DIGESTS.read_text())

CUT_UNASKED = (
    *(f"masks-{packing}-{unit}/0" for packing in PACKINGS for unit in UNITS),
    *(f"text-{packing}-{unit}/{leg}" for packing in PACKINGS for unit in UNITS for leg in "01"),
    *(f"sample-packed-{packing}/2" for packing in PACKINGS),
    *("text-bare", "sample-converted-pairs/", "sample-long-form/"),
)
"""The release cut answers in these runs without being asked. They are compared as if it were."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    write_files(folder)
    return folder


@pytest.fixture(autouse=True)
def _own_cache(folder, monkeypatch):
    """All runs share one cache, since making a folder for each would take longer than the run."""
    monkeypatch.setenv("GRAINMIX_CACHE", str(folder / "cache"))


@pytest.mark.parametrize("name", RELEASED)
def test_a_run_gives_what_the_release_gave(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(planner, "REVISION", 0)  # the rules under which the digests were recorded
    if name.startswith(CUT_UNASKED):
        with pytest.raises(grainmix.GrainmixError, match="nothing is cut unless you ask"):
            RUNS[name].play(released_states())
        if name.startswith("masks-"):  # the release also cut packed records within documents
            return
        monkeypatch.setattr(planner, "is_guarded", lambda *_: False)
    found = digests(RUNS[name].play(released_states())[0])
    assert [part for part, digest in RELEASED[name].items() if found[part] != digest] == []


def test_every_run_was_recorded():
    assert list(RUNS) == list(RELEASED)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_convert_keeps_the_shards_that_the_release_wrote(name, tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    plan = tmp_path / name / ".convert" / "plan.json"
    plan.write_text(plan.read_text().replace("/data", str(tmp_path)))
    conversion = grainmix.convert(out=name, **CONVERSIONS[name])
    assert conversion.kept == len(conversion.shards) == 1
