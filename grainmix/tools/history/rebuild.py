"""Rebuilding the loader that a checkpoint came from, and previewing a resume."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import grainmix
from grainmix.change.report import Report
from grainmix.errors import GrainmixError, listing
from grainmix.loader.job import Job
from grainmix.recipe.mixture import Mixture
from grainmix.state import codec
from grainmix.state.model import Run
from grainmix.state.settings import BUDGET, CUTTING, Settings
from grainmix.tools.history.checkpoints import Checkpoint
from grainmix.tools.setup import saved_arguments

_ROWS_ONLY = ("global_batch_size", "lanes", *CUTTING)


def rebuilt_job(
    mixture: Mixture,
    run: Run,
    settings: Settings,
    host_index: int = 0,
    host_count: int = 1,
    even_end: bool = True,
    **changes: Any,
) -> Job:
    """One host's job in the `Loader` or `mix()` that had `settings`, with `changes` of argument."""
    saved = saved_arguments(run, settings)
    hosts: dict[str, Any] = {"host_index": host_index, "host_count": host_count}
    if settings.kind == "rows":
        arguments = saved | changes
        if missing := [key for key in ("global_batch_size", "seq_len") if key not in arguments]:
            raise GrainmixError(
                f"the checkpoint does not hold {listing(missing)}. Give --batch-size and --seq-len."
            )
        loader = grainmix.Loader(
            mixture, **arguments, **hosts, agree=lambda message: [message] * host_count, prefetch=0
        )
        return replace(loader.job, settings=replace(loader.job.settings, even_end=even_end))
    if odd := [key for key in _ROWS_ONLY if key in changes]:
        raise GrainmixError(
            f"the checkpoint is of mix(), which has no {listing(odd)}. Leave it out."
        )
    arguments = {key: value for key, value in saved.items() if key not in _ROWS_ONLY}
    stream = grainmix.mix(mixture, **arguments | changes, **hosts)
    if settings.max_tokens:
        stream = stream.batch_by_tokens(**{k: getattr(settings, k) for k in (*BUDGET, "overflow")})
    if settings.grain_workers > 1:
        stream.set_slice(slice(0, None, settings.grain_workers))
    return stream.job


def stream_hosts(settings: Settings) -> int:
    """The host count of a `mix()`, or 1 for a `Loader`, whose batches do not depend on it."""
    return settings.lanes // settings.grain_workers if settings.kind == "records" else 1


def preview_resume(
    checkpoint: Checkpoint, mixture: Mixture, hosts: int | None = None, **changes: Any
) -> Report:
    """Resumes as host 0 would, reads no batch and writes nothing.

    Raises:
        GrainmixError: The resume would be refused, with the same message.
    """
    run = checkpoint.read().run
    hosts = hosts or stream_hosts(run.settings)
    with quiet():
        job = rebuilt_job(mixture, run, run.arguments, 0, hosts, **changes)
        with grainmix.MixtureIterator(job) as iterator:
            if checkpoint.state or hosts > 1:  # a handover needs the lanes of the other hosts
                iterator.set_state(codec.dump(checkpoint.read()))
            else:
                iterator.restore(checkpoint.folder)
            return iterator.report


@contextmanager
def quiet() -> Iterator[None]:
    """Silences grainmix's log, since a preview's lines could be mistaken for the run's."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    log = logging.getLogger("grainmix")
    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
