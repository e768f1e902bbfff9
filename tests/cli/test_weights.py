import json

import pytest

import grainmix
from tests.support import shared


def shares(file):
    return {name: float(share) for name, share in grainmix.load_mixture(file).shares().items()}


@pytest.fixture
def two(corpus):
    return corpus.add("en", [1] * 90).add("is", [81] * 10)


def test_temperature_goes_by_the_files_unit_unless_told_otherwise(cli, two):
    file = two.write({"en": None, "is": None})
    assert shares(cli.json("weights", file, "--temperature", 2)) == {"en": 0.75, "is": 0.25}
    by_tokens = cli.json("weights", file, "--temperature", 2, "--unit", "tokens")
    assert (by_tokens["unit"], shares(by_tokens)) == ("tokens", {"en": 0.25, "is": 0.75})


def test_unimax_gives_the_published_example_and_a_plan_keeps_its_cap(cli, write, tmp_path):
    published = json.loads(shared("reference/published_mixtures.json").read_text())
    example, out = published["unimax"]["example"], tmp_path / "out.json"
    file = write({name: {"tokens": count} for name, count in example["counts"].items()})
    done = cli("weights", file, "--unimax", "--budget", "250B", "--max-epochs", 4, "--out", out)
    assert '"unit" is now "tokens"' in done.stderr
    assert shares(out) == pytest.approx(example["probabilities"], rel=1e-9)
    plan = cli.json("plan", out, "--tokens", "250B", "--strict")
    assert max(source["epochs"] for source in plan["sources"].values()) == pytest.approx(4)


def test_all_but_the_weights_is_kept(cli, two, write):
    def fields(group, en, icelandic):
        members = {
            "en": {"path": "en", "weight": en, "shuffle": True, "tokens": "1K"},
            "is": {"path": ["is/*"], "weight": icelandic, "max_epochs": 2},
        }
        return {
            "$schema": "mixture.schema.json",
            "stop": "all_exhausted",
            "sources": {
                "group": {"weight": group, "sources": members},
                "later": {"path": "not/yet", "weight": 0},
            },
            "schedule": [{"step": "1K", "weights": {"later": 30, "is": 50}}],
        }

    file = write(fields(70, 50, 50))
    done = cli("weights", file, "--temperature", 1, "--out", file, "--overwrite")
    assert json.loads(file.read_text()) == fields(70, 90, 10)
    assert "schedule is kept" in done.stderr


@pytest.mark.parametrize("out", ["new.json", "deep/er/new.json", "../new.json", None])
def test_paths_work_from_where_the_file_is_written(cli, two, write, monkeypatch, out):
    (two.folder / "odd [1]").mkdir()
    (two.folder / "en").rename(two.folder / "odd [1]/en")
    file = write({"en": "en/*.array_record", "is": "is"}, "odd [1]/m.json")
    monkeypatch.chdir(two.folder)  # from where "is" is found
    if out:
        cli("weights", file, "--temperature", 1, "--out", written := file.parent / out)
    else:
        written = write(cli.json("weights", file, "--temperature", 1), "any/where.json")
    if out != "new.json":
        monkeypatch.chdir("/")
    assert [s["records"] for s in cli.json("check", written)["sources"].values()] == [90, 10]
    assert (str(two.folder) in written.read_text()) == (out is None)


def test_no_file_is_overwritten_unasked(cli, two):
    file = two.write({"en": 1, "is": 1})
    before = file.read_text()
    with pytest.raises(grainmix.GrainmixError, match="--overwrite"):
        cli("weights", file, "--temperature", 2, "--out", file)
    with pytest.raises(grainmix.GrainmixError, match=r"more than 2 epochs.*in records"):
        cli(
            "weights",
            file,
            "--unimax",
            "--budget=1K",
            "--max-epochs=2",
            "--out",
            file,
            "--overwrite",
        )
    cli("weights", file, "--temperature", 2)
    assert file.read_text() == before


@pytest.mark.parametrize(
    "flags", [[], ["--unimax"], ["--temperature=2", "--unimax"], ["--temperature=2", "--budget=9"]]
)
def test_one_whole_rule_is_needed(cli, flags):
    cli("weights", "m.json", *flags, code=2)


def test_a_file_saved_another_way_gives_the_same_mixture(cli, two):
    file = two.write({"en": 1, "is": 1})
    expected = cli.json("weights", file, "--temperature", 2)
    file.write_bytes(f"// notes\r\n{file.read_text()}\r\n".encode("utf-16"))
    assert cli.json("weights", file, "--temperature", 2) == expected
