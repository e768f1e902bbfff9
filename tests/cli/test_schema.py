import json

import jsonschema
import pytest

import grainmix
from grainmix.recipe.schema import mixture_schema
from tests.support import ROOT

A = {"path": "a/*", "weight": 1}
SOUND = [
    {"a": A, "b": {"path": ["b", "c"], "weight": "40%"}},
    {"$schema": "mixture.schema.json", "a": "a/*", "b": ["b", "c"]},
    {"sources": A, "unit": A},
    {"$schema": "x", "sources": {"a": A}, "unit": "tokens", "stop": "all_exhausted"},
    {"sources": {"path": A, "sources": A}, "max_epochs": 0.5},
    {"sources": {"g": {"sources": {"a": {"tokens": "1.4T"}, "b": "b"}, "weight": None}}},
    {"sources": {"a": A}, "schedule": [{"step": "1K", "ramp": 1e3, "weights": {"a": 2}}]},
    {"a": {"path": "a", "slice": ":98%", "shuffle": False, "format": "jsonl", "messages": "m"}},
    {"train": ["30", "a", 70, "b"], "valid": "1.0 c", "test": None},
]
TYPOS = [
    {},
    {"a": {"path": "a", "wieght": 1}},
    {"a": {"weight": 1}},
    {"a": {"path": "a", "weight": -1}},
    {"a": {"path": "a", "weight": "heavy"}},
    {"a": {"path": "a", "slice": "98%"}},
    {"a": {"path": ""}},
    {"a": 3},
    {"a": A, "unit": "tokens"},
    {"sorces": {"a": A}},
    {"sources": {}},
    {"sources": {"a": A}, "units": "tokens"},
    {"sources": {"a": A}, "unit": "token"},
    {"sources": {"a": A}, "max_epochs": 0},
    {"sources": {"g": {"sources": {"a": {"path": "a", "feild": "x"}}}}},
    {"sources": {"a": A}, "schedule": [{"step": 1, "weight": {"a": 2}}]},
]
VALIDATOR = jsonschema.Draft202012Validator(mixture_schema())


def test_the_committed_schema_is_current(cli):
    jsonschema.Draft202012Validator.check_schema(cli.json("schema"))
    committed = json.loads((ROOT / "configs/mixture.schema.json").read_text())
    assert cli.json("schema") == committed, "run: grainmix schema > configs/mixture.schema.json"


@pytest.mark.parametrize("fields", SOUND)
def test_the_schema_accepts_what_the_parser_accepts(fields):
    grainmix.load_mixture(fields, split="train" if "train" in fields else None)
    VALIDATOR.validate(fields)


@pytest.mark.parametrize("name", ["grain_mixture.json", "pretraining.json"])
def test_the_schema_accepts_the_examples(name):
    VALIDATOR.validate(json.loads((ROOT / "configs" / name).read_text()))


@pytest.mark.parametrize("fields", TYPOS)
def test_the_schema_rejects_typos_as_the_parser_does(fields):
    with pytest.raises(grainmix.GrainmixError):
        grainmix.load_mixture(fields)
    assert not VALIDATOR.is_valid(fields)
