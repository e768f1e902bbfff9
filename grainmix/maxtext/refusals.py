"""Keys of a job config that change the batches in a way that grainmix cannot honour."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from grainmix.errors import printable, quote, suggest
from grainmix.maxtext.keys import Given

Limits = Mapping[str, tuple[tuple[Any, ...], str]]
"""For each key, the values that can be honoured, and a remedy for any other."""

_RESIZES = "Remove it: a run resumes on any number of hosts."
_OTHER_BATCHES = "Build such batches from grainmix.mix()."

ALWAYS: Limits = {
    "dataset_type": (
        ("grain", "olmo_grain"),
        'Use "grain", and name the files in grain_train_files or in a mixture file.',
    ),
    "training_objective": (("causal_lm",), _OTHER_BATCHES),
    "use_multimodal": ((False,), _OTHER_BATCHES),
    "use_audio": ((False,), _OTHER_BATCHES),
    "is_offline_distillation": ((False,), _OTHER_BATCHES),
    "grain_use_elastic_iterator": ((False,), _RESIZES),
    "expansion_factor_real_data": ((-1, 1), _RESIZES),
    "num_data_replicas_per_process": ((1,), "Use lanes."),
    "colocated_python_data_input": ((False,), "Run one JAX process on each host."),
    "generate_padding_batch_train": ((False,), "Remove it: hosts pad until all have ended."),
    "use_stream_chunking": ((False,), "Use grain_packing_type: concat_then_split."),
    "formatting_func_path": (("",), 'Give the source a "transform".'),
    "tokenizer_trust_remote_code": ((False,), "Pass the tokenizer object as tokenizer=."),
}
MEGATRON: Limits = {
    "reset_attention_mask": ((True,), "Set it to true: each document is a segment of its own."),
    "blend_index_dir": (("",), "Remove it: grainmix decides the order itself."),
}

_BUFFERS = {
    *("grain_per_worker_buffer_size", "grain_per_worker_buffer_size_eval", "grain_ram_budget_mb"),
    *("grain_prefetch_buffer_size", "grain_prefetch_buffer_size_eval"),
    *("grain_data_source_max_workers", "grain_index_storage_option", "grain_shuffle_buffer_size"),
}
"""Keys that are ignored, since they set the sizes of buffers that grainmix does not have."""
_LOOKALIKES = {"data_template_path", "generate_padding_batch_eval", "use_chat_template"}
"""Keys of MaxText that are nearly data keys and have no bearing on our batches."""


def beyond(limits: Limits, keys: Mapping[str, Given]) -> list[str]:
    """A message for each of `keys` whose value is outside `limits`."""
    return [
        f"{given.where}: grainmix cannot honour {key}: {quote(str(given.value)[:60])}. "
        f"{limits[key][1]}"
        for key, given in keys.items()
        if key in limits and given.value is not None and given.value not in limits[key][0]
    ]


def unknown(keys: Mapping[str, Given], honoured: Collection[str]) -> list[str]:
    """A message for each unknown key of Grain's, and each key that is nearly a data key."""
    known = [*honoured, *ALWAYS, *MEGATRON, *_BUFFERS, "dpo.max_prompt_length", "hf_eval_split"]
    faults = []
    for key in sorted(keys.keys() - known - _LOOKALIKES):
        where, plain = keys[key].where, key.casefold().replace("-", "_")
        if key.startswith("grain_"):
            faults.append(
                f"{where}: grainmix cannot honour {printable(key)}. {suggest(key, known)}"
            )
        elif keys[key].is_own and (near := difflib.get_close_matches(plain, known, 1, 0.85)):
            faults.append(
                f"{where}: there is no data key {quote(key)}. Did you mean {quote(near[0])}? If "
                "the key is not about data, give it another name."
            )
    return faults
