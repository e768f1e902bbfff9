"""The loss of each source, from the loss of each token."""

from collections.abc import Mapping
from typing import Any

from grainmix.errors import GrainmixError


def source_losses(losses: Any, batch: Mapping[str, Any], count: int) -> tuple[Any, Any]:
    """For each source id: the mean loss of its targets in `batch`, and how many there are.

    It works under `jax.jit`, and on sharded arrays. A source with no target gets a loss of 0.
    To combine batches, weigh each batch's losses by its numbers of targets.

    Args:
        losses: The loss at each place of the batch. Places without a target are ignored.
            For preference pairs, the loss of each row; a pair counts as one target.
        batch: From a `Loader` with `provenance=True`, or from its `validation()`.
        count: `len(batches.source_ids)`. Under `jax.jit` it must be static.

    Examples:
        >>> batch = {"source_ids": [[0, 0, 1, -1]], "targets_segmentation": [[1, 1, 2, 0]]}
        >>> [part.tolist() for part in source_losses([[1.0, 3.0, 5.0, 9.0]], batch, 3)]
        [[2.0, 5.0, 0.0], [2, 1, 0]]
    """
    import jax.numpy as jnp

    if "source_ids" not in batch:
        raise GrainmixError('the batch has no "source_ids". Use Loader(provenance=True).')
    losses, ids = jnp.asarray(losses), jnp.asarray(batch["source_ids"])
    is_pairs = "chosen_ids" in batch
    losses = losses[:, None] if is_pairs and losses.ndim == 1 else losses
    if losses.shape != ids.shape:
        raise GrainmixError(
            f"the losses have shape {losses.shape} and the batch {ids.shape}. Give one loss for "
            f"each {'pair' if is_pairs else 'token'}, before any mean is taken."
        )
    has_target = ids >= 0 if is_pairs else jnp.asarray(batch["targets_segmentation"]) > 0
    ids = jnp.where(has_target, ids, count)
    rows = jnp.indices(ids.shape, sparse=True)[:-1]

    def summed(values: Any) -> Any:
        """Row by row first, which keeps rounding small and each row on its own device."""
        sums = jnp.zeros((*ids.shape[:-1], count), values.dtype)
        return sums.at[(*rows, ids)].add(values, mode="drop").reshape(-1, count).sum(0)

    targets = summed(jnp.ones_like(ids))
    wide = losses.astype(jnp.promote_types(losses.dtype, jnp.float32))
    return summed(wide) / jnp.maximum(targets, 1), targets
