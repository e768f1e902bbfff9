"""What `grainmix maxtext` does around any of MaxText's trainers."""

import atexit
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from grainmix.errors import GrainmixError
from grainmix.maxtext import hooks, refusals
from grainmix.maxtext.config import JobConfig, asks_to_truncate, load_config
from grainmix.maxtext.feeds import DataFailure, EvalBatches, MeshBatches, escalated, make_feeds
from grainmix.maxtext.hooks import Hook
from grainmix.maxtext.keys import read_keys

_NO_DATA_STATE = "Turn it off: such checkpoints do not hold the data's state."
_LIMITS: refusals.Limits = {
    "enable_emergency_checkpoint": ((False,), _NO_DATA_STATE),
    "enable_multi_tier_checkpointing": ((False,), _NO_DATA_STATE),
    "elastic_enabled": ((False,), "Turn it off, and restart the job at its new size."),
    "enable_single_controller": ((False,), "Run one JAX process on each host."),
}

_ITERATORS = Hook(
    "input_pipeline.input_pipeline_interface", "create_data_iterator", ("config", "mesh")
)
_STOCK_ITERATOR = Hook("input_pipeline.grain_data_processing", "make_grain_train_iterator", ())


class TrainerJob:
    """One run of a trainer. Methods named `on_...` replace its functions, and get the original."""

    main: Hook
    """The trainer's entry point."""
    config: JobConfig

    def __init__(self, overrides: Sequence[str]) -> None:
        self._overrides = overrides
        self._argv: Sequence[str] = ()
        self._feeds: tuple[MeshBatches, EvalBatches | None] | None = None

    def replacements(self) -> dict[Hook, Callable[..., Any]]:
        return {_ITERATORS: self.on_iterators, _STOCK_ITERATOR: self.on_stock_iterator}

    def finish_checkpoints(self) -> None:
        """Waits for a checkpoint that is still being written."""

    def run(self, argv: Sequence[str]) -> None:
        """Raises a data error, which MaxText itself would log before it exits with 0."""
        main, self._argv = self.main.find(), argv
        try:
            with hooks.replaced(self.replacements()):
                main(list(argv))
            self.finish_checkpoints()  # MaxText does not wait for one if the data has ended
        except DataFailure as failure:
            self.finish_checkpoints()
            if jax.distributed.is_initialized():
                atexit.register(_exit_alone)
            error = failure.__cause__ or failure
            if isinstance(error, GrainmixError) and "overflow" in str(error):
                error = GrainmixError(f"{error} Here, add grainmix.overflow=truncate or =drop.")
            raise error from error.__cause__
        finally:
            for feed in filter(None, self._feeds or ()):
                feed.close()

    @property
    def feed(self) -> MeshBatches:
        """The training feed."""
        if self._feeds is None:
            raise hooks.moved("it trains without calling create_data_iterator()")
        return self._feeds[0]

    def read_config(self, keys: Mapping[str, Any]) -> None:
        """Takes MaxText's resolved config, which includes its `M_*` variables."""
        asked = ["use_truncation=true"] * (keys["use_truncation"] and _sets_truncation(self._argv))
        self.config = load_config(keys, *self._overrides, *asked)
        if faults := refusals.beyond(_LIMITS, self.config.given):
            raise GrainmixError("\n".join(faults))
        if token := keys.get("hf_access_token"):
            os.environ.setdefault("HF_TOKEN", token)

    def on_iterators(
        self, original: Any, config: Any, mesh: Any
    ) -> tuple[MeshBatches, EvalBatches | None]:
        with escalated():
            self._feeds = make_feeds(self.config, mesh)
        return self._feeds

    def on_stock_iterator(self, *_: Any, **__: Any) -> None:
        raise hooks.moved("it builds its input pipeline without create_data_iterator()")


def _sets_truncation(argv: Sequence[str]) -> bool:
    """Whether `use_truncation` is the user's choice, which MaxText's resolved config hides."""
    if "M_USE_TRUNCATION" in os.environ or any(a.startswith("use_truncation=") for a in argv):
        return True
    files = [a for a in argv[1:2] if a.lower().endswith((".yml", ".yaml")) and os.path.isfile(a)]
    return any(asks_to_truncate(read_keys(file, ())) for file in files)


def _exit_alone() -> None:
    """Skips JAX's wait at exit for the other hosts, which may be waiting for this host's batch."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
