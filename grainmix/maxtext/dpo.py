"""MaxText's DPO trainer. It runs on Tunix, whose checkpoints hold no data state."""

import os
from collections.abc import Callable
from typing import Any

from grainmix.maxtext import hooks, takeover
from grainmix.maxtext.feeds import escalated
from grainmix.maxtext.hooks import Hook
from grainmix.maxtext.job import TrainerJob

_MODULE = "trainers.post_train.dpo.train_dpo"
_CONFIG = Hook("configs.pyconfig", "initialize_pydantic", ("argv",))
_TRAIN = Hook(_MODULE, "train_model", ("mt_config", "trainer"))


class DpoJob(TrainerJob):
    """Saves the data's state in `grainmix/<step>`, beside the run's `checkpoints/<step>`."""

    main = Hook(_MODULE, "main", ("argv",))
    _manager: Any = None

    def replacements(self) -> dict[Hook, Callable[..., Any]]:
        return super().replacements() | {_CONFIG: self.on_config, _TRAIN: self.on_train}

    def finish_checkpoints(self) -> None:
        if self._manager is not None:
            self._manager.close()

    def on_config(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        theirs = original(*args, **options)
        self.read_config(theirs.model_dump())
        config = self.config
        rows = min(config.per_device_batch_size, config.eval_per_device_batch_size or 1)
        if rows < 1 or config.enable_rampup_batch_size:
            raise config.fault(
                "use_dpo",
                "MaxText's DPO trainer has no batch ramp-up, and no per-device batch below 1. "
                "Remove those.",
            )
        return theirs

    def on_train(self, original: Any, mt_config: Any, trainer: Any, *args: Any) -> Any:
        if not all(
            hasattr(trainer, a) for a in ("checkpoint_manager", "train_steps", "iter_steps")
        ):
            raise hooks.moved(
                "Tunix's trainer has no checkpoint_manager, train_steps or iter_steps"
            )
        self._manager, batches = trainer.checkpoint_manager, self.feed.batches
        folder = f"{os.path.dirname(mt_config.checkpoint_dir.rstrip('/'))}/grainmix"
        with escalated():
            if trainer.train_steps:
                takeover.restore(batches, self.config, f"{folder}/{trainer.train_steps}")
        save_model, ahead = self._manager.save, self.feed.drawn - trainer.iter_steps

        def save(step: int, *args: Any, **options: Any) -> Any:
            if saved := save_model(step, *args, **options):
                # Before its last checkpoint, Tunix draws a batch that it does not train on.
                unused = self.feed.drawn - ahead - trainer.iter_steps
                batches.snapshot(batches.step - unused).write(f"{folder}/{step}")
            return saved

        self._manager.save = save
        return original(mt_config, trainer, *args)
