"""An external data loader for Megatron-LM and Megatron-Bridge."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, whole_number
from grainmix.recipe.load import MixtureLike
from grainmix.torch.batch import Batch, as_tensors, document_starts, model_inputs
from grainmix.torch.loader import DataLoader, check_fixed_shape


class MegatronLoader(DataLoader):
    """Micro-batches in Megatron's form, for its `dataloader_type` "external".

    Only the ranks of one data-parallel group exchange messages. So pipeline stages may read at
    different times, and `save_state()` may be called on one such group alone, as Megatron does.

    Args:
        mixture: A blend in Megatron's form, or anything else that `load_mixture` takes.
        group: This rank's data-parallel group, without context parallelism.
        global_batch_size: Rows in an optimizer step.
        micro_batch_size: Rows in one batch of one rank.
        context_parallel_size: Above 1, each document is padded to a multiple of twice this.
        for_bridge: Gives the keys of Megatron-Bridge, in place of those of Megatron-LM.
        **options: The other arguments of `DataLoader`, such as `seq_len`.

    Examples:
        >>> shape = {"global_batch_size": 256, "micro_batch_size": 2, "seq_len": 4096}
        >>> loader = MegatronLoader("0.7 web 0.3 code", group=dp_group, **shape)  # doctest: +SKIP
    """

    def __init__(
        self,
        mixture: MixtureLike,
        *,
        group: Any,
        global_batch_size: int,
        micro_batch_size: int,
        context_parallel_size: int = 1,
        for_bridge: bool = False,
        **options: Any,
    ) -> None:
        rows = whole_number("micro_batch_size", micro_batch_size) * group.size()
        if whole_number("global_batch_size", global_batch_size) % rows:
            raise GrainmixError(
                f"global_batch_size {global_batch_size:,} is not a whole number of micro-batches "
                f"on {group.size():,} ranks. Use a multiple of {rows:,}."
            )
        own = {
            "group": group,
            "global_batch_size": global_batch_size,
            "micro_batches": global_batch_size // rows,
            "pad_documents_to": 2 * context_parallel_size if context_parallel_size > 1 else 1,
        }
        super().__init__(mixture, **own | options)
        check_fixed_shape(self.loader.mixture)
        self._for_bridge = for_bridge

    def collate(self, arrays: Mapping[str, Any]) -> Batch:
        """Gives `tokens`, `labels`, `loss_mask`, `position_ids` and the documents' bounds.

        Args:
            arrays: Rows of the `Loader`'s arrays.
        """
        multiple = self.loader.job.settings.pad_documents_to or 1
        inputs = model_inputs(arrays, "flat" if self._for_bridge else "rows", multiple)
        values = {
            "tokens": inputs["input_ids"],
            "labels": inputs["shift_labels"].clip(min=0),
            "loss_mask": (inputs["shift_labels"] >= 0).astype(np.float32),
            "position_ids": inputs["position_ids"],
        }
        if self._for_bridge:
            bounds, longest = inputs["cu_seq_lens_q"], np.array([inputs["max_length_q"]])
            names = ["cu_seqlens_q", "cu_seqlens_kv"]
            values |= dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), longest)
        else:
            bounds = _bounds_by_row(document_starts(arrays["inputs_segmentation"], multiple))
            names = ["cu_seqlens"]
            values["max_seqlen"] = np.diff(bounds).max(1)
        names += [f"{name}_padded" for name in names if multiple > 1]
        return as_tensors(values | dict.fromkeys(names, bounds), self.pin_memory)

    def save_state(self) -> dict[str, str] | None:
        """The state of the whole run. Under Megatron-LM, only the group's first rank gives it."""
        state = self.state_dict()
        return state if self._for_bridge or self.ranks.index == 0 else None

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from a checkpoint, with this loader's mixture and ranks.

        Args:
            state: What `save_state()` gave on any rank.
        """
        self.load_state_dict(state)


def _bounds_by_row(begins: Any) -> Any:
    """Where each row's documents begin, filled up to `seq_len + 1` numbers with `seq_len`."""
    width = begins.shape[1]
    starts = np.sort(np.where(begins, np.arange(width), width), axis=1)
    return np.pad(starts, ((0, 0), (0, 1)), constant_values=width).astype(np.int32)
