import re

import pytest

import grainmix
from tests.support import lengths, take, write_array_record

SHAPE = {"global_batch_size": 8, "seq_len": 32, "seed": 3}


@pytest.fixture
def run(corpus, save):
    for seed, name in enumerate("abc"):
        corpus.add(name, lengths(90, seed=seed))
    batches = iter(grainmix.Loader(corpus.write({"a": 3, "b": 1}), lanes=2, **SHAPE))
    take(batches, 5)
    return save(batches)


def resume(run, file, **options):
    batches = iter(grainmix.Loader(file, **SHAPE | options))
    batches.restore(run / "5/data")
    return batches.report


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("weights", "flags", "options"),
    [
        ({"a": 3, "b": 1}, [], {}),
        ({"a": {"weight": 1, "max_epochs": 2}, "c": 1}, [], {}),
        ({"a": 1, "b": 1}, ["--hosts", 2], {"host_index": 0, "host_count": 2}),
        (
            {"a": 3, "b": 1},
            ["--hosts", 16, "--batch-size", 16],
            {"host_index": 0, "host_count": 16, "global_batch_size": 16},
        ),
        (
            {"b": 1},
            ["--lanes", 4, "--seq-len", 64, "--packing", "concat"],
            {"lanes": 4, "seq_len": 64, "packing": "concat"},
        ),
    ],
)
def test_diff_prints_what_the_resume_then_reports(cli, corpus, run, weights, flags, options):
    file = corpus.write(weights)
    before = contents(corpus.folder)
    shown, found = cli("diff", run, file, *flags).stdout, cli.json("diff", run, file, *flags)
    assert contents(corpus.folder) == before
    report = resume(run, file, **options)
    assert found["summary"] == "; ".join(map(str.strip, shown.splitlines()[1:]))
    # A host that reads only its own lanes estimates the places, which diff gives exactly.
    assert re.fullmatch(
        re.sub(r"about. record. \d+", r"record \\d+", re.escape(str(report))), found["summary"]
    )
    assert found["changed"] == report.changed == bool(flags or "c" in weights)
    cli("diff", run, file, *flags, "--strict", code=3 * report.changed)


@pytest.mark.parametrize(
    ("weights", "flags", "options"),
    [
        ({"a": 1}, ["--seed", 4], {"seed": 4}),
        ({"a": 1}, ["--on-change", "add_only"], {"on_change": "add_only"}),
        ({"a": {"weight": 1, "slice": ":50", "max_epochs": 0.5}}, [], {}),
        ({"a": 1, "missing": 1}, [], {}),
        ({"a": 1}, ["--lanes", 3], {"lanes": 3}),
    ],
)
def test_a_refusal_comes_in_the_words_of_the_resume(cli, corpus, run, weights, flags, options):
    file = corpus.write(weights)
    with pytest.raises(grainmix.GrainmixError) as refusal:
        resume(run, file, **options)
    assert cli.json("diff", run, file, *flags, code=1)["refused"] == str(refusal.value)
    assert cli("diff", run, file, *flags, code=1).stderr == f"refused: {refusal.value}\n"


def test_the_resumes_warnings_are_shown_once(cli, corpus, run, caplog):
    write_array_record(corpus.folder / "a/part-0001.array_record", [{"text": [1]}])
    file = corpus.write({"a": 1, "b": 1})
    shown = cli("diff", run, file).stderr
    assert not caplog.records
    assert shown == f"warning: {resume(run, file).warnings[0]}\n"


def test_a_job_config_brings_its_own_settings(cli, corpus, run):
    config = corpus.folder / "job.yml"
    config.write_text(
        "grain_train_mixture_config_path: grain_mixture.json\ntokenize_train_data: false\n"
        "global_batch_size: 4\nmax_target_length: 16\ndata_shuffle_seed: 3\n"
    )
    batches = iter(grainmix.loaders_from_config(config, workers=0)[0])
    batches.restore(run / "5/data")
    assert cli.json("diff", run, config)["summary"] == str(batches.report)
    assert "seq_len 32 → 16" in str(batches.report)


def test_a_stream_and_a_tokenizer_that_was_a_function_are_rebuilt(cli, write, save, tmp_path):
    write_array_record(tmp_path / "t.array_record", [{"text": "x" * n} for n in lengths(50)])
    options = {"tokenizer": lambda texts: [[1] * len(t) for t in texts], "add_eos": False}
    stream = grainmix.mix(write({"t": "t.array_record"}), shuffle=False, **options)
    batches = iter(stream.batch_by_tokens(1000, max_total_tokens=2000, overflow="drop"))
    next(batches)
    run, file = save(batches), write({"u": "t.array_record"})
    assert cli.json("diff", run, file)["summary"].startswith("u renamed from t, goes on at")
    assert cli.json("diff", run, file)["settings"] == []
    assert "mix()" in cli.json("diff", run, file, "--seq-len", 8, code=1)["refused"]
