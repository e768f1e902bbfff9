"""Runs MaxText's own trainer on grainmix's loaders, with no edit to MaxText's source."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from grainmix.errors import GrainmixError, quote, suggest
from grainmix.maxtext import hooks, takeover
from grainmix.maxtext.config import load_config
from grainmix.maxtext.dpo import DpoJob
from grainmix.maxtext.feeds import EvalBatches, MeshBatches, escalated
from grainmix.maxtext.hooks import Hook
from grainmix.maxtext.job import TrainerJob
from grainmix.maxtext.keys import PREFIX, read_overrides

OUR_KEYS = (
    *("watch", "lanes", "on_change", "on_bad_record", "max_bad_records"),
    *("overflow", "allow_unused", "separator", "restart_data"),
)

_CONFIG = Hook("configs.pyconfig", "initialize", ("argv",))
_MANAGER = Hook("utils.train_utils", "create_checkpoint_manager", ("config",))
_LATEST_STEP = Hook("common.checkpointing", "latest_step", ("checkpoint_manager",))
_WAIT = Hook("common.checkpointing", "wait_until_finished", ("checkpoint_manager",))
_SAVE = Hook("common.grain_utility", "for_save", ("data_iterator",))
_RESTORE = Hook("common.grain_utility", "for_restore", ("checkpoint_manager", "step"))


def run(arguments: Sequence[str]) -> None:
    """Takes MaxText's command line, in which our keys begin with `grainmix.`."""
    ours = [argument for argument in arguments if argument.startswith(PREFIX)]
    for key, given in read_overrides(ours).items():
        if key not in OUR_KEYS:
            hint = suggest(key, OUR_KEYS)
            raise GrainmixError(f"{given.where}: there is no key {quote(key)}. {hint}")
    load_config({}, *ours)  # checks their values before MaxText's slow import
    hooks.check_installed()
    _PretrainingJob.main.find()  # its import defines flags, so it comes before they are parsed
    from absl import app

    def main(argv: Sequence[str]) -> None:
        try:
            return _PretrainingJob(ours).run(argv)
        except _UsesDpo:
            pass
        return DpoJob(ours).run(argv)

    app.run(main, ["grainmix maxtext", *(a for a in arguments if not a.startswith(PREFIX))])


class _UsesDpo(Exception):
    """The resolved config is for the DPO trainer."""


class _PretrainingJob(TrainerJob):
    """MaxText's main trainer, which also does supervised fine-tuning."""

    main = Hook("trainers.pre_train.train", "main", ("argv",))
    _manager: Any = None

    def replacements(self) -> dict[Hook, Callable[..., Any]]:
        self._latest_step, self._wait = _LATEST_STEP.find(), _WAIT.find()
        return super().replacements() | {
            _CONFIG: self.on_config,
            _MANAGER: self.on_manager,
            _SAVE: lambda *_, **__: self.feed.batches,
            _RESTORE: lambda *_, **__: _AlreadyRestored(),
        }

    def finish_checkpoints(self) -> None:
        if self._manager is not None:
            self._wait(self._manager)

    def on_config(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        theirs = original(*args, **options)
        if not (hasattr(theirs, "get_keys") and hasattr(theirs, "replace")):
            raise hooks.moved("its config has no get_keys() and replace()")
        self.read_config(keys := theirs.get_keys())
        if self.config.use_dpo:
            raise _UsesDpo
        return theirs.replace(
            dataset_type=type(keys["dataset_type"])("grain"),  # only then is the data's state saved
            enable_rampup_batch_size=False,  # its ramp-up slices a buffer that no checkpoint holds
            use_tunix_gradient_accumulation=False,  # as in its own train_sft_native
        )

    def on_manager(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self._manager = original(*args, **options)
        return self._manager

    def on_iterators(
        self, original: Any, config: Any, mesh: Any
    ) -> tuple[MeshBatches, EvalBatches | None]:
        """Restores the data here, so that an error comes before the model is loaded."""
        if config.enable_checkpointing and self._manager is None:
            raise hooks.moved("it asks for data before it has made its checkpoint manager")
        feeds = super().on_iterators(original, config, mesh)
        step = None if self._manager is None else self._latest_step(self._manager)
        with escalated():
            if step is not None:
                folder = f"{self._manager.directory}/{step}/iter"
                takeover.restore(self.feed.batches, self.config, folder)
            elif config.load_full_state_path and not self.config.restart_data:
                folder = os.path.dirname(str(config.load_full_state_path).rstrip("/")) + "/iter"
                takeover.restore(self.feed.batches, self.config, folder)
            _ = self.feed.batches.report  # opens the files of a new run
        return feeds


class _AlreadyRestored:
    """Stands for the data while Orbax restores the model."""

    async def save(self, directory: Any) -> Awaitable[None]:
        raise hooks.moved("it saves what for_restore() gave")

    async def load(self, directory: Any) -> Awaitable[None]:
        return asyncio.sleep(0)
