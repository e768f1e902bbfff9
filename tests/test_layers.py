"""Stages import in one direction, and only the public API of what they depend on."""

import ast
import graphlib
import subprocess
import sys

from tests.support import ROOT

LAYERS = [
    {"compiled", "credentials", "errors", "extras", "limits"},
    {"progress", "storage"},
    {"order"},
    {"recipe"},
    {"state"},
    {"change"},
    {"formats"},
    {"text"},
    {"sources"},
    {"engine"},
    {"hosts"},
    {"loader"},
    {"checkpoint", "maxtext"},
    {"tools"},
    {"torch"},
    {"cli", "__init__", "__main__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
MODULES = sorted((ROOT / "grainmix").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def stage_of(path):
    return path.relative_to(ROOT / "grainmix").parts[0].removesuffix(".py")


def test_a_stage_imports_only_from_those_before_it():
    upward = [
        (str(path), ".".join(name))
        for path in MODULES
        for name in imports(path)
        if (
            name[0] == "grainmix"
            and name[1:]
            and RANK.get(name[1], RANK["loader"]) > RANK[stage_of(path)]
        )
        or (name[0] in ("jax", "orbax") and RANK[stage_of(path)] < RANK["hosts"])
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    def name_of(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    known = set(map(name_of, MODULES)) - {"grainmix"}  # which loads its names lazily
    graph = {
        name_of(path): known & {".".join(parts) for n in imports(path) for parts in (n, n[:-1])}
        for path in MODULES
    }
    assert graph["grainmix.engine.lane"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the circle


def test_no_private_module_is_imported():
    private = [
        (str(path), ".".join(name))
        for path in MODULES
        for name in imports(path)
        if any(part.startswith("_") for part in name)
    ]
    assert private == []


def test_importing_the_package_and_parsing_a_mixture_does_not_import_jax():
    code = "import grainmix, sys; grainmix.load_mixture('a*,1'); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
