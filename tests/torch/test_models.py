"""Any model gets batches in which it keeps documents apart, or is refused."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import grainmix.torch  # noqa: E402
from grainmix.torch.probe import layout_for  # noqa: E402

TEXT = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
HEADS = TEXT | {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
LINEAR = {f"linear_{key}_head_dim": 8 for key in ("key", "value")}
LINEAR |= {f"linear_num_{key}_heads": 2 for key in ("key", "value")}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
MODELS = {
    "llama": ("rows", HEADS),
    "qwen3_moe": ("rows", HEADS | {"num_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_5_text": ("apart", HEADS | LINEAR | {"head_dim": 16, "num_hidden_layers": 4}),
    "lfm2": ("apart", HEADS | {"layer_types": ["conv", "full_attention"]}),
    "bloom": ("apart", TEXT | {"n_head": 2}),
    "mamba": ("apart", TEXT),
    "qwen2_5_vl": (
        "apart",
        {"text_config": HEADS | {"rope_parameters": ROPE}, "vision_config": VISION},
    ),
}
DOCUMENTS = [np.random.default_rng(k).integers(1, 64, 3 + k) for k in range(8)]
MIXTURE = {"a": {"data": DOCUMENTS, "max_epochs": 1}}


def model_of(name):
    torch.manual_seed(0)
    is_visual = name.endswith("_vl")
    auto = "AutoModelForImageTextToText" if is_visual else "AutoModelForCausalLM"
    config = transformers.AutoConfig.for_model(name, **MODELS[name][1])
    return getattr(transformers, auto).from_config(config)


def trainer_of(model, folder, **loader_options):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, logging_steps=1, **quiet)
    return grainmix.torch.Trainer(
        model, args, mixture=MIXTURE, seq_len=32, loader_options=loader_options
    )


def one_by_one(model):
    alone = [torch.tensor(document)[None] for document in DOCUMENTS]
    with torch.no_grad():
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    return pytest.approx(total.item() / sum(ids.numel() - 1 for ids in alone), rel=2e-6)


@pytest.mark.parametrize("name", MODELS)
def test_a_step_has_the_loss_of_its_documents_run_one_by_one(name, tmp_path):
    model = model_of(name)
    expected, trainer = one_by_one(model), trainer_of(model, tmp_path)
    assert trainer.loader.layout == MODELS[name][0]
    assert trainer.train().training_loss == expected


def test_packing_that_was_asked_for_is_refused_if_documents_would_see_each_other(tmp_path):
    with pytest.raises(grainmix.GrainmixError, match="max_segments_per_seq=1"):
        trainer_of(model_of("bloom"), tmp_path, max_segments_per_seq=4)


def test_kernels_that_take_one_row_get_one_row(tmp_path, monkeypatch):
    """The real kernels need a GPU. These keep their rules, and run each document by itself."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    convolve, delta_rule = qwen.causal_conv1d_fn, qwen.torch_chunk_gated_delta_rule

    def convolve_each(states, *args, seq_idx=None, **options):
        sizes = states.shape[2] if seq_idx is None else seq_idx[0].bincount().tolist()
        options.pop("cu_seqlens", None)
        return torch.cat([convolve(part, *args, **options) for part in states.split(sizes, 2)], 2)

    def delta_rule_of_each(query, key, value, *, g, beta, cu_seqlens=None, seq_idx=None, **options):
        if cu_seqlens is not None and len(query) != 1:
            raise ValueError("The batch size is expected to be 1")
        sizes = query.shape[1] if cu_seqlens is None else cu_seqlens.diff().tolist()
        parts = zip(*(one.split(sizes, 1) for one in (query, key, value, g, beta)), strict=True)
        outputs = [delta_rule(*p[:3], g=p[3], beta=p[4], **options)[0] for p in parts]
        return torch.cat(outputs, 1), None

    model = model_of("qwen3_5_text")
    expected = one_by_one(model)
    monkeypatch.setattr(qwen, "causal_conv1d_fn", convolve_each)
    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", delta_rule_of_each)
    trainer = trainer_of(model, tmp_path)
    assert trainer.loader.layout == "flat"
    assert trainer.train().training_loss == expected


def test_a_batch_for_data_parallel_can_be_cut_along_its_rows():
    model = model_of("llama")
    layout = layout_for(model, ["positions"])
    (batch,) = grainmix.torch.DataLoader(MIXTURE, global_batch_size=2, seq_len=32, layout=layout)
    halves = [
        {k: v[n : n + 1] if torch.is_tensor(v) else v for k, v in batch.items()} for n in (0, 1)
    ]
    count = (batch["shift_labels"] >= 0).sum()
    assert sum(
        model(**half, num_items_in_batch=count).loss.item() for half in halves
    ) == one_by_one(model)


def test_a_model_that_is_sharded_later_is_probed_at_its_first_batch(tmp_path, monkeypatch):
    def trained(name):
        with monkeypatch.context() as patch:
            patch.setattr(
                grainmix.torch.Trainer, "_prepare", lambda self: setattr(self, "_layout", None)
            )
            trainer = trainer_of(model_of(name), tmp_path)
        return trainer.train().global_step

    assert trained("llama") == 1
    with pytest.raises(grainmix.GrainmixError, match="would see each other"):
        trained("mamba")
