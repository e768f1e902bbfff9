"""The mixture that a job config's file keys describe, for each type of file that MaxText reads."""

import contextlib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from grainmix.errors import GrainmixError, printable, quote
from grainmix.maxtext.model import DataKeys
from grainmix.recipe import lists
from grainmix.recipe.load import load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.text import parse_json, read_text

HOLDOUT = "holdout"
"""As `grain_eval_files`, stands for the records that the training mixture holds out."""


def names_training_data(keys: DataKeys) -> bool:
    return bool(
        keys.dataset_type == "olmo_grain" or keys.grain_train_mixture_config_path or _pattern(keys)
    )


def train_files(keys: DataKeys) -> Mixture:
    """As in MaxText, the mixture file wins over `grain_train_files`, and that over the rest."""
    if keys.dataset_type == "olmo_grain":
        return _olmo(keys)
    if keys.grain_train_mixture_config_path:
        return load_mixture(keys.path("grain_train_mixture_config_path"))
    if not (files := _pattern(keys)):
        raise keys.fault(
            "grain_train_files",
            "the job config names no training data. Set grain_train_mixture_config_path or "
            "grain_train_files.",
        )
    return _megatron(keys, "grain_train_files", 0) if keys.has_token_files else load_mixture(files)


def eval_files(keys: DataKeys) -> Mixture | None:
    """None if the config names no files to evaluate on."""
    hub_split = keys.get("hf_eval_split", "") or "validation"
    files = keys.grain_eval_files
    if not files and keys.get("eval_interval", -1) > 0:
        files = _implied(keys, keys.eval_dataset_name, keys.eval_split, hub_split)
    if not files or uses_holdout(keys):
        return None
    if keys.grain_file_type in ("mmap", "mmap_npy") and not files.endswith(".json"):
        return _megatron(keys, "grain_eval_files", 1)
    return load_mixture(files)


def uses_holdout(keys: DataKeys) -> bool:
    return keys.grain_eval_files == HOLDOUT and not os.path.exists(HOLDOUT)


def _pattern(keys: DataKeys) -> str:
    return keys.grain_train_files or _implied(keys, keys.dataset_name, keys.train_split, "train")


def _implied(keys: DataKeys, dataset: str, split: str, hub_split: str) -> str:
    """The pattern that MaxText makes of the keys of TFDS or of the Hugging Face hub."""
    if keys.grain_file_type == "tfrecord" and keys.dataset_path and dataset and split:
        folder = dataset.strip().strip("/").replace(":", "/")
        return f"{keys.dataset_path.strip().rstrip('/')}/{folder}/*-{split}.tfrecord-*"
    if keys.grain_file_type == "parquet" and keys.hf_path:
        name = keys.hf_path.strip().strip("/").removeprefix("hf://").removeprefix("datasets/")
        return f"hf://datasets/{name}/**/*{hub_split}*.parquet"
    return ""


def _megatron(keys: DataKeys, key: str, split: int) -> Mixture:
    """Reads `prefix,0.3;prefix,0.7`. Under `mmap_npy`, a prefix is `indices|prefix:prefix`.

    MaxText's weights count rows of these files, so ours count tokens.
    """
    sources = {}
    for spec, entry in lists.from_string(getattr(keys, key)).items():
        name = spec.rpartition("|")[2].strip()
        paths = [name]
        if keys.grain_file_type == "mmap_npy":
            parts = name.replace("://", "\0").split(":")
            paths = [part.replace("\0", "://").strip() for part in parts]
            entry |= _slice(keys, split)
        if name in sources:
            raise keys.fault(key, f"{key} lists {quote(name)} twice. Add its weights together.")
        sources[name] = entry | {"path": paths}
    is_weighted = any(entry["weight"] is not None for entry in sources.values())
    return Mixture.parse({"sources": sources, "unit": "tokens" if is_weighted else "records"})


def _slice(keys: DataKeys, split: int) -> dict[str, str]:
    """The documents that `mmap_npy_split`, such as "99,1", gives to training or evaluation."""
    if not keys.mmap_npy_split:
        return {}
    with contextlib.suppress(ValueError, IndexError):
        if part := lists.split_slices(keys.mmap_npy_split)[split]:
            return {"slice": part}
    raise keys.fault(
        "mmap_npy_split",
        f"mmap_npy_split {quote(keys.mmap_npy_split)} gives no documents to "
        f'{"evaluation" if split else "training"}. Write two shares, as in "99,1".',
    )


def _olmo(keys: DataKeys) -> Mixture:
    """One source for each label of MaxText's OLMo index, weighted by its tokens."""
    if not keys.olmo_index_path:
        raise keys.fault("dataset_type", "olmo_grain needs an index. Set olmo_index_path.")
    old, new = keys.olmo_path_remap_from, keys.olmo_path_remap_to
    if bool(old) != bool(new):
        raise keys.fault(
            "olmo_path_remap_from" if old else "olmo_path_remap_to",
            "only one of olmo_path_remap_from and olmo_path_remap_to is set. Set both.",
        )
    file = keys.path("olmo_index_path")
    index = parse_json(read_text(file), printable(file)).value
    labels: dict[str, Counter[tuple[str, int]]] = defaultdict(Counter)
    try:
        for entry in index["files"]:
            path = entry["path"]
            path = new + path.removeprefix(old) if path.startswith(old) else path
            labels[entry["label"]][path, entry["n_tokens"]] += 1
        common = {"dtype": index["dtype"], "separator": keys.separator}
        sources = {n: s | common for pair in labels.items() for n, s in _copies(*pair)}
    except (TypeError, LookupError, AttributeError):
        raise GrainmixError(
            f'{printable(file)} is not an OLMo index: it needs a "dtype", and "files" that each '
            'have a "path", a "label" and "n_tokens". Write it with MaxText\'s '
            "build_olmo_npy_index.py."
        ) from None
    masks = keys.olmo_apply_ngram_filter
    return Mixture.parse({"sources": sources, "unit": "tokens", "mask_repeats": masks})


def _copies(label: str, listed: Counter[tuple[str, int]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """OLMo upsamples a file by listing it again. Such files make one more source."""
    for fewer, times in itertools.pairwise([0, *sorted(set(listed.values()))]):
        files = {path: tokens for (path, tokens), count in listed.items() if count >= times}
        name = f"{label} (listed {times} times)" if fewer else label
        yield name, {"path": list(files), "weight": (times - fewer) * sum(files.values())}
