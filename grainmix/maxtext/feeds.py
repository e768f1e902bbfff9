"""Our loaders as the iterators that MaxText's trainers expect."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import grain
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from grainmix.errors import GrainmixError
from grainmix.loader.iterator import MixtureIterator
from grainmix.maxtext.config import JobConfig, has_rampup
from grainmix.maxtext.files import uses_holdout
from grainmix.maxtext.loaders import eval_loader, train_loader
from grainmix.recipe.mixture import Mixture


class DataFailure(BaseException):
    """Carries an error past MaxText, which takes any `Exception` for the end of the data."""


@contextlib.contextmanager
def escalated() -> Iterator[None]:
    """Turns an error into a `DataFailure`, whose cause it is."""
    try:
        yield
    except StopIteration:
        raise
    except Exception as error:
        raise DataFailure from error


class MeshBatches:
    """Batches on the mesh's devices, with as many rows as MaxText loads.

    With fewer rows than devices, MaxText loads one row for each device and discards those that
    it does not need. Here the discarded rows are padding, so no record is lost.
    """

    def __init__(self, loader: grain.IterDataset, mesh: Mesh, rows: int, rows_to_load: int) -> None:
        self._loader, self._padding = loader, rows_to_load - rows
        self._sharding = _row_sharding(mesh, mesh.size)
        self.batches: MixtureIterator = iter(loader)
        self.drawn = 0
        """The batches that this process has handed on. Skipped steps are not among them."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        with escalated():
            batch: dict[str, Any] = next(self.batches)
        self.drawn += 1
        batch.pop("source_ids", None)  # MaxText compiles its steps for its own arrays
        return _padded(self._padding, self._sharding)(batch) if self._padding else batch

    def close(self) -> None:
        self.batches.close()


class EvalBatches(MeshBatches):
    """A feed that `reset()` or a new `for` loop takes back to its first batch."""

    def __iter__(self) -> Self:
        self.reset()
        return self

    def reset(self) -> None:
        self.batches.close()
        self.batches = iter(self._loader)


def make_feeds(config: JobConfig, mesh: Mesh) -> tuple[MeshBatches, EvalBatches | None]:
    """The training feed, and the evaluation feed if MaxText is to evaluate."""
    devices = config.get("num_target_devices", mesh.size)
    sizes, eval_rows = config.batch_sizes(devices), config.batch_size(devices, evaluating=True)
    rows, loaded = config.batch_size(devices), config.get("global_batch_size_to_load", 0)
    _check_rows(config, rows, "global_batch_size_to_train_on")
    if loaded > rows and (len(sizes) > 1 or config.get("enable_diloco", False)):
        raise config.fault(
            "per_device_batch_size",
            "grainmix cannot honour a per_device_batch_size below 1 with batch ramp-up or DiLoCo. "
            "Use 1 or more.",
        )

    evaluates = config.get("eval_interval", -1) > 0
    shared = [eval_rows] if evaluates and uses_holdout(config) else []
    sharding = _row_sharding(mesh, *sizes.values(), *shared)
    complete = functools.partial(_with_fixed_shape, sizes=sizes)
    train = train_loader(config, devices, sharding=sharding, complete=complete)
    feed = MeshBatches(train, mesh, rows, loaded)
    if not evaluates:
        return feed, None
    _check_rows(config, eval_rows, "global_batch_size_to_eval_on")
    evaluation = eval_loader(config, devices, train, sharding=_row_sharding(mesh, eval_rows))
    if evaluation is None:
        raise config.fault(
            "eval_interval",
            "eval_interval is set and there is nothing to evaluate on. Set grain_eval_files to "
            'files, or to "holdout".',
        )
    return feed, EvalBatches(
        evaluation, mesh, eval_rows, config.get("global_batch_size_to_load_eval", 0)
    )


def _row_sharding(mesh: Mesh, *sizes: int) -> NamedSharding:
    """Rows over all devices, as MaxText loads them. With too few rows, devices share them."""
    parts = math.gcd(mesh.size, *sizes)
    if parts == mesh.size:
        return NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    shared = Mesh(mesh.devices.reshape(parts, -1), ("rows", "copies"))
    return NamedSharding(shared, PartitionSpec("rows"))


@functools.cache
def _padded(rows: int, sharding: NamedSharding) -> Any:
    def pad(batch: dict[str, Any]) -> dict[str, Any]:
        return {name: jnp.pad(array, ((0, rows), (0, 0))) for name, array in batch.items()}

    return jax.jit(pad, out_shardings=sharding)


def _check_rows(config: JobConfig, rows: int, key: str) -> None:
    """MaxText cuts a batch to its own size without a word, so the two sizes must be equal."""
    if (theirs := config.get(key, None)) != rows:
        raise GrainmixError(
            f"MaxText's {key} is {theirs}, and its per-device keys make {rows:,} rows. Remove the "
            "keys that change the batch in another way."
        )


def _with_fixed_shape(mixture: Mixture, sizes: Mapping[int, int]) -> Mixture:
    """Refuses a schedule that sets any shape but the batch `sizes` of MaxText's own ramp-up."""
    allowed = {"global_batch_size"} if has_rampup(mixture, sizes) else set()
    for entry in mixture.schedule:
        for key in entry.shape.keys() - allowed:
            raise GrainmixError(
                f'{mixture.file}: the schedule sets "{key}", and MaxText takes a batch\'s shape '
                "from its own config. Use enable_rampup_batch_size, or resume with another "
                "per_device_batch_size or max_target_length."
            )
    return mixture
