"""A job config in MaxText's form, and the mixtures and `Loader` arguments that it means."""

import math
import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from grainmix.errors import GrainmixError, printable
from grainmix.loader.evaluation import without_evaluation
from grainmix.maxtext import refusals
from grainmix.maxtext.columns import with_columns
from grainmix.maxtext.files import eval_files, train_files
from grainmix.maxtext.installed import default_tokenizer, find_model_config, find_tokenizer
from grainmix.maxtext.keys import MAPPING, Given, read_file, read_keys
from grainmix.maxtext.model import DataKeys
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.validation import explain
from grainmix.recipe.values import exact

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]

MAX_STAGES = 10_000
"""The limit on the number of stages in a batch ramp-up."""


class JobConfig(DataKeys):
    """A job's data keys. Reading them opens no data, and imports neither JAX nor Grain."""

    @property
    def total_steps(self) -> int:
        """`steps`, for which -1 stands for the length of the learning rate's schedule."""
        return self.learning_rate_schedule_steps if self.steps < 0 else self.steps

    @property
    def tokenizer(self) -> str:
        """The tokenizer's file or hub name, or "" if there is none."""
        path = self.path("tokenizer_path") or default_tokenizer(self.get("model_name", "default"))
        return find_tokenizer(path, self.folder("tokenizer_path"))

    @property
    def model_vocab_size(self) -> int | None:
        """`vocab_size`. As in MaxText, the file of `model_name` wins over the job's files."""
        prefix = "student_overrides." * ("student_overrides.model_name" in self.given)
        model, given = (
            self.get(f"{prefix}model_name", "default"),
            self.given.get(f"{prefix}vocab_size"),
        )
        if model != "default" and not (given and not given.folder):
            file = find_model_config(str(model), self.folder(f"{prefix}model_name"))
            if file:
                given = read_file(file).get("vocab_size", given)
            elif given and not given.is_own:  # the size in base.yml is that of the default model
                given = None
        if given and (fault := _invalid("vocab_size", given)):
            raise GrainmixError(fault)
        return int(given.value) if given and given.value else None

    def batch_size(self, devices: int, evaluating: bool = False) -> int:
        """The rows of a global batch after any ramp-up, in a job with `devices` devices."""
        own = evaluating and self.eval_per_device_batch_size
        if self.global_batch_size and not own:
            return self.global_batch_size
        rows = self._rows("eval_per_device_batch_size" if own else "per_device_batch_size", devices)
        return rows * (1 if evaluating else self.gradient_accumulation_steps)

    def batch_sizes(self, devices: int) -> dict[int, int]:
        """The rows of a training batch from each step on. Without ramp-up, only step 0 is here."""
        end = self.batch_size(devices)
        if not self.enable_rampup_batch_size:
            return {0: end}
        start, increment = (
            self._rows(f"per_device_batch_size_{name}", devices) * self.gradient_accumulation_steps
            for name in ("start", "increment")
        )
        stages, left = divmod(end - start, increment or end)
        if left or not (start and increment and 0 < stages <= MAX_STAGES):
            raise self.fault(
                "enable_rampup_batch_size",
                f"a batch of {start:,} rows does not reach {end:,} in steps of {increment:,}. Make "
                "per_device_batch_size exceed per_device_batch_size_start by 1 to "
                f"{MAX_STAGES:,} times per_device_batch_size_increment.",
            )
        sizes, step = {}, 0
        for size in range(start, end, increment):
            sizes[step] = size
            step += max(math.ceil(self.global_rampup_samples / stages / size), 1)
        return sizes | {step: end}

    def train_arguments(self) -> dict[str, Any]:
        """The arguments of `Loader` that shape training batches, except the batch size."""
        return self._arguments("train") | {
            "shuffle": self.enable_data_shuffling,
            "lanes": self.lanes,
            "on_change": self.on_change,
        }

    def eval_arguments(self) -> dict[str, Any]:
        return self._arguments("eval") | {"shuffle": False}

    def is_text(self, split: str) -> bool:
        """Whether the records of `split`, "train" or "eval", need a tokenizer."""
        return getattr(self, f"tokenize_{split}_data") and not self.has_token_files

    def train_mixture(self, devices: int | None = None) -> Mixture:
        """The training mixture. Given `devices`, its schedule includes the batch ramp-up."""
        return self.complete(train_files(self), devices)

    def stock_mixture(self) -> Mixture:
        """The mixture that stock MaxText trains on, which may include the evaluation files."""
        return self._ended(with_columns(train_files(self), self, "train"))

    def eval_mixture(self) -> Mixture | None:
        """One pass over the evaluation files, as in MaxText, or None if there are none."""
        mixture = eval_files(self)
        return mixture and _ending(with_columns(mixture, self, "eval"), 1)

    def complete(self, mixture: Mixture, devices: int | None = None) -> Mixture:
        """Adds the fields, the end and the batch ramp-up, and excludes the evaluation files."""
        mixture = self._ended(with_columns(mixture, self, "train"))
        if evaluation := eval_files(self):
            remedy = (
                f"Change grain_eval_files ({self.where('grain_eval_files')}) to other files, to "
                'nothing, or to "holdout" with a "holdout" in the mixture.'
            )
            mixture = without_evaluation(mixture, evaluation, remedy)
        if devices and self.enable_rampup_batch_size:
            mixture = _with_rampup(mixture, self, self.batch_sizes(devices))
        return mixture

    def _ended(self, mixture: Mixture) -> Mixture:
        # MaxText reads these two kinds of file for as many passes as its steps take.
        is_endless = self.dataset_type == "olmo_grain" or self.grain_file_type == "mmap_npy"
        return mixture if is_endless or self.num_epoch is None else _ending(mixture, self.num_epoch)

    def _rows(self, key: str, devices: int) -> int:
        rows = exact(getattr(self, key)) * devices
        if rows.denominator != 1:
            raise self.fault(
                key,
                f"{key} {getattr(self, key):g} makes {float(rows):g} rows on {devices:,} devices. "
                "Give one that makes a whole number.",
            )
        return int(rows)

    def _arguments(self, split: str) -> dict[str, Any]:
        is_text = self.is_text(split)
        packing = "concat" if self.grain_packing_type == "concat_then_split" else "best_fit"
        packing = "concat" if self.has_token_files else packing if self.packing else "none"
        # MaxText truncates as it tokenizes, so stored tokens reach its concatenation whole.
        truncates = asks_to_truncate(self.given) and (is_text or packing != "concat")
        arguments = {
            "seq_len": self.max_target_length,
            "seed": self.data_shuffle_seed,
            "packing": packing,
            "overflow": self.overflow or ("truncate" if truncates else "split"),
            "max_segments_per_seq": max(self.max_segments_per_seq or 0, 0) or None,
            "tokenizer": (is_text and self.tokenizer) or None,
            "vocab_size": self.model_vocab_size,
            "add_bos": self.add_bos,
            "add_eos": self.add_eos,
        }
        if self.dataset_type == "olmo_grain" and not self.packing:  # its model relies on this
            arguments["one_segment"] = True
        if self.use_dpo:
            prompt = self.get("dpo.max_prompt_length", None)
            arguments |= {"packing": "none", "max_prompt_length": prompt}
        return arguments


def asks_to_truncate(keys: Mapping[str, Given]) -> bool:
    """Whether the user has set `use_truncation`. MaxText's default, true, does not count."""
    given = keys.get("use_truncation")
    return bool(given and given.is_own and given.value is True)


def load_config(config: ConfigLike, *overrides: str) -> JobConfig:
    """Reads a YAML job config, or a mapping of its keys, with `key=value` overrides.

    Raises:
        GrainmixError: Lists every data key that is wrong or cannot be honoured.
    """
    given = read_keys(config, overrides)
    values = {key: entry for key, entry in given.items() if key in JobConfig.model_fields}
    faults = [fault for key, entry in values.items() if (fault := _invalid(key, entry))]
    is_megatron = "grain_file_type" in given and "mmap" in str(given["grain_file_type"].value)
    faults += refusals.beyond(
        {**refusals.ALWAYS, **(refusals.MEGATRON if is_megatron else {})}, given
    )
    if faults := faults + refusals.unknown(given, JobConfig.model_fields):
        raise GrainmixError("\n".join(faults[:20]))
    loaded = JobConfig(**{key: entry.value for key, entry in values.items()})
    loaded._file = MAPPING if isinstance(config, Mapping) else printable(os.fspath(config))
    loaded._given = given
    if loaded.total_steps < 0:
        raise loaded.fault("steps", "steps is -1 and so is learning_rate_schedule_steps. Set one.")
    if loaded.global_batch_size and loaded.enable_rampup_batch_size:
        raise loaded.fault(
            "global_batch_size",
            "global_batch_size cannot be ramped up by per-device keys. Remove it, or write the "
            "ramp-up in the mixture's schedule.",
        )
    return loaded


def has_rampup(mixture: Mixture, sizes: Mapping[int, int]) -> bool:
    """Whether the schedule sets the later batch `sizes`, by step, and no others."""
    own = {e.step: e.global_batch_size for e in mixture.schedule if e.global_batch_size}
    return own == {step: size for step, size in sizes.items() if step}


def _with_rampup(mixture: Mixture, keys: DataKeys, sizes: Mapping[int, int]) -> Mixture:
    """Merges the later `sizes` into the schedule, whose entries by step must stay in order."""
    own = mixture.to_dict().get("schedule", [])
    if has_rampup(mixture, sizes):
        return mixture
    if any("global_batch_size" in entry for entry in own):
        raise keys.fault(
            "enable_rampup_batch_size",
            'enable_rampup_batch_size is on, and the mixture\'s schedule sets "global_batch_size". '
            "Keep one of them.",
        )
    by_step: dict[int, dict[str, Any]] = {}
    for entry in (entry for entry in own if "step" in entry):
        by_step.setdefault(entry["step"], {}).update(entry)
    for step in sizes.keys() - {0}:
        by_step[step] = by_step.get(step, {"step": step}) | {"global_batch_size": sizes[step]}
    by_tokens = [entry for entry in own if "step" not in entry]
    return mixture.with_keys(
        {}, schedule=[*(by_step[step] for step in sorted(by_step)), *by_tokens]
    )


def _invalid(key: str, given: Given) -> str | None:
    try:
        JobConfig.model_validate({key: given.value})
    except ValidationError as error:
        return str(explain(error, given.where))
    return None


def _ending(mixture: Mixture, epochs: float) -> Mixture:
    """MaxText stops when any source has done its epochs. What the mixture says itself wins."""
    stop = mixture.stop if "stop" in mixture.model_fields_set else "first_exhausted"
    return mixture.with_keys({}, max_epochs=mixture.max_epochs or epochs, stop=stop)
