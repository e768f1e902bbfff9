"""The benchmark runs and reports. Its quick mode measures no speed worth checking."""

import json
import subprocess
import sys

import pytest

from scripts.benchmark import CASES
from tests.support import ROOT


@pytest.mark.slow
def test_every_case_runs_and_gives_figures(tmp_path):
    # A clone may lack the release's commit, so this tree stands in for the release.
    command = [sys.executable, ROOT / "scripts/benchmark.py", "--quick", "--release", ROOT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = json.loads((tmp_path / "benchmark.json").read_text())["results"]
    assert {row["case"] for row in rows} == set(CASES)
    assert all(row["what"] in result.stdout and row["value"] >= 0 for row in rows)
    assert any(row["unit"] == "× the release" for row in rows)
    assert all(row["value"] > 0 for row in rows if row["unit"] == "× 4 sources")
    (unread,) = (row for row in rows if row["case"] == "scale.many_files")
    assert unread["value"] == 0
