"""Optional dependencies, and the error that says how to install one that is missing."""

import importlib
from types import ModuleType
from typing import Any

from grainmix.errors import GrainmixError


class Extra:
    """Stands in for an optional dependency's module, and imports the module on first use.

    Args:
        module: The name to import, such as "pyarrow.parquet".
        extra: The extra of grainmix that installs the module.
        purpose: What needs the module. The error message begins with this.
    """

    def __init__(self, module: str, extra: str, purpose: str) -> None:
        self._module, self._extra, self._purpose = module, extra, purpose

    def imported(self) -> ModuleType:
        """Imports the module now, or raises `GrainmixError` with the command that installs it."""
        try:
            return importlib.import_module(self._module)
        except ImportError as error:
            package = self._module.partition(".")[0]
            raise GrainmixError(
                f"{self._purpose} needs {package}, which cannot be imported ({error}). "
                f'Run this in your clone of grainmix: pip install ".[{self._extra}]"'
            ) from error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools such as doctest probe for these
            raise AttributeError(name)
        value = vars(self)[name] = getattr(self.imported(), name)
        return value
