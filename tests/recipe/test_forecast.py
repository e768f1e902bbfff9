"""`plan` and `weights` foresee what a run does with empty sources and long answers."""

import json

import pytest

from tests.support import run_cli

SHAPE = ("--tokenizer", "bytes", "--batch-size", 2, "--steps", 10, "--json")


def write(folder, sources, **records):
    for name, rows in records.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "mixture.json").write_text(json.dumps(sources))
    return folder / "mixture.json"


def test_a_source_whose_records_are_all_excluded_gets_no_share(tmp_path):
    sources = {
        "a": {"path": "a.jsonl", "weight": 1},
        "b": {"path": "b.jsonl", "weight": 1, "exclude": {"records": ["b.jsonl:0"]}},
        "c": {"path": "c.jsonl", "weight": 1, "exclude": {"files": ["c.jsonl"]}},
    }
    file = write(tmp_path, sources, **{name: [{"text": name * 9}] for name in sources})
    plan = json.loads(run_cli("plan", file, *SHAPE, "--seq-len", 16).stdout)
    assert plan["sources"]["a"]["share"] == 1
    assert json.loads(run_cli("weights", file, "--temperature", 1).stdout)["a"]["weight"] == 1


@pytest.mark.parametrize(
    "fields", [{"prompt": "p", "completion": "c"}, {"prompt": "p", "chosen": "c", "rejected": "r"}]
)
def test_plan_says_that_a_long_answer_will_be_refused(tmp_path, fields):
    def is_refused(seq_len, **keys):
        rows = [{"p": "why", "c": "c" * 30, "r": "r"}]
        file = write(
            tmp_path, {"a": {"path": "a.jsonl", "max_epochs": 99, **fields, **keys}}, a=rows
        )
        plan = json.loads(run_cli("plan", file, *SHAPE, "--seq-len", seq_len).stdout)
        return any("will be refused" in warning for warning in plan["warnings"])

    assert is_refused(32)
    assert not is_refused(80)
    assert not is_refused(32, overflow="truncate")
