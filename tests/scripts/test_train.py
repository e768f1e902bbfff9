"""The training example, as a real process, and the audit of what it was given."""

import json
import math
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from grainmix import source_losses
from grainmix.maxtext.config import load_config
from scripts import audit
from scripts.model import Model
from tests.support import ROOT, write_array_record

CONFIG = ROOT / "configs/tpu_job.yml"
SMALL = "max_target_length=32 base_num_decoder_layers=1 checkpoint_period=20 eval_steps=1"


def train(folder, run, trace, *overrides):
    command = [sys.executable, ROOT / "scripts/train.py", CONFIG, *SMALL.split(), *overrides]
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return subprocess.Popen(
        [*command, f"run_name={run}", "--trace", trace],
        cwd=folder,
        env=os.environ | cache,
        stdout=subprocess.PIPE,
        text=True,
    )


def last_saved(run):
    return max((int(p.name) for p in run.glob("checkpoints/*") if p.name.isdigit()), default=0)


@pytest.mark.slow
def test_training_learns_and_a_killed_run_resumes_with_the_same_losses(tmp_path, monkeypatch):
    texts = {"prose": "{} is a number. ", "code": "x[{}] += 1; ", "tests": "assert {}; "}
    for name, text in texts.items():
        records = ({"text": text.format(k) * (1 + k % 5)} for k in range(200))
        write_array_record(tmp_path / f"data/{name}/0.array_record", records)
    mixture = (ROOT / "configs/grain_mixture.json").read_text()
    (tmp_path / "grain_mixture.json").write_text(mixture)

    with train(tmp_path, "killed", "first", "steps=1000000") as doomed:
        try:
            while last_saved(tmp_path / "runs/killed") < 40:
                assert doomed.poll() is None
                time.sleep(0.02)
        finally:
            doomed.kill()
    saved = last_saved(tmp_path / "runs/killed")
    steps = max(100, saved + 20)
    output = {}
    for run, trace in (("killed", "second"), ("unbroken", "whole")):
        with train(tmp_path, run, trace, f"steps={steps}") as process:
            output[run] = process.communicate()[0]
        assert process.returncode == 0
    assert f"resumed at step {saved:,}" in output["killed"]
    assert all(word in output["unbroken"] for word in ("(code ", ", prose ", "eval loss", "waited"))

    resumed = audit.read_steps([tmp_path / "first", tmp_path / "second"])
    assert resumed == audit.read_steps([tmp_path / "whole"])
    losses = [step[0]["loss"] for step in resumed]
    assert len(losses) == steps
    assert all(map(math.isfinite, losses))
    assert max(losses[90:]) < losses[0] / 2

    monkeypatch.chdir(tmp_path)
    check_the_audit_finds_faults(resumed, tmp_path / f"runs/killed/checkpoints/{steps}/data")


def check_the_audit_finds_faults(steps, checkpoint):
    config = load_config(CONFIG)
    trained = [piece for step in steps for piece in step[0]["pieces"]]
    passes = max(piece[1] for piece in trained)
    first, *rest = [*trained, *audit.still_owed(config, checkpoint, passes)]
    assert audit.check_ledger(config, [first, *rest], passes) > 0
    wrong = [*first[:5], 0, first[6]]
    for instead, fault in (([], "lost"), ([first] * 2, "repeated"), ([wrong], "wrong")):
        with pytest.raises(SystemExit, match=fault):
            audit.check_ledger(config, instead + rest, passes)
    with pytest.raises(SystemExit, match="the loss went from"):
        audit.check_losses(steps[::-1])


def test_the_audit_finds_an_edit_that_processes_took_at_different_steps(tmp_path):
    def check(*switches):
        for process, switch in enumerate(switches):
            lines = (
                {"step": step, "shares": {name: 1}, "pieces": [[name]]}
                for step, name in enumerate("a" * switch + "b" * (6 - switch))
            )
            text = "".join(json.dumps(line) + "\n" for line in lines)
            (tmp_path / f"process-{process}.jsonl").write_text(text + '{"step": 6, "sh')
        return list(audit.check_edits(audit.read_steps([tmp_path]), edits=1))

    assert check(3, 3)[1] == "from step 3, all 2 processes had b 1.00"
    with pytest.raises(SystemExit, match="process 1 has other weights"):
        check(3, 4)
    with pytest.raises(SystemExit, match="0 edits took effect"):
        check(6, 6)


def test_a_token_sees_only_earlier_tokens_of_its_segment_and_counts_for_its_source():
    inputs = np.tile(np.arange(1, 9), (2, 1))
    inputs[1, 1] = 99
    segments = np.tile([1, 1, 1, 1, 2, 2, 2, 0], (2, 1))
    batch = {
        "inputs": inputs,
        "inputs_segmentation": segments,
        "inputs_position": np.tile([0, 1, 2, 3, 0, 1, 2, 0], (2, 1)),
        "targets": np.ones_like(inputs),
        "targets_segmentation": segments,
        "source_ids": segments - 1,
    }
    model = Model(base_num_decoder_layers=1)
    losses = np.asarray(model.token_losses(model.init().params, batch))
    assert np.flatnonzero(abs(losses[0] - losses[1]) > 1e-5).tolist() == [1, 2, 3]
    means, counts = source_losses(losses, batch, 2)
    assert counts.tolist() == [8, 6]
    assert (means * counts).tolist() == pytest.approx([losses[:, :4].sum(), losses[:, 4:].sum()])
