"""What each release stored opens, and each of its runs delivers exactly the tokens that it owed.

The order and the packing may differ from the release's. write.py says what each run is.
"""

import json
import tarfile
from collections import Counter
from pathlib import Path

import pytest

import grainmix
from tests.stored.runs import ARCHIVES, cut_before, dataset, delivered, restored


def runs_in(archive):
    with tarfile.open(archive) as opened:
        return [Path(name).stem for name in opened.getnames() if Path(name).match("runs/*.json")]


RUNS = [(archive.name, name) for archive in ARCHIVES for name in runs_in(archive)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for archive in ARCHIVES:
        with tarfile.open(archive) as opened:
            opened.extractall(folder / archive.name, filter="data")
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


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stored_run_delivers_what_it_owes_and_keeps_its_holdout(
    release, name, folder, monkeypatch
):
    monkeypatch.chdir(folder / release)
    run = json.loads(Path("runs", f"{name}.json").read_text())
    try:
        rest, held = finish(name, run)
    except grainmix.GrainmixError as refusal:
        # A run that the release cut unasked may be refused, if the remedy lets it go on.
        if not any(key in str(refusal) for key in run.get("remedy") or ()):
            raise
        rest, held = finish(name, run, **run["remedy"])
    for elements, owed in (rest, Counter(run["owed"])), (held or [], Counter(run["holdout"])):
        assert not delivered(elements) - owed
        assert not owed - delivered(elements) - cut_before(elements)
