"""A file saved or typed another way reads the same as a clean one."""

import json

import pytest

from grainmix import GrainmixError, load_mixture

MIXTURE = """{
  "café": {"path": "my data//é #1/*", "weight": 0.4},
  "code": {"path": ["a", "b"], "weight": 0.6}
}
"""
MANIFEST = """{
  "train": ["0.4", "my data//é #1/*", "0.6", "b"],
  "valid": null
}
"""
SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "two marks": lambda text: ("\ufeff" + text).encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", " // note\r\n").encode(),
    "CR": lambda text: text.replace("\n", " # note\r").encode(),
    "comments": lambda text: ('/* "x": {\n */' + text.replace(",\n", ", // it's \"\n")).encode(),
    "trailing commas": lambda text: text.replace("\n}", ", // end\n}").replace("]", ",]").encode(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0\xa0").encode(),
    "a schema": lambda text: text.replace("{", '{"$schema": "s.json",', 1).encode(),
    "quoted weights": lambda text: text.replace(": 0.4", ': " 0.4"').encode(),
    "percent": lambda text: text.replace(": 0.6", ': "60 %"').replace('"0.4"', '"40%"').encode(),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize(("text", "split"), [(MIXTURE, None), (MANIFEST, "train")], ids=["m", "s"])
def test_a_file_saved_another_way_reads_the_same(tmp_path, way, text, split):
    path = tmp_path / "my mixture [é].json"
    path.write_bytes(SAVED[way](text))
    clean = load_mixture(json.loads(text), split=split)
    assert load_mixture(path, split=split).to_dict() == clean.to_dict()


@pytest.mark.parametrize("way", ["UTF-16", "CR", "CRLF", "byte-order mark"])
def test_lines_are_counted_as_an_editor_shows_them(tmp_path, way):
    (tmp_path / "m.json").write_bytes(SAVED[way](MIXTURE.replace("0.6", "-1")))
    with pytest.raises(GrainmixError, match='line 3: source "code"'):
        load_mixture(tmp_path / "m.json")


def test_an_encoding_that_cannot_be_told_is_refused_with_its_line(tmp_path):
    (tmp_path / "m.json").write_bytes(MIXTURE.encode("cp1252"))
    with pytest.raises(GrainmixError, match=r"m\.json, line 2: not UTF-8"):
        load_mixture(tmp_path / "m.json")


def test_an_accent_spelled_in_two_ways_is_one_name():
    schedule = [{"step": 1, "weights": {"caf\u00e9": 0.6}}]
    sources = json.loads(MIXTURE.replace("caf\u00e9", "cafe\u0301"))
    shares = load_mixture({"sources": sources, "schedule": schedule}).shares(1)
    assert shares == {"caf\u00e9": 0.5, "code": 0.5}
