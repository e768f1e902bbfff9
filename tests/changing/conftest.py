from tests.cli.conftest import cli, save

__all__ = ["cli", "save"]
