"""The manual builds into a site, whose API reference describes every public name."""

import re
import subprocess
import sys

import griffe
import pytest

import grainmix
import grainmix.torch
from tests.support import ROOT

API = ROOT / "docs/reference/api.md"
PUBLIC = [*grainmix.__all__, *(f"torch.{name}" for name in grainmix.torch.__all__)]


def test_the_site_builds_in_strict_mode_with_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    html = (tmp_path / "reference/api/index.html").read_text()
    assert [name for name in PUBLIC if f'id="grainmix.{name}"' not in html] == []


@pytest.fixture(scope="module")
def package():
    """Read from the source, as the site reads it, so that PyTorch need not be installed."""
    return griffe.load("grainmix", search_paths=[ROOT], docstring_parser="google")


def undescribed(thing):
    """The arguments of a function or a class that its docstring leaves out."""
    sections = thing.docstring.parsed if thing.docstring else []
    listed = (s.value for s in sections if s.kind.value in ("parameters", "attributes"))
    described = {item.name.lstrip("*") for items in listed for item in items}
    names = [parameter.name for parameter in thing.parameters if parameter.name != "self"]
    if thing.is_class and not names:  # a pydantic model or a named tuple takes its fields
        fields = (m for m in thing.attributes.values() if m.labels == {"instance-attribute"})
        names = [field.name for field in fields if not field.docstring]
    return [name for name in names if name not in described]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_described_and_an_example(name, package):
    thing = package[name]
    assert "examples" in [section.kind.value for section in thing.docstring.parsed]
    if name != "MixtureIterator":  # iter() constructs it
        assert undescribed(thing) == []


def test_the_methods_in_the_reference_have_their_arguments_described(package):
    listed = re.findall(r"::: grainmix\.(\S+)\n(?: .*\n)*? +members: \[([^]]*)]", API.read_text())
    names = [f"{owner}.{name.strip()}" for owner, members in listed for name in members.split(",")]
    methods = {name: package[name] for name in names if package[name].is_function}
    assert "MixtureIterator.update" in methods
    assert {name: left for name, method in methods.items() if (left := undescribed(method))} == {}
