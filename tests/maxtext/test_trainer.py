"""MaxText's real trainer under `grainmix maxtext`. scripts/test_maxtext.sh runs these."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.formats import writers
from tests.support import ROOT, lengths, tokens_of, write_array_record

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("maxtext"), reason="needs MaxText")

TOKENS = "tokenize_train_data=false tokenize_eval_data=false vocab_size=8192"
LAUNCH = "import sys, scripts.processes as p; sys.exit(p.launch(sys.argv[2:], int(sys.argv[1])))"


class Job:
    """A run's folder. No token id occurs twice in its data, and all fit in a small vocabulary."""

    def __init__(self, folder):
        self.folder, self.records, self._next_id = folder, {}, 1
        self.notes = folder / "notes.jsonl"

    def documents(self, name, count):
        sizes = np.minimum(lengths(count, mean=10, seed=len(self.records)), 30)
        ids = np.arange(self._next_id, self._next_id + sizes.sum())
        self._next_id += len(ids)
        self.records[name] = np.split(ids, np.cumsum(sizes)[:-1])
        return self.records[name]

    def shard(self, name, count):
        records = ({"text": ids} for ids in self.documents(name, count))
        write_array_record(self.folder / f"{name}.array_record", records)

    def ids(self, *names):
        return {token for name in names for ids in self.records[name] for token in ids.tolist()}

    def write(self, mixture):
        (self.folder / "mixture.json").write_text(json.dumps(mixture))

    def run(self, arguments, kind="grainmix", hosts=1, fails=False, **environment):
        """Returns the batches that were trained on, and the job's output."""
        self.notes.write_text("")
        job = [ROOT / "tests/maxtext/tiny.yml", f"base_output_directory={self.folder}"]
        command = [sys.executable, "-m", "tests.maxtext.host", self.notes, kind, *job]
        command += arguments.split() if isinstance(arguments, str) else arguments
        if hosts > 1:
            command = [sys.executable, "-c", LAUNCH, str(hosts), *command]
        offline = {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
        if devices := environment.get("DEVICES"):
            environment["JAX_NUM_CPU_DEVICES"] = devices
        result = subprocess.run(
            command,
            cwd=self.folder,
            env=os.environ | offline | {"PYTHONPATH": str(ROOT)} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (result.returncode != 0) == fails, result.stdout[-6000:]
        return list(map(json.loads, self.notes.read_text().splitlines())), result.stdout


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def losses(output):
    return [float(loss) for loss in re.findall(r"completed step: .*? loss: ([^,\s]+)", output)]


def trained_once(batches):
    tokens = tokens_of(batches).tolist()
    assert len(tokens) == len(set(tokens)), "a token was trained on twice"
    return set(tokens)


def test_a_stock_run_is_taken_over_edited_and_resized_and_trains_on_every_record_once(job):
    for name in ("web/0", "web/1", "code/0", "code/1", "math/0", "held/0"):
        job.shard(name, 60)
    web, code, math_ = (f"{job.folder}/{name}/*.array_record" for name in ("web", "code", "math"))
    job.write({"web": {"path": web, "weight": 1}, "code": {"path": code, "weight": 1}})
    common = f"{TOKENS} grain_train_mixture_config_path=mixture.json data_shuffle_seed=7"

    stock, _ = job.run(f"{common} steps=2", "stock", hosts=2)
    evaluation = "eval_interval=2 eval_steps=2 grain_eval_files=held/*"
    taken, output = job.run(f"{common} steps=4 {evaluation}", hosts=2)
    for said in ("data_shuffle_seed is 7", "0.array_record, 1.array_record", "cannot resume"):
        assert said in output
    assert "Completed eval after train step" in output

    sources = {
        "web": {"path": web, "weight": 1, "new_files": "adopt"},
        "code": {"path": code, "weight": 2},
        "math": {"path": math_, "weight": 1},
    }
    job.write({"sources": sources, "stop": "never_exhausted"})
    (pause := job.folder / "pause-2").touch()
    job.notes.write_text("")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(job.run, f"{common} steps=100 grainmix.watch=2")
        while len(job.notes.read_text().splitlines()) < 2 and not running.done():
            time.sleep(0.1)
        job.shard("web/2", 60)
        sources["code"]["exclude"] = {"files": ["1.array_record"]}
        sources["math"]["weight"] = 5
        job.write({"sources": sources, "stop": "never_exhausted"})
        pause.unlink()
        rest, output = running.result()

    assert (len(stock), len(taken)) == (2, 2)
    assert "You may have run out of training data" in output
    assert all(map(math.isfinite, losses(output))) and len(losses(output)) > 10  # noqa: PT018
    before, everything = trained_once(stock + taken + rest[:2]), trained_once(stock + taken + rest)
    kept, excluded = job.ids("web/0", "web/1", "web/2", "code/0", "math/0"), job.ids("code/1")
    assert everything - excluded == kept
    assert everything & excluded == before & excluded
    assert set() < before & excluded < excluded
    print(f"\n{len(everything):,} tokens in {4 + len(rest)} steps: none lost, none repeated")


def test_variables_context_parallelism_and_half_a_row_a_device_lose_nothing(job):
    for name in ("wrong", "right"):
        job.shard(name, 30)
    job.write({"sources": {"right": "right.array_record"}, "holdout": 5})
    batches, output = job.run(
        f"{TOKENS} grain_train_files=wrong.array_record steps=100 ici_context_parallelism=2 "
        "per_device_batch_size=0.5 gradient_accumulation_steps=2 "
        "eval_interval=2 grain_eval_files=holdout enable_checkpointing=false",
        DEVICES="2",
        M_GRAIN_TRAIN_MIXTURE_CONFIG_PATH="mixture.json",
    )
    assert {np.shape(batch["inputs"]) for batch in batches} == {(4, 32)}
    assert not any(np.any(batch["inputs"][2:]) for batch in batches)  # MaxText discards these rows
    trained = trained_once(batches)
    assert trained < job.ids("right")
    assert sum(set(ids.tolist()) <= trained for ids in job.records["right"]) == 25
    # MaxText's own count of the targets in each step shows that it used the other rows.
    counted = [
        int(count) for count in re.findall(r"completed step: .*total_weights: (\d+)", output)
    ]
    assert counted == [np.count_nonzero(batch["targets_segmentation"]) for batch in batches]
    assert output.count("Completed eval after train step") >= 2


def test_a_long_document_is_truncated_only_if_the_user_says_so(job):
    job.shard("a", 20)
    arguments = f"{TOKENS} grain_train_files=a.array_record max_target_length=16 steps=100"
    assert max(map(len, job.records["a"])) > 16
    whole, _ = job.run(f"{arguments} enable_checkpointing=false")
    assert trained_once(whole) == job.ids("a")
    cut, _ = job.run(f"{arguments} enable_checkpointing=false use_truncation=true")
    assert trained_once(cut) == {token for ids in job.records["a"] for token in ids[:16].tolist()}


def test_a_run_that_loads_anothers_full_state_goes_on_with_its_data(job):
    job.shard("a", 60)
    arguments = f"{TOKENS} grain_train_files=a.array_record"
    first, _ = job.run(f"{arguments} steps=2")
    state = f"load_full_state_path={job.folder}/run/checkpoints/1/items"
    rest, _ = job.run(f"{arguments} steps=100 run_name=branch {state}")
    assert trained_once(first + rest) == job.ids("a")


def test_a_data_error_on_one_host_ends_the_job_with_our_message(job):
    records = [{"text": ids} for ids in job.documents("a", 200)]
    write_array_record(job.folder / "a.array_record", [*records[:180], b"\xff", *records[180:]])
    job.write({"sources": {"a": "a.array_record"}, "max_epochs": 1000})
    arguments = "grain_train_mixture_config_path=mixture.json enable_data_shuffling=false"
    _, output = job.run(f"{TOKENS} {arguments} steps=100", hosts=2, fails=True)
    assert re.search(r"^error: .*a\.array_record, record 180", output, re.MULTILINE)
    assert (job.folder / "run/checkpoints/0/iter/run.json").exists()


def test_a_ramp_up_over_megatron_files_has_maxtexts_sizes_through_a_resume(job):
    for name in "ab":
        writers.megatron(job.folder / name, job.documents(name, 100))
    arguments = (
        "vocab_size=8192 grain_file_type=mmap grain_train_files=a,3;b,1 per_device_batch_size=3 "
        "enable_rampup_batch_size=true per_device_batch_size_start=1 "
        "per_device_batch_size_increment=1 global_rampup_samples=6"
    )
    batches = job.run(f"{arguments} steps=4")[0] + job.run(f"{arguments} steps=7")[0]
    assert [len(batch["inputs"]) for batch in batches] == [1, 1, 1, 2, 2, 3, 3]
    assert len(trained_once(batches)) == 13 * 32


def test_sft_trains_on_the_answers_of_chats(job):
    chats = [{"question": f"What is {k} + 1?", "answer": f"It is {k + 1}."} for k in range(60)]
    (job.folder / "chats.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
    batches, output = job.run(
        "use_sft=true sft_train_on_completion_only=true train_data_columns=[question,answer] "
        "grain_train_files=chats.jsonl tokenizer_path=assets/tokenizers/qwen3-tokenizer "
        "tokenizer_type=huggingface vocab_size=151936 max_target_length=64 "
        "per_device_batch_size=1 steps=12 enable_checkpointing=false grain_worker_count=1"
    )
    import transformers

    assets = importlib.util.find_spec("maxtext").submodule_search_locations[0] + "/assets"
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{assets}/tokenizers/qwen3-tokenizer")
    scored = [np.array(b["targets"])[np.array(b["targets_segmentation"]) > 0] for b in batches]
    text = tokenizer.decode(np.concatenate(scored))
    assert text.count("It is") == text.count("<|im_end|>") >= 12
    assert "What" not in text
    assert losses(output)[-1] < losses(output)[0]


def test_dpo_resumes_with_the_pairs_that_it_had_not_trained_on(job):
    columns = zip(*(job.documents(name, 24) for name in ("p", "c", "r")), strict=True)
    pairs = (dict(zip("pcr", (ids[:8] for ids in pair), strict=True)) for pair in columns)
    write_array_record(job.folder / "pairs.array_record", pairs)
    arguments = (
        f"{TOKENS} use_dpo=true packing=false train_data_columns=[p,c,r] dpo.max_prompt_length=8 "
        "grain_train_files=pairs.array_record "
        # Tunix needs a model that it knows, which is shrunk here.
        "model_name=qwen3-0.6b override_model_config=true tokenizer_path=qwen3-tokenizer "
        "base_emb_dim=16 base_mlp_dim=32 base_num_query_heads=2 base_num_kv_heads=2 head_dim=8 "
        "base_num_decoder_layers=1"
    )
    # Tunix draws one batch more than it trains on.
    batches = job.run(f"{arguments} steps=2")[0][:2] + job.run(f"{arguments} steps=6")[0]
    assert {np.shape(batch["chosen_ids"]) for batch in batches} == {(4, 24)}
    firsts = sorted(row[0] for batch in batches for row in batch["chosen_ids"])
    assert firsts == [ids[0] for ids in job.records["c"]]
