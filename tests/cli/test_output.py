"""What all the commands about mixtures and runs promise."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

import grainmix
from tests.support import lengths, run_cli, take, write_array_record

COMMANDS = ("check", "plan", "weights", "diff", "inspect", "trace", "schema")
NAME, SHOWN = "_[red]$\\x{$\x1b[2J", "_[red]$\\x{$\\x1b[2J"


@pytest.fixture
def marked(write, save, tmp_path):
    """A run whose source name, file name and text hold markup and escapes."""
    path = write_array_record(tmp_path / "[b]\x1b.array_record", [{"text": f"{NAME}\x07\x9b"}] * 9)
    write_array_record(tmp_path / "plain.array_record", [{"text": "plain"}] * 9)
    sources = {NAME: {"path": path, "weight": 1}, "b": {"path": "plain.*", "weight": 1}}
    file = write(sources)
    batches = iter(grainmix.Loader(file, global_batch_size=2, seq_len=64, tokenizer="bytes"))
    take(batches, 2)
    batches.update(batches.mixture.with_weights({"b": 2}))
    next(batches)
    sources[NAME]["max_epochs"] = 20
    return write(sources), save(batches)


def texts_in(picture):
    return [node.text.strip() for node in ElementTree.parse(picture).iterfind(".//{*}text")]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_json(cli, command):
    shown = cli(command, "--help").stdout
    assert f"\n    grainmix {command} " in shown
    assert "--json" in shown


def test_only_diff_and_trace_wait_for_jax(marked, tmp_path):
    file, run = map(str, marked)
    (tmp_path / "job.yml").write_text(
        f"grain_train_mixture_config_path: {file}\ntokenizer_path: bytes\nsteps: 5\n"
    )
    calls = [
        ["--help"],
        *([command, "--help"] for command in COMMANDS),
        ["check", file, "--deep"],
        ["plan", file, "--from", run, "--steps", "9"],
        ["plan", str(tmp_path / "job.yml"), "--devices", "2"],
        ["weights", file, "--temperature", "2"],
        ["inspect", run],
        ["schema"],
    ]
    script = """if True:
        import json, sys
        from grainmix.cli import build_app
        for call in json.loads(sys.argv[1]):
            assert not build_app()(call, standalone_mode=False), call
            assert not {"jax", "grain", "orbax", "matplotlib"} & sys.modules.keys(), call
    """
    done = subprocess.run([sys.executable, "-c", script, json.dumps(calls)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_markup_and_escapes_are_shown_as_text(cli, marked, tmp_path):
    file, run = marked
    for call in [
        ["check", file],
        ["plan", file, "--tokens", 900],
        ["weights", file, "--temperature", 2, "--out", tmp_path / "out.json"],
        ["diff", run, file],
        ["inspect", run],
        ["trace", run, "--step", 2],
    ]:
        result = cli(*call)
        assert SHOWN in result.stdout, call
        assert all(line.isprintable() for line in result.output.split("\n")), call
    assert f"  {SHOWN}\\x07\\x9b\n" in result.stdout
    assert cli("trace", run, "--step", 2, "--json").stdout.isascii()


def test_pictures_name_sources_and_changes_as_text(cli, marked, tmp_path):
    file, run = marked
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cli("inspect", run, "--plot", tmp_path / "run.svg")
        cli("plan", file, "--tokens", "9K", "--plot", tmp_path / "plan.svg")
    for picture, mark in [("run.svg", "update"), ("plan.svg", f"{SHOWN} runs out")]:
        texts = texts_in(tmp_path / picture)
        assert SHOWN in texts  # beside its bar
        assert any(re.fullmatch(rf" ?{re.escape(SHOWN)} \d+%", text) for text in texts)
        assert mark in texts
    assert "20.00" in texts


def test_a_picture_of_100_sources_names_only_the_largest(cli, write, tmp_path):
    sizes = lengths(100, 10**6)
    sources = {f"s{k}": {"tokens": size, "weight": k + 1} for k, size in enumerate(sizes)}
    file = write({"unit": "tokens", "max_epochs": 3, "sources": sources})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cli("plan", file, "--tokens", "100M", "--plot", tmp_path / "plan.svg")
    texts = texts_in(tmp_path / "plan.svg")
    assert "All 100" in texts
    assert any("88 more" in text for text in texts)
    assert len(texts) < 70
    with pytest.raises(grainmix.GrainmixError, match=r"\.png"):
        cli("plan", file, "--plot", tmp_path / "plan.txt")


def test_exit_codes_tell_bad_input_from_a_wrong_command_line(tmp_path):
    assert run_cli("inspect", tmp_path).returncode == 1
    assert run_cli("inspect").returncode == 2


@pytest.mark.parametrize("kind", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_an_earlier_plot(cli, write, tmp_path, kind):
    file, picture = write({"a": {"tokens": "1M", "weight": 1}}), tmp_path / f"plan.{kind}"
    for _ in range(2):
        cli("plan", file, "--tokens", "1K", "--plot", picture)
    picture.write_text("mine")
    with pytest.raises(grainmix.GrainmixError, match="is not a picture from --plot"):
        cli("plan", file, "--tokens", "1K", "--plot", picture)
    assert picture.read_text() == "mine"
