"""The data keys of a job config, with MaxText's names, types and defaults, and a few of our own."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, StrictBool

from grainmix.errors import GrainmixError
from grainmix.maxtext.keys import MAPPING, Given
from grainmix.recipe.validation import Model
from grainmix.recipe.values import Epochs
from grainmix.storage.paths import expand


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Int = Annotated[int, Field(strict=True, ge=-1, lt=1 << 62), BeforeValidator(_whole)]
_Natural = Annotated[_Int, Field(ge=0)]
_Positive = Annotated[_Int, Field(ge=1)]
_Rows = Annotated[float, Field(strict=True, ge=0, lt=1 << 31)]
_SomeRows = Annotated[_Rows, Field(gt=0)]
_Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]
_Columns = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_listed)]


class DataKeys(Model):  # type: ignore[metaclass]
    """The values of the data keys, and where each key of the config was given."""

    # Files
    dataset_type: _Text = "grain"
    grain_file_type: Literal["arrayrecord", "parquet", "tfrecord", "mmap", "mmap_npy"] = (
        "arrayrecord"
    )
    grain_train_mixture_config_path: _Text = ""
    grain_train_files: _Text = ""
    grain_eval_files: _Text = ""
    hf_path: _Text = ""
    dataset_path: _Text = ""
    dataset_name: _Text = "c4/en:3.1.0"
    eval_dataset_name: _Text = "c4/en:3.1.0"
    train_split: _Text = "train"
    eval_split: _Text = "validation"
    mmap_npy_split: _Text = ""
    olmo_index_path: _Text = ""
    olmo_path_remap_from: _Text = ""
    olmo_path_remap_to: _Text = ""
    olmo_apply_ngram_filter: StrictBool = True

    # Records
    train_data_columns: _Columns = ("text",)
    eval_data_columns: _Columns = ("text",)
    tokenize_train_data: StrictBool = True
    tokenize_eval_data: StrictBool = True
    tokenizer_path: _Text = ""
    tokenizer_type: Literal["sentencepiece", "huggingface", "tiktoken"] = "sentencepiece"
    vocab_size: _Positive | None = None
    add_bos: StrictBool = True
    add_eos: StrictBool = True
    use_sft: StrictBool = False
    sft_train_on_completion_only: StrictBool = False
    chat_template: _Text = ""
    chat_template_path: _Text = ""
    use_dpo: StrictBool = False

    # Batches
    max_target_length: _Positive = 2048
    per_device_batch_size: _SomeRows = 12.0
    eval_per_device_batch_size: _Rows = 0.0
    gradient_accumulation_steps: _Positive = 1
    enable_rampup_batch_size: StrictBool = False
    per_device_batch_size_start: _Rows = 4.0
    per_device_batch_size_increment: _Rows = 2.0
    global_rampup_samples: _Int = 500
    packing: StrictBool = True
    grain_packing_type: Literal["first_fit", "best_fit", "concat_then_split"] = "first_fit"
    max_segments_per_seq: _Int | None = -1
    use_truncation: StrictBool = True
    """Counts only where the user has set it."""

    # The run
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

    # Our own
    global_batch_size: _Positive | None = None
    """In place of `per_device_batch_size`, so that the batch stays the same at any job size."""
    separator: _Natural | None = None
    """The id that ends each document in the files of `olmo_index_path`."""
    restart_data: StrictBool = False
    """Lets `grainmix maxtext` start the data afresh if a checkpoint has no state of ours."""
    overflow: Literal["split", "truncate", "drop"] | None = None
    """In place of `use_truncation`."""
    allow_unused: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """That key of each source that does not set it, since `grain_train_files` has no keys."""
    lanes: _Positive | None = None
    watch: _Positive | None = None
    on_change: Literal["allow", "add_only", "strict"] = "allow"
    on_bad_record: Literal["raise", "skip"] = "raise"
    max_bad_records: _Positive = 1000
    provenance: StrictBool = False

    _file: str = PrivateAttr(MAPPING)
    _given: Mapping[str, Given] = PrivateAttr({})

    @property
    def given(self) -> Mapping[str, Given]:
        """Every key of the config, also those that are not about data."""
        return self._given

    def get(self, key: str, default: Any) -> Any:
        """The value of any key, such as one of the model's. A key left empty has `default`."""
        value = self._given[key].value if key in self._given else None
        return default if value is None else value

    def where(self, key: str) -> str:
        """The file and line, or the override, that gives `key`."""
        return self._given[key].where if key in self._given else self._file

    def folder(self, key: str) -> str:
        """The folder of the file that gives `key`."""
        return self._given[key].folder if key in self._given else ""

    def path(self, key: str) -> str:
        """A relative path starts at the working directory, as in MaxText, or else at its file."""
        try:
            path = expand(getattr(self, key))
        except GrainmixError as error:
            raise GrainmixError(f"{self.where(key)}: {key}: {error}") from None
        beside = os.path.join(self.folder(key), path)
        return beside if path and not os.path.exists(path) and os.path.exists(beside) else path

    def fault(self, key: str, message: str) -> GrainmixError:
        """An error about `key`, which begins with the place that gives the key."""
        return GrainmixError(f"{self.where(key)}: {message}")

    @property
    def has_token_files(self) -> bool:
        """Whether the data is Megatron's or OLMo's, which MaxText always concatenates."""
        return self.dataset_type == "olmo_grain" or self.grain_file_type in ("mmap", "mmap_npy")
