"""What release 0.2 stored opens, and each of its runs delivers exactly the tokens that it owed.

The order and the packing may differ from the release's. write.py says what each run is.
"""

import json
import tarfile
from collections import Counter
from pathlib import Path

import pytest

import grainmix
from tests.stored.runs import ARCHIVE, cut_before, dataset, delivered, restored

with tarfile.open(ARCHIVE) as _archive:
    RUNS = [Path(name).stem for name in _archive.getnames() if Path(name).match("runs/*.json")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def finish(name, run, **remedy):
    """The elements of the rest of the run, and of its holdout."""
    loader = dataset(**run["arguments"], **remedy)
    batches = restored(name, iter(loader))
    try:
        if run["then"]:
            batches.update(run["then"])
        held = run["holdout"] and list(loader.validation())
        return list(batches), held
    finally:
        batches.close()


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_delivers_what_it_owes_and_keeps_its_holdout(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    run = json.loads(Path("runs", f"{name}.json").read_text())
    try:
        rest, held = finish(name, run)
    except grainmix.GrainmixError as refusal:
        # A run that the release cut unasked may be refused, if the remedy lets it go on.
        if not any(key in str(refusal) for key in run["remedy"] or ()):
            raise
        rest, held = finish(name, run, **run["remedy"])
    for elements, owed in (rest, Counter(run["owed"])), (held or [], Counter(run["holdout"])):
        assert not delivered(elements) - owed
        assert not owed - delivered(elements) - cut_before(elements)
