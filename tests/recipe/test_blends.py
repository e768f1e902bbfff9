"""Megatron's blends, as text and as pairs."""

import json
from fractions import Fraction as F

import jsonschema
import pytest

import grainmix
from grainmix import GrainmixError, load_mixture
from grainmix.recipe.schema import mixture_schema
from tests.formats import writers
from tests.support import take

SHARES = {"data/a": F(1, 4), "data/b": F(3, 4)}


@pytest.mark.parametrize(
    "text",
    [
        "0.25 data/a\n0.75 data/b\n",
        "25 data/a 75 data/b",
        "# the web\r\n1\tdata/a  # crawl\r\n\r\n3 data/b",
        "data/a\ndata/b\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_a_blend(tmp_path, text, encoding):
    (tmp_path / "blend.txt").write_bytes(text.encode(encoding))
    assert load_mixture(tmp_path / "blend.txt").shares(0, {"data/a": 1, "data/b": 3}) == SHARES


def test_a_string_is_a_blend_unless_it_is_maxtexts():
    assert load_mixture("0.25 data/a 0.75 data/b").shares() == SHARES
    assert load_mixture("1 a.bin 1 b/*").shares() == {"a.bin": 0.5, "b/*": 0.5}
    assert load_mixture("2024 crawl/*,1").shares() == {"2024 crawl/*": 1}
    assert load_mixture("2024 web crawl/*,1").shares() == {"2024 web crawl/*": 1}


def test_a_manifest_may_list_pairs():
    fields = {"train": [["0.25", "data/a"], [0.75, "data/b"]], "valid": None, "test": None}
    assert load_mixture(fields, split="train").shares() == SHARES
    jsonschema.validate(fields, mixture_schema())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 a\n2 b\nc\n3 d\n", "neither all paths nor pairs.*from line 3 on"),
        ("1 a\n-2 b\n", r"blend\.txt, line 2: source \"b\": weight"),
        ("1 a\n2 a\n", 'lists "a" twice'),
    ],
)
def test_a_mistake_in_a_blend_is_placed(tmp_path, text, message):
    (tmp_path / "blend.txt").write_text(text)
    with pytest.raises(GrainmixError, match=message):
        load_mixture(tmp_path / "blend.txt")


def test_a_blend_of_prefixes_gives_the_batches_of_the_same_manifest(tmp_path):
    for number, name in enumerate("ab"):
        writers.megatron(tmp_path / "data" / name, writers.documents(9, 1000 * number))
    (tmp_path / "blend.txt").write_text("1 data/a 3 data/b")
    (tmp_path / "m.json").write_text(json.dumps({"train": [[1, "data/a"], [3, "data/b"]]}))
    forms = tmp_path / "blend.txt", load_mixture(tmp_path / "m.json", split="train")
    first, second = ([r[:2] for r in take(iter(grainmix.mix(form)), 40)] for form in forms)
    assert first == second
    assert [source for source, _ in first].count("data/b") == 30
