"""Refusing a process that is one of several copies, all of which would deliver the same data."""

import os
import sys

from grainmix.errors import GrainmixError

_LAUNCHERS = {
    "WORLD_SIZE": "RANK",  # torchrun, Accelerate and DeepSpeed
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",  # srun; a batch script has SLURM_NTASKS, but no step
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
}
"""The variables in which each launcher gives the number of copies, and the rank of this copy."""

_ALONE = "If every copy is meant to read all the data, pass host_index=0, host_count=1."


def launcher() -> tuple[str, str] | None:
    """If a launcher started several copies, the variables that hold their number and this rank."""
    for count, rank in _LAUNCHERS.items():
        copies = os.environ.get(count, "")
        if copies.isdecimal() and int(copies) > 1 and rank in os.environ:
            return count, rank
    return None


def check_not_a_copy(is_placed: bool, placed_by: int) -> None:
    """Refuses to deliver data that other ranks or PyTorch workers deliver too.

    Args:
        is_placed: Whether the caller or JAX gave this process its place among hosts.
        placed_by: The id of the process that built the loader. Workers inherit one place from it.
    """
    data, distributed = sys.modules.get("torch.utils.data"), sys.modules.get("torch.distributed")
    worker = data.get_worker_info() if data else None
    if worker and worker.num_workers > 1 and not (is_placed and placed_by == os.getpid()):
        raise GrainmixError(
            f"this is one of {worker.num_workers} PyTorch workers, and each would deliver the same "
            f"data. Use grainmix.torch.DataLoader with workers={worker.num_workers}, or give "
            "PyTorch's DataLoader num_workers=0."
        )
    if is_placed:
        return
    if found := launcher():
        count, rank = found
        raise GrainmixError(
            f"{count} is {os.environ[count]} and no hosts are known, so every rank would get the "
            "same data. Call jax.distributed.initialize() first, use grainmix.torch.DataLoader, or "
            f'pass host_index=int(os.environ["{rank}"]), host_count={os.environ[count]}. {_ALONE}'
        )
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    if distributed and has_group and distributed.get_world_size() > 1:
        raise GrainmixError(
            f"torch.distributed has {distributed.get_world_size()} ranks and no hosts are known, "
            f"so every rank would get the same data. Use grainmix.torch.DataLoader. {_ALONE}"
        )
