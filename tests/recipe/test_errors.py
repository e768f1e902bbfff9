"""Each fault of a mixture is named with its file, its line and its source."""

import json

import pytest

from grainmix import GrainmixError, Source, load_mixture
from grainmix.limits import MAX_NESTING, MAX_RECIPE_BYTES, MAX_SOURCES

TEMPLATE = """{"sources": {
  "web": {"path": "w", "weight": 1},
  "stem": {"weight": 1, "sources": {
    "code": {"path": "c", "weight": 1},
    "math": %s}}},
 %s}"""
MATH = '{"path": "m", "weight": 1}'


@pytest.fixture
def refusal(tmp_path):
    """What follows the file's name in the message."""

    def load(text, **options):
        path = tmp_path / "mix.json"
        path.write_text(text)
        with pytest.raises(GrainmixError) as caught:
            load_mixture(path, **options)
        assert str(caught.value).startswith(str(path))
        return str(caught.value).removeprefix(str(path))

    return load


@pytest.mark.parametrize(
    "weight", ["-1", "NaN", "Infinity", "1e999", "true", '"heavy"', '"0,4"', '"4K"', '""', "[1]"]
)
def test_a_bad_weight_is_refused(refusal, weight):
    message = refusal(TEMPLATE % (f'{{"path": "m", "weight": {weight}}}', ""))
    assert message.startswith(', line 5: source "math": weight: found ')
    assert "not negative" in message


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('{"path": "m", "wieght": 1}', 'unknown key "wieght". Did you mean "weight"?'),
        ('{"path": "m", "weight": 1, "zzz": 1}', 'unknown key "zzz". Use one of: '),
        ('{"path": "m"}', "has no weight, unlike code"),
        ('{"weight": 1}', 'has no "path"'),
        ('{"path": "", "weight": 1}', "path: is empty"),
        ('{"path": [], "weight": 1}', "path: is empty"),
        ('{"path": ["m", null], "weight": 1}', "path: found None"),
        ('["m", 0.5]', "path: found 0.5"),
        ("0.5", "expected an object"),
        ('{"path": "m", "weight": 1, "slice": "98%"}', "slice: found '98%'"),
        ('{"path": "m", "weight": 1, "slice": ":101%"}', "slice: found ':101%'"),
        ('{"path": "m", "weight": 1, "max_epochs": 0}', "max_epochs: found 0"),
        ('{"path": "m", "weight": 1, "shuffle": "no"}', "shuffle: found 'no'"),
        ('{"path": "m", "weight": 1, "format": "json"}', 'Did you mean "jsonl"?'),
        ('{"path": "m", "weight": 1, "completion": "a"}', '"prompt" and "completion"'),
        ('{"weight": 1, "sources": {}}', "lists no sources"),
    ],
)
def test_a_bad_entry_is_refused(refusal, entry, cause):
    message = refusal(TEMPLATE % (entry, ""))
    assert message.startswith(', line 5: source "math": ')
    assert cause in message


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ('"units": "tokens"', 'unknown key "units". Did you mean "unit"?'),
        ('"unit": "TOKEN"', 'Did you mean "tokens"?'),
        ('"stop": "first"', "first_exhausted"),
        ('"schedule": {"step": 1}', "expected a list"),
        ('"schedule": [{"weights": {}}]', "schedule entry 1: step: this key is missing"),
        ('"schedule": [{"step": 1.5, "weights": {}}]', "step: found 1.5"),
        ('"schedule": [{"step": 1, "weights": {}, "rmap": 2}]', 'Did you mean "ramp"?'),
        ('"schedule": [{"step": 1, "weights": {"wbe": 2}}]', 'named "wbe". Did you mean "web"?'),
        ('"schedule": [{"step": 1, "weights": {"old": 2}}]', "make it a group of its parts"),
        ('"schedule": [{"step": 1, "weights": {"web": 0, "stem": 0}}]', "every weight at 0"),
        (
            '"schedule": [{"step": 9, "weights": {}}, {"step": 3, "weights": {}}]',
            "schedule entry 2: step: step 3 is out of order. Move it before entry 1 (step 9).",
        ),
        (
            '"schedule": [{"step": 1, "weights": {}, "ramp": 9}, {"step": 3, "weights": {}}]',
            "Use step 10 or later",
        ),
    ],
)
def test_a_bad_option_is_refused(refusal, option, cause):
    message = refusal(TEMPLATE % (MATH, option))
    assert message.startswith(", line 6: ")
    assert cause in message


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ('{\n"a": {"path": "a", "weight": 0}}', ', line 2: source "a": every weight is 0'),
        ('{"a": "a",\n"unit": "tokens"}', ', line 2: "unit" belongs to the long form'),
        ('{"a": "a",\n"a": "b"}', ', line 2: "a" is given twice, here and on line 1'),
        ('{"a": {"path": "a",\n\n"path": "b"}}', ', line 3: "path" is given twice'),
        ('{"\\u00e9": "a",\n"e\\u0301": "b"}', ', line 2: "é" is given twice'),
        ('{"g": {"sources":\n{"g": "a"}}}', ', line 1: source "g": the name is used twice'),
        ('{"a": "a"\n"b": "b"}', ", line 2, column 1: not valid JSON"),
        ("{\n'a': 'a'}", ", line 2, column 1: not valid JSON"),
        ('{"text": "a"}\n{"text": "b"}', ", line 2, column 1: not valid JSON (Extra data)"),
        ('{"a": {"path": "a", "weight": 0,4}}', ", line 1, column 33: not valid JSON"),
        ("// nothing yet\n", " is empty"),
        ("{}", ": lists no sources"),
        ('["a"]', " holds a list"),
    ],
)
def test_a_bad_file_is_refused(refusal, text, start):
    assert refusal(text).startswith(start)


def test_a_weight_without_the_percent_sign_of_its_siblings_is_not_guessed(refusal):
    text = '{"a": {"path": "a", "weight": "40%"},\n"b": {"path": "b", "weight": 60}}'
    assert refusal(text).startswith(', line 2: source "b": weight: some weights have a percent')


def test_all_faults_are_reported_at_once(refusal):
    message = refusal(json.dumps({f"s{k}": {"path": "p", "weight": -1} for k in range(25)}))
    assert message.count("weight: found -1") == 20
    assert message.endswith("and 5 more.")


@pytest.mark.parametrize(
    ("blend", "cause"),
    [
        (["1", "2"], "neither all paths nor pairs"),
        (["30", "a", "70"], "neither all paths nor pairs"),
        (["30", "a", "b", "c"], "neither all paths nor pairs"),
        ("a 30 b 70", "neither all paths nor pairs"),
        ("1 a 2 a", 'lists "a" twice'),
        ("1 a -2 b", 'source "b": weight: found'),
        ("0 a 0 b", "every weight is 0"),
        ([["30", "a", "b"]], "is no weight and no path"),
        ([], "lists no paths"),
    ],
)
def test_a_manifest_in_doubt_gets_a_message_not_a_guess(refusal, blend, cause):
    message = refusal(f'{{"valid": null,\n"train": {json.dumps(blend)}}}', split="train")
    assert message.startswith(", line 2: ")
    assert cause in message


def test_a_manifest_needs_a_split_that_it_has(refusal):
    manifest = '{"train": "a", "valid": "b", "test": null}'
    assert "manifest of splits (train, valid)" in refusal(manifest)
    assert 'no data for split "test"' in refusal(manifest, split="test")
    assert 'Did you mean "valid"' in refusal(manifest, split="validation")
    assert 'Did you mean "valid"' in refusal('{"train": ["a"], "validation": ["b"]}')
    assert "not a manifest" in refusal('{"a": {"path": "a"}}', split="train")


@pytest.mark.parametrize(
    ("mixture", "cause"),
    [
        ("a*,0,3;b*,0,7", 'cannot read "a*,0,3"'),
        ("a*,0.3;b*", 'source "b*": has no weight'),
        ("a*,b*", "weight: found 'b*'"),
        ("a*,1;a*,2", 'lists "a*" twice'),
        ("", "lists no sources"),
        ("absent.json", "absent.json: No such file"),
        ({"\u00e9": "a", "e\u0301": "b"}, '"é" is given twice'),
        ({"a\x1b[2J": {}}, 'source "a\\x1b[2J"'),
        (None, "not NoneType"),
    ],
)
def test_a_bad_string_or_dict_is_refused(mixture, cause):
    with pytest.raises(GrainmixError) as caught:
        load_mixture(mixture)
    assert cause in str(caught.value)


def test_a_source_made_in_python_raises_our_error():
    with pytest.raises(GrainmixError, match='Did you mean "weight"'):
        Source(path="a", wait=1, weigth=1)


def test_a_file_over_the_size_limit_is_refused(tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(MAX_RECIPE_BYTES + 1)
    with pytest.raises(GrainmixError, match="over the limit of 32 MB"):
        load_mixture(tmp_path / "big.json")


def test_nesting_over_the_limit_is_refused(refusal):
    assert f"line 1: nested over {MAX_NESTING} deep" in refusal("[" * 100_000)
    entry, loop = "path", {}
    loop["sources"] = {"again": loop}
    for depth in range(1000):
        entry = {"sources": {f"g{depth}": entry}}
        if depth == 18:
            assert load_mixture(entry).shares() == {"g0": 1}
        if depth in (25, 999):
            with pytest.raises(GrainmixError, match="nested"):
                load_mixture(entry)
    with pytest.raises(GrainmixError, match="nested"):
        load_mixture(loop)


def test_more_sources_than_the_limit_are_refused():
    with pytest.raises(GrainmixError, match=f"over {MAX_SOURCES:,} sources"):
        load_mixture(dict.fromkeys(map(str, range(MAX_SOURCES + 1)), "path"))


def test_data_and_yaml_are_told_from_a_broken_mixture(refusal):
    assert "looks like data" in refusal('{"text": "a"}\n{"text": "b"}\n')
    assert "Mixtures are JSON" in refusal("# web\na:\n  path: raw/a.jsonl\n  weight: 1\n")
    assert "Check the quotes" in refusal('{"a": "a"}}')
    assert "Markdown code fence" in refusal('```json\n{"a": "a"}\n```\n')


def test_bare_weights_point_to_with_weights():
    with pytest.raises(GrainmixError, match=r'"path".*with_weights'):
        load_mixture({"bard": 0.5})


def test_a_dataset_of_splits_asks_for_one():
    splits = type("DatasetDict", (dict,), {})(train=["a"], test=["b"])
    for entry in (splits, {"data": splits}, {"path": splits}):
        with pytest.raises(GrainmixError, match=r'Pick one, as in dataset\["train"\]'):
            load_mixture({"a": entry})
