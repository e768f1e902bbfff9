import json

import pytest
from typer.testing import CliRunner

from grainmix.cli import build_app


class Cli:
    """Runs a command in this process. A `GrainmixError`, which `main` would print, is raised."""

    def __init__(self):
        self._app = build_app()

    def __call__(self, *args, code=0):
        result = CliRunner().invoke(self._app, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, *args, code=0):
        return json.loads(self(*args, "--json", code=code).stdout)


@pytest.fixture(scope="session")
def cli():
    return Cli()


@pytest.fixture
def save(tmp_path):
    """Writes the files that Orbax would, without its start-up time. Gives the run's folder."""

    def save(iterator, name=None):
        folder = tmp_path / "run" / (name or str(iterator.step)) / "data"
        folder.mkdir(parents=True)
        iterator.snapshot().write(folder)
        return tmp_path / "run"

    return save


@pytest.fixture
def write(tmp_path):
    def write(fields, name="mixture.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(fields))
        return tmp_path / name

    return write
