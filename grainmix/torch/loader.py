"""A `Loader` for PyTorch jobs."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, get_args

import torch

from grainmix.errors import GrainmixError, one_of, whole_number
from grainmix.loader.loader import Loader
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.torch.batch import Batch, Layout, make_batch, micro_batches
from grainmix.torch.callers import is_read_ahead
from grainmix.torch.probe import layout_for
from grainmix.torch.ranks import Ranks
from grainmix.torch.run import RankedRun, check_is_no_worker

log = logging.getLogger("grainmix")

_APART = {"packing": "none", "max_segments_per_seq": 1}


class DataLoader(RankedRun):
    """This rank's batches of a mixture, as tensors for `model(**batch)`.

    A DataLoader is one run: a second `for` loop goes on where the first stopped. It has the
    `step`, `tokens`, `mixture`, `report`, `source_ids`, `extra`, `stats()`, `metrics()`,
    `shapes()`, `origins()`, `update()`, `set_shares()` and `skip()` of `MixtureIterator`.

    All ranks of `group` must make their DataLoaders, and call their methods, in the same order.

    Args:
        mixture: A mixture file, or anything else that `load_mixture` takes.
        model: A Transformers model, on its device. It is tried on a few tokens, and batches get
            a form in which it keeps documents apart.
        layout: That form, if it is known: "rows", the default, "flat", "positions" or "apart".
        micro_batches: Each step's rows come in so many batches.
        pin_memory: Whether tensors are in page-locked memory, if there is an accelerator.
        **options: The arguments of `Loader`, such as `global_batch_size` and `seq_len`. In place
            of its hosts: `group`, the process group or `DeviceMesh` whose ranks read together, by
            default all ranks; and either `data_dims`, the mesh's dimensions that divide the
            batch, or this rank's `data_rank` and the `data_size` as integers.

    Examples:
        >>> loader = DataLoader("mixture.json", global_batch_size=8, seq_len=512)  # doctest: +SKIP
        >>> for batch in loader:  # doctest: +SKIP
        ...     model(**batch.to("cuda")).loss.backward()
    """

    _parts: deque[dict[str, Any]]
    """The micro-batches of the last step that are yet to be given."""
    _unused: dict[str, Any] | None
    """The last micro-batch, if the trainer took it a step ahead."""
    _ended_at: int | None

    def __init__(
        self,
        mixture: MixtureLike,
        *,
        model: Any = None,
        layout: Layout | None = None,
        micro_batches: int = 1,
        pin_memory: bool = False,
        **options: Any,
    ) -> None:
        ranks = Ranks.taken_from(options)
        layout = layout or ("rows" if model is None else layout_for(model))
        if layout == "apart":
            options = _APART | options
        loader = Loader(mixture, **options, **ranks.loader_arguments(options.get("watch")))
        super().__init__(loader, ranks)
        self.use(layout)
        self.micro_batches = whole_number("micro_batches", micro_batches)
        self.pin_memory = pin_memory and torch.accelerator.is_available()
        if pin_memory and not self.pin_memory:
            log.warning("pin_memory has no effect, as there is no accelerator")
        self._forget()

    def use(self, layout: Layout) -> None:
        """Gives batches in the `layout` that a model was found to need.

        Args:
            layout: "rows", "flat", "positions" or "apart".
        """
        settings = self.loader.job.settings
        if (
            one_of("layout", layout, get_args(Layout)) == "apart"
            and settings.max_segments_per_seq != 1
        ):
            raise GrainmixError(
                "in this model, the documents of a packed row would see each other. Give the "
                "loader max_segments_per_seq=1, or load the model with the "
                "attention kernels that take packed documents."
            )
        if layout == "apart":
            log.info("this model cannot keep packed documents apart, so each gets a row")
        self.layout = layout

    def __iter__(self) -> Self:
        if self._unused is not None:  # Lightning drops the batch that it had read ahead
            self._parts.appendleft(self._unused)
            self._unused = None
        if self._ended_at is not None and self._ended_at == self.arrays.step:
            log.warning(
                "the data has ended. For more passes, raise the mixture's max_epochs; "
                "to read the same batches again, call reset()."
            )
        return super().__iter__()

    def __next__(self) -> Batch:
        self._unused = None
        if not self._parts:
            self._parts.extend(self._next_step())
        part = self._parts.popleft()
        if is_read_ahead():
            self._unused = part
        made = self.collate(part)
        made.ends_step = not self._parts
        return made

    def collate(self, arrays: Mapping[str, Any]) -> Batch:
        """The batch of some rows. A subclass may give another form.

        Args:
            arrays: Rows of the `Loader`'s arrays.
        """
        multiple = self.loader.job.settings.pad_documents_to or 1
        return make_batch(arrays, self.layout, multiple, self.pin_memory)

    def validation(
        self, global_batch_size: int | None = None, seq_len: int | None = None
    ) -> "ValidationBatches":
        """The records that `holdout` keeps from training, once for each `for` loop.

        Args:
            global_batch_size: The default is the size of a micro-batch on all ranks together,
                by the loader's argument, whatever the schedule sets.
            seq_len: The default is likewise the loader's argument.
        """
        if global_batch_size is None:
            whole, ranks = self.loader.job.settings.global_batch_size, self.ranks.data_size
            global_batch_size = -(-whole // ranks // self.micro_batches) * ranks
        return ValidationBatches(self.loader.validation(global_batch_size, seq_len), self.collate)

    def _next_step(self) -> list[dict[str, Any]]:
        try:
            arrays = next(self.arrays)
        except StopIteration:
            self._ended_at = self.arrays.step
            raise
        if (rows := len(next(iter(arrays.values())))) < self.micro_batches:
            raise GrainmixError(
                f"step {self.step:,} has {rows} rows for each rank, which cannot make "
                f"{self.micro_batches} micro-batches. Accumulate fewer, or raise global_batch_size."
            )
        return micro_batches(arrays, self.micro_batches)

    def _whole_steps(self) -> int:
        return self.arrays.step - bool(self._parts or self._unused)

    def _forget(self) -> None:
        self._parts, self._unused, self._ended_at = deque(), None, None


def check_fixed_shape(mixture: Mixture) -> Mixture:
    """Refuses a schedule of shapes, for a trainer whose own config sets the shape of a batch."""
    for number, entry in enumerate(mixture.schedule, 1):
        for key in entry.shape:
            raise GrainmixError(
                f'schedule entry {number} has "{key}", which this trainer cannot follow. Remove '
                "it, and change the trainer's own setting at a resume."
            )
    return mixture


class ValidationBatches:
    """Batches to evaluate on. Each `for` loop is one pass over the same batches."""

    def __init__(self, loader: Any, collate: Callable[[Mapping[str, Any]], Batch]) -> None:
        self._loader, self._collate = loader, collate
        self.source_ids: dict[str, int] = {}
        """The id of each source in the batches' `source_ids`, once a pass has begun."""

    def __iter__(self) -> Iterator[Batch]:
        check_is_no_worker()
        with iter(self._loader) as batches:
            for arrays in batches:
                self.source_ids = self.source_ids or batches.source_ids
                yield self._collate(arrays)
