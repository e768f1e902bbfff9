"""A job config: MaxText's data keys, with its meanings and defaults, and a few of our own."""

import difflib
import logging
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, StrictBool, ValidationError

from grainmix.errors import GrainmixError, printable, quote, suggest
from grainmix.maxtext.keys import Given, read_keys
from grainmix.recipe.load import load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.text import expand
from grainmix.recipe.validation import Model, explain
from grainmix.recipe.values import Epochs, exact

log = logging.getLogger("grainmix")


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _one_column(value: Any) -> Any:
    if isinstance(value, list) and len(value) != 1:
        raise ValueError(
            f"names {len(value)} columns. Name one; for fine-tuning, give each source of the "
            'mixture its "prompt" and "completion", or its "messages".'
        )
    return value[0] if isinstance(value, list) else value


_Int = Annotated[int, Field(strict=True, ge=-1, lt=1 << 62), BeforeValidator(_whole)]
_Natural = Annotated[_Int, Field(ge=0)]
_Positive = Annotated[_Int, Field(ge=1)]
_Rows = Annotated[float, Field(strict=True, ge=0, lt=1 << 31)]
_Path = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]
_Column = Annotated[str, BeforeValidator(_one_column)]

_CHATS = 'Give each source its "messages", or its "prompt" and "completion", in the mixture.'
_TEMPLATE = "Put a chat_template.jinja beside the tokenizer."
_RESIZES = "Remove it: a run resumes on any number of hosts."
_LIMITED: dict[str, tuple[tuple[Any, ...], str]] = {
    "dataset_type": (("grain",), 'Use "grain".'),
    "grain_file_type": (("arrayrecord", "parquet"), "Convert the data to ArrayRecord."),
    "grain_use_elastic_iterator": ((False,), _RESIZES),
    "expansion_factor_real_data": ((-1, 1), _RESIZES),
    "num_data_replicas_per_process": ((1,), "Use lanes."),
    "colocated_python_data_input": ((False,), "Run one JAX process on each host."),
    "enable_rampup_batch_size": ((False,), "Resume with a larger batch at each stage."),
    "generate_padding_batch_train": ((False,), "Remove it: hosts pad until all have ended."),
    "hf_path": (("",), "Download the files, and name them in grain_train_files."),
    "use_sft": ((False,), _CHATS),
    "use_chat_template": ((False,), _CHATS),
    "chat_template": (("",), _TEMPLATE),
    "chat_template_path": (("",), _TEMPLATE),
    "use_dpo": ((False,), "Build pairs from grainmix.mix()."),
    "use_multimodal": ((False,), "Build such batches from grainmix.mix()."),
    "use_stream_chunking": ((False,), "Use grain_packing_type: concat_then_split."),
    "tokenizer_trust_remote_code": ((False,), "Pass the tokenizer as tokenizer=, a function."),
}
"""Data keys of which only some values can be honoured, each with a remedy for the others."""

_TUNING = {
    *("grain_per_worker_buffer_size", "grain_per_worker_buffer_size_eval", "grain_ram_budget_mb"),
    *("grain_prefetch_buffer_size", "grain_prefetch_buffer_size_eval"),
    *("grain_data_source_max_workers", "grain_index_storage_option", "grain_shuffle_buffer_size"),
}
"""These size buffers that grainmix does not have."""


class JobConfig(Model):  # type: ignore[metaclass]
    """The data keys. Reading one opens no data and imports neither JAX nor Grain."""

    grain_train_mixture_config_path: _Path = ""
    grain_train_files: _Path = ""
    grain_eval_files: _Path = ""
    train_data_columns: _Column = "text"
    eval_data_columns: _Column = "text"
    tokenize_train_data: StrictBool = True
    tokenize_eval_data: StrictBool = True
    tokenizer_path: _Path = ""
    tokenizer_type: Literal["sentencepiece", "huggingface", "tiktoken"] = "sentencepiece"
    add_bos: StrictBool = True
    add_eos: StrictBool = True
    max_target_length: _Positive = 2048
    per_device_batch_size: Annotated[_Rows, Field(gt=0)] = 12.0
    eval_per_device_batch_size: _Rows = 0.0
    gradient_accumulation_steps: _Positive = 1
    packing: StrictBool = True
    grain_packing_type: Literal["first_fit", "best_fit", "concat_then_split"] = "first_fit"
    max_segments_per_seq: _Int | None = -1
    use_truncation: StrictBool = True
    num_epoch: Epochs | None = 1
    """None leaves the end of the data to the mixture."""
    enable_data_shuffling: StrictBool = True
    data_shuffle_seed: _Natural = 0
    grain_worker_count: _Int = 1
    grain_worker_count_eval: _Int = 1
    grain_num_threads: _Natural = 16
    grain_num_threads_eval: _Natural = 16
    steps: _Int = 150_001
    learning_rate_schedule_steps: _Int = -1

    # Our own. All but the first are arguments of `Loader`.
    global_batch_size: _Positive | None = None
    """In place of `per_device_batch_size`, so that the batch stays the same at any job size."""
    lanes: _Positive | None = None
    watch: _Positive | None = None
    on_change: Literal["allow", "add_only", "strict"] = "allow"
    on_bad_record: Literal["raise", "skip"] = "raise"
    provenance: StrictBool = False

    _file: str = PrivateAttr("the job config")
    _given: Mapping[str, Given] = PrivateAttr({})

    def get(self, key: str, default: Any) -> Any:
        """The value of any key, such as one of the model's. One left empty has its default."""
        value = self._given[key].value if key in self._given else None
        return default if value is None else value

    def where(self, key: str) -> str:
        """The file and line, or the override, that gives `key`."""
        return self._given[key].where if key in self._given else self._file

    def path(self, key: str) -> str:
        """A relative path goes by the working directory, as in MaxText, or else by its file."""
        try:
            path = expand(getattr(self, key))
        except GrainmixError as error:
            raise GrainmixError(f"{self.where(key)}: {key}: {error}") from None
        beside = os.path.join(self._given[key].folder if key in self._given else "", path)
        return beside if path and not os.path.exists(path) and os.path.exists(beside) else path

    @property
    def total_steps(self) -> int:
        """`steps`, for which -1 stands for the length of the learning rate's schedule."""
        return self.learning_rate_schedule_steps if self.steps < 0 else self.steps

    def batch_size(self, devices: int, evaluating: bool = False) -> int:
        """The rows of a global batch, in a job with so many devices."""
        own = evaluating and self.eval_per_device_batch_size
        if self.global_batch_size and not own:
            return self.global_batch_size
        key = "eval_per_device_batch_size" if own else "per_device_batch_size"
        rows = exact(getattr(self, key)) * devices
        if rows.denominator != 1:
            raise GrainmixError(
                f"{self.where(key)}: {key} {getattr(self, key):g} makes {float(rows):g} rows on "
                f"{devices:,} devices. Give one that makes a whole number."
            )
        return int(rows) * (1 if evaluating else self.gradient_accumulation_steps)

    def train_arguments(self) -> dict[str, Any]:
        """The arguments of `Loader` that shape training batches, but for their size."""
        return self._arguments(self.tokenize_train_data) | {
            "shuffle": self.enable_data_shuffling,
            "lanes": self.lanes,
            "on_change": self.on_change,
        }

    def eval_arguments(self) -> dict[str, Any]:
        return self._arguments(self.tokenize_eval_data) | {"shuffle": False}

    def _arguments(self, is_text: bool) -> dict[str, Any]:
        packing = "concat" if self.grain_packing_type == "concat_then_split" else "best_fit"
        packing = packing if self.packing else "none"
        # MaxText truncates as it tokenizes, so stored tokens reach its concatenation whole.
        truncates = self.use_truncation and (is_text or packing != "concat")
        return {
            "seq_len": self.max_target_length,
            "seed": self.data_shuffle_seed,
            "packing": packing,
            "overflow": "truncate" if truncates else "split",
            "max_segments_per_seq": max(self.max_segments_per_seq or 0, 0) or None,
            "tokenizer": (is_text and self.path("tokenizer_path")) or None,
            "add_bos": self.add_bos,
            "add_eos": self.add_eos,
        }

    def train_mixture(self) -> Mixture:
        """As in MaxText, the mixture file wins over `grain_train_files`."""
        given = self.path("grain_train_mixture_config_path") or self.grain_train_files
        if not given:
            raise GrainmixError(
                f"{self._file} names no training data. Set grain_train_mixture_config_path or "
                "grain_train_files."
            )
        return self.complete(load_mixture(given))

    def eval_mixture(self) -> Mixture | None:
        """One pass, as in MaxText."""
        if not self.grain_eval_files:
            return None
        return _completed(load_mixture(self.grain_eval_files), self.eval_data_columns, 1)

    def complete(self, mixture: Mixture) -> Mixture:
        """Fills in what a training mixture leaves to the config: its field, and its end."""
        return _completed(mixture, self.train_data_columns, self.num_epoch)


def load_config(path: str | os.PathLike[str], *overrides: str) -> JobConfig:
    """Reads a YAML job config, with `key=value` overrides.

    Raises:
        GrainmixError: Lists every data key that is wrong or cannot be honoured.
    """
    given = read_keys(path, overrides)
    if faults := [fault for key, entry in given.items() if (fault := _fault(key, entry))]:
        raise GrainmixError("\n".join(faults[:20]))
    config = JobConfig(**{key: given[key].value for key in given.keys() & JobConfig.model_fields})
    config._file, config._given = printable(os.fspath(path)), given
    if config.total_steps < 0:
        raise GrainmixError(
            f"{config.where('steps')}: steps is -1 and so is learning_rate_schedule_steps. Set one."
        )
    return config


def _fault(key: str, given: Given) -> str | None:
    known = [*JobConfig.model_fields, *_LIMITED, *_TUNING]
    if key in JobConfig.model_fields:
        try:
            JobConfig.model_validate({key: given.value})
        except ValidationError as error:
            return str(explain(error, given.where))
    elif key in _LIMITED:
        honoured, remedy = _LIMITED[key]
        if given.value is not None and given.value not in honoured:
            shown = quote(str(given.value)[:60])
            return f"{given.where}: grainmix cannot honour {key}: {shown}. {remedy}"
    elif key.startswith("grain_") and key not in known:
        return f"{given.where}: grainmix cannot honour {printable(key)}. {suggest(key, known)}"
    elif key not in known and (near := difflib.get_close_matches(key, known, 1, 0.9)):
        log.warning("grainmix: %s: %s is ignored. %s", given.where, quote(key), suggest(key, near))
    return None


def _completed(mixture: Mixture, column: str, epochs: float | None) -> Mixture:
    """What the mixture says itself wins. MaxText stops when any source has done its epochs."""
    stop = mixture.stop if "stop" in mixture.model_fields_set else "first_exhausted"
    if column != "text":
        mixture = mixture.with_fields({"field": column})
    if epochs is None:
        return mixture
    return mixture.with_keys({}, max_epochs=mixture.max_epochs or epochs, stop=stop)
