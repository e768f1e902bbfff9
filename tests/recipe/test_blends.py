"""Megatron's blends, as text and as pairs."""

import json
from fractions import Fraction as F

import jsonschema
import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError, load_mixture
from grainmix.recipe.schema import mixture_schema
from tests.formats import writers
from tests.support import plain, resumed, run_cli, take, tokens_of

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


@pytest.fixture
def prefixes(tmp_path, monkeypatch):
    """Token files of short and of long documents, and JSONL files of the same documents."""
    monkeypatch.chdir(tmp_path)
    for name, first, count, length in (("web", 0, 2000, 4), ("books", 10_000, 300, 36)):
        docs = np.arange(first, first + count * length).reshape(count, length).tolist()
        writers.megatron(tmp_path / name, docs)
        lines = (json.dumps({"input_ids": doc}) + "\n" for doc in docs)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    (tmp_path / "blend.txt").write_text("0.5 web\n0.5 books\n")


def loader(mixture, **options):
    return grainmix.Loader(mixture, global_batch_size=4, seq_len=64, packing="concat", **options)


def share_of_web(batches):
    return (tokens_of(take(batches, 30)) < 10_000).mean()


@pytest.mark.parametrize(
    ("blend", "share"),
    [
        ("0.5 web 0.5 books", 0.5),
        ("blend.txt", 0.5),
        (load_mixture({"train": [[1, "web.bin"], [3, "books.bin"]]}, split="train"), 0.25),
        (load_mixture("0.5 web 0.5 books").to_dict() | {"max_epochs": 2}, 0.5),
        (load_mixture("1 web 1 books").with_weights({"web": 3}), 0.75),
        ("0.5 web.jsonl 0.5 books.jsonl", 0.1),
        (load_mixture("0.5 web.jsonl 0.5 books").with_unit("tokens"), 0.5),
        ("web,0.5;books,0.5", 0.1),
    ],
)
def test_a_blend_counts_tokens_over_token_files_and_records_over_jsonl(prefixes, blend, share):
    assert share_of_web(iter(loader(blend))) == pytest.approx(share, abs=0.04)


def test_mix_blend_and_plan_count_a_blends_tokens_too(prefixes):
    records = take(iter(grainmix.mix("blend.txt")), 2000)
    assert [r.source for r in records].count("web") == pytest.approx(1800, abs=40)
    assert grainmix.blend("blend.txt", 1000).counts == {"web": 900, "books": 100}
    plan = json.loads(run_cli("plan", "blend.txt", "--tokens", "5K", "--json").stdout)
    assert plan["sources"]["web"]["share"] == pytest.approx(0.5)


def test_a_blend_of_both_kinds_of_file_is_refused(prefixes):
    with pytest.raises(GrainmixError, match=r'such as "books".*"web.jsonl".*with_unit'):
        next(iter(loader("0.5 web.jsonl 0.5 books")))


def test_a_resumed_blend_is_unchanged_and_watch_sees_no_edit(prefixes, caplog):
    batches = iter(loader("blend.txt", watch=1, on_change="strict"))
    take(batches, 3)
    again = resumed(loader("blend.txt", on_change="strict"), batches.get_state())
    assert again.get_state() == batches.get_state()
    assert plain(take(again, 3)) == plain(take(batches, 3))
    assert (batches.report.cause, again.mixture.unit) == ("start", "tokens")
    assert not caplog.text


def test_a_run_keeps_its_unit_until_another_is_asked_for(prefixes):
    batches = iter(loader(load_mixture("blend.txt").with_unit("records")))
    take(batches, 3)
    kept = resumed(loader("blend.txt", on_change="strict"), batches.get_state())
    assert "with_unit" in kept.report.warnings[0]
    assert plain(take(kept, 3)) == plain(take(batches, 3))
    asked = resumed(loader(load_mixture("blend.txt").with_unit("tokens")), kept.get_state())
    assert "unit records → tokens" in str(asked.report)
    assert share_of_web(resumed(loader("blend.txt"), asked.get_state())) > 0.45


def test_weights_that_replace_a_union_count_tokens(prefixes):
    batches = iter(loader({"web": "web", "books": "books"}))
    next(batches)
    batches.update("blend.txt")
    assert share_of_web(batches) == pytest.approx(0.5, abs=0.04)


def test_the_weights_command_takes_a_blend_in_its_own_unit(prefixes):
    fields = json.loads(run_cli("weights", "blend.txt", "--temperature", 1).stdout)
    assert fields["unit"] == "tokens"
    assert fields["sources"]["web"]["weight"] == pytest.approx(8000 / 18_800)
