"""Our reading of job configs against an installed MaxText. scripts/test_maxtext.sh runs these."""

import json
import types
from pathlib import Path

import pytest
import yaml

import grainmix
from grainmix.maxtext.config import JobConfig, load_config
from tests.support import tokens_of

CONFIGS = Path(pytest.importorskip("maxtext").__file__).parent / "configs"
JOBS = {
    str(path.relative_to(CONFIGS)): path
    for path in sorted(CONFIGS.rglob("*.yml"))
    if path.parent != CONFIGS / "models"
    and (path.name == "base.yml" or "base_config" in yaml.safe_load(path.read_text()))
}
TEXT = "Weighted mixtures, naïve or not:\n\tthey're 12345 times better. 你好"


@pytest.mark.parametrize("name", JOBS)
def test_every_shipped_job_for_text_gives_a_batch(name, tmp_path):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    record = {"text": "T", "messages": turns, "chosen": "Q A", "rejected": "Q B"}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    data = ["dataset_type=grain", f"grain_train_files={tmp_path}/a.jsonl", "grain_worker_count=0"]
    if "vision" in name or "audio" in name:
        with pytest.raises(grainmix.GrainmixError, match="use_multimodal"):
            load_config(JOBS[name], *data)
        return
    config = load_config(JOBS[name], *data)
    if not Path(config.tokenizer).exists() or (config.use_sft and not config.chat_template):
        data.append("tokenizer_path=qwen3-tokenizer")  # its own is on the hub, or has no template
        data.append("vocab_size=151936")
        data += ["student_overrides.model_name=qwen3-8b"] * name.endswith("distillation.yml")
    train, _ = grainmix.loaders_from_config(JOBS[name], *data, "grain_eval_files=", prefetch=0)
    (batch,) = train
    assert batch["chosen_mask" if config.use_dpo else "targets_segmentation"].any()


def test_our_defaults_are_those_of_base_yml():
    base = yaml.safe_load((CONFIGS / "base.yml").read_text())
    theirs = {key: base[key] for key in base.keys() & JobConfig.model_fields.keys()}
    assert JobConfig(**theirs).options() == {"dataset_type": "synthetic", "vocab_size": 32_000}


def test_no_key_of_maxtext_is_taken_for_a_misspelling():
    from maxtext.configs.types import MaxTextConfig

    others = MaxTextConfig.model_fields.keys() - JobConfig.model_fields.keys()
    assert load_config(dict.fromkeys(others - {"global_batch_size_to_train_on"})).options() == {}


def test_the_vocabulary_is_that_of_the_named_model():
    assert load_config(JOBS["base.yml"], "model_name=llama3-8b").model_vocab_size == 128_256


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("assets/tokenizer_llama3.tiktoken", "tiktoken"),
        ("tokenizer.gemma3", "sentencepiece"),
        ("", "sentencepiece"),
    ],
)
def test_text_gets_the_tokens_that_maxtext_gives_it(path, kind, tmp_path):
    from maxtext.input_pipeline.tokenizer import build_tokenizer

    (tmp_path / "a.jsonl").write_text(json.dumps({"text": TEXT}))
    keys = {"tokenizer_path": path, "tokenizer_type": kind, "grain_worker_count": 0}
    train, _ = grainmix.loaders_from_config(keys | {"grain_train_files": f"{tmp_path}/a.jsonl"})
    theirs = build_tokenizer(path or "tokenizer.llama2", kind, True, True, None)
    assert tokens_of(train).tolist() == theirs.encode(TEXT)


@pytest.mark.parametrize("samples", [1, 500, 512, 10_000])
def test_a_ramp_up_has_the_sizes_of_maxtexts(samples):
    from maxtext.utils.rampup_batch import RampupBatchManager

    keys = {"per_device_batch_size_start": 2, "per_device_batch_size_increment": 3}
    keys |= {"per_device_batch_size": 11, "global_rampup_samples": samples}
    sizes = load_config(keys | {"enable_rampup_batch_size": True}).batch_sizes(8)
    theirs, size = RampupBatchManager(types.SimpleNamespace(**keys, num_target_devices=8), -1), 0
    for step in range(400):
        assert (size := sizes.get(step, size)) == theirs.global_batch_size_current
        theirs.update()
