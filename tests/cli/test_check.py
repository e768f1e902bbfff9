import shutil

import pytest

from tests.support import lengths, write_array_record
from tests.text.texts import write_jsonl
from tests.text.tools import PLAIN, answer, calls, save_letters, user


def test_check_shows_sizes_and_both_shares(cli, corpus):
    corpus.add("short", [10] * 30, files=3).add("long", [100] * 20)
    file = corpus.write({"short": 1, "long": 1})
    found = cli.json("check", file)
    keys = ("files", "records", "mean_length", "record_share", "token_share")
    assert [found["sources"]["short"][key] for key in keys] == pytest.approx(
        [3, 30, 10, 0.5, 1 / 11]
    )
    assert '"short" is 50.0% of records and 9.1% of tokens' in found["warnings"][0]
    row = next(line for line in cli("check", file).stdout.splitlines() if line.startswith("short"))
    assert row.split() == ["short", "3", "30", "10.0", "300", "50.00%", "9.09%"]
    cli("check", file, "--strict", code=3)

    found = cli.json("check", corpus.write({"short": 1, "long": 1}, unit="tokens"), "--strict")
    assert [found["sources"]["short"][key] for key in keys[3:]] == pytest.approx([10 / 11, 0.5])


def test_slow_files_overlaps_copies_and_wrong_sizes_are_warned_of(cli, corpus, write):
    corpus.add("a", [5] * 100, files=4).add("b", [5] * 10)
    shutil.copytree(corpus.folder / "b", corpus.folder / "copy")
    records = [{"text": [1] * 5, "title": [2] * 5}] * 9
    write_array_record(corpus.folder / "slow.array_record", records, "group_size:8")
    sources = {
        "train": {"path": "a", "slice": ":60"},
        "test": {"path": "a", "slice": "60:90"},
        "leak": {"path": "a/part-000[03]*", "slice": "20:30"},
        "b": {"path": "b", "tokens": 80},
        "copy": "copy",
        "slow": "slow.array_record",
        "titles": {"path": "slow.array_record", "field": "title"},
    }
    warnings = cli.json("check", write(sources))["warnings"]
    expected = [
        '"b" declares 80 "tokens" and holds about 50',
        *["group_size:8"] * 2,
        '"leak" and "test" share 5 records',
        '"leak" and "train" share 5 records',
        '"b" and "copy" look like copies',
    ]
    assert len(warnings) == len(expected)
    assert all(words in warning for words, warning in zip(expected, warnings, strict=True))


def test_every_problem_is_reported_at_once(cli, corpus, write):
    corpus.add("a", lengths(5)).add("b", lengths(5))
    (corpus.folder / "cut.array_record").write_bytes(b"\0" * 100)
    sources = {
        "typo": {"path": "b", "slice": ":3", "wieght": 1},
        "negative": {"path": "nowhere/*", "weight": -1},
        "cut": {"path": "cut.array_record", "weight": 1},
        "field": {"path": "b", "field": "content", "weight": 1},
        "a": {"path": "a", "weight": 1},
        "twin": {"path": "a/*", "weight": 1},
        "off": {"path": "gone/*", "weight": 0},
    }
    errors = cli("check", write(sources), code=1).stderr.splitlines()
    expected = ["wieght", "found -1", "cut short", "matches no file", '"content"', "same records"]
    assert len(errors) == len(expected)
    assert all(words in error for words, error in zip(expected, errors, strict=True))


@pytest.mark.parametrize("text", ["", "[1]", '{"a": 3}', '{"a": {"path": ', '{"sources": {}}'])
def test_a_file_that_cannot_be_parsed_still_gives_json(cli, tmp_path, text):
    (tmp_path / "m.json").write_text(text)
    found = cli.json("check", tmp_path / "m.json", code=1)
    assert not found["ok"]
    assert "m.json" in found["errors"][0]


def test_deep_reads_every_record_and_finds_what_a_sample_misses(cli, write, tmp_path):
    records = [{"text": [1] * n} for n in lengths(5000)]
    records[1234] = {"other": [1]}
    write_array_record(tmp_path / "t.array_record", records)
    file = write({"t": "t.array_record"})
    assert cli.json("check", file, "--sample", 50)["sources"]["t"]["estimated"]
    found = cli.json("check", file, "--deep", code=1)
    assert (found["sources"]["t"]["records_read"], found["sources"]["t"]["estimated"]) == (
        5000,
        False,
    )
    assert len(found["errors"]) == 1
    assert "t.array_record, record 1,234" in found["errors"][0]


def test_deep_shows_progress_on_a_terminal(cli, corpus, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    file = corpus.add("a", lengths(77)).write({"a": 1})
    assert "77/77" in cli("check", file, "--deep").stderr


def test_text_without_a_tokenizer_is_counted_in_bytes_and_says_so(cli, write, tmp_path):
    write_array_record(tmp_path / "t.array_record", [{"text": "naïve"}])
    found = cli.json("check", write({"t": "t.array_record"}))
    assert found["sources"]["t"]["tokens"] == 8
    assert "counted in bytes" in found["warnings"][0]
    cli("check", tmp_path / "mixture.json", "--tokenizer", "bytes", "--strict")


def test_a_job_config_gives_the_mixture_field_and_tokenizer(cli, tmp_path):
    path = write_array_record(tmp_path / "t.array_record", [{"text": "a", "body": "four"}])
    (tmp_path / "job.yml").write_text(
        f"grain_train_files: {path}\ntrain_data_columns: body\n"
        "tokenizer_path: bytes\nadd_bos: false\n"
    )
    assert cli.json("check", tmp_path / "job.yml", "--strict")["sources"][path]["tokens"] == 5


def test_sources_in_a_list_are_one_error_that_shows_the_object_form(cli, write):
    file = write({"sources": [{"name": "a", "path": "a.jsonl", "weight": 1}]})
    (error,) = cli.json("check", file, code=1)["errors"]
    assert '"sources": {"name": {"path"' in error


def test_a_mixture_in_yaml_is_told_that_mixtures_are_json(cli, tmp_path):
    (tmp_path / "m.yaml").write_text("a:\n  path: a.jsonl\n  weight: 1\n")
    assert "Mixtures are JSON" in cli.json("check", tmp_path / "m.yaml", code=1)["errors"][0]


def fine_tuning(write, tmp_path, records, **keys):
    write_jsonl(tmp_path / "a.jsonl", records)
    return write({"s": {"path": "a.jsonl", **keys}})


def test_show_prints_records_with_their_loss_marked_and_no_terminal_codes(cli, write, tmp_path):
    records = [{"m": [user("\x1b[2J [red]"), answer(f"a\n{n}")]} for n in range(3)]
    file = fine_tuning(write, tmp_path, records, messages="m")
    lines = cli("check", file, "--show", 2, "--tokenizer", "bytes").stdout.splitlines()
    assert lines[:4] == [
        'source "s", record 0: 35 tokens, 4 with loss',
        r"<|bos|>user: \x1b[2J [red]<|eos|>\n",
        r"assistant: ⟦a\n",
        r"0<|eos|>⟧\n",
    ]
    assert sum(line.startswith('source "s", record') for line in lines) == 2


def test_show_gives_the_parts_of_a_pair_and_stored_ids_as_numbers(cli, write, tmp_path):
    keys = {"prompt": "p", "chosen": "c", "rejected": "r"}
    file = fine_tuning(write, tmp_path, [{"p": [65, 66], "c": [67], "r": [68]}], **keys)
    (record,) = cli.json("check", file, "--show", 5)["records"]
    assert record["parts"] == [
        {"name": "prompt", "runs": [[" 65 66", False]]},
        {"name": "chosen", "runs": [[" 67", True]]},
        {"name": "rejected", "runs": [[" 68", True]]},
    ]


def test_deep_reports_each_kind_of_fault_in_chats(cli, write, tmp_path):
    records = [
        *[{"m": [user("a"), calls()]}] * 5,
        {"m": [user("a"), answer("b", weight=2)]},
        *[{"m": [user("a"), answer("b")]}] * 2,
    ]
    file = fine_tuning(write, tmp_path, records, messages="m")
    options = ("--deep", "--strict", "--tokenizer", save_letters(tmp_path, PLAIN))
    found = cli.json("check", file, *options, code=1)
    causes = ['leaves out the call of "tide"'] * 3 + ['line 6: a turn has "weight" 2', "6 of the 8"]
    assert all(cause in error for cause, error in zip(causes, found["errors"], strict=True))
    cli("check", fine_tuning(write, tmp_path, records[6:], messages="m"), *options)


def test_plan_counts_one_preference_pair_a_row(cli, write, tmp_path):
    keys = {"prompt": "p", "chosen": "c", "rejected": "r"}
    file = fine_tuning(write, tmp_path, [{"p": [1], "c": [2], "r": [3]}] * 10, **keys)
    found = cli.json("plan", file, "--steps", 5, "--batch-size", 4, "--seq-len", 64)
    assert found["sources"]["s"]["epochs"] == pytest.approx(2)


def test_what_a_run_would_refuse_for_its_length_or_its_ids_is_an_error(cli, write, tmp_path):
    file = fine_tuning(write, tmp_path, [{"p": [1] * 9, "c": [700]}], prompt="p", completion="c")
    cli("check", file, "--seq-len", 10, "--vocab-size", 701)
    cli("check", file, "--seq-len", 9, "--overflow", "drop")
    (error,) = cli.json("check", file, "--seq-len", 9, code=1)["errors"]
    assert "have 10 tokens and a row has 9" in error
    assert "the id 700" in cli.json("check", file, "--vocab-size", 700, code=1)["errors"][0]
