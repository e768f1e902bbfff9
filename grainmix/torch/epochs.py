"""Epochs under Transformers' trainers: the passes that a mixture makes, and when each ends."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import transformers

from grainmix.errors import GrainmixError
from grainmix.recipe.mixture import Mixture
from grainmix.state.stats import source_stats

if TYPE_CHECKING:
    from grainmix.torch.run import RankedRun

_DEFAULT = transformers.TrainingArguments.num_train_epochs


def with_epochs(mixture: Mixture, epochs: float) -> Mixture:
    """The mixture of a run that has no `max_steps`, and so must end with its data."""
    caps = {mixture.entries[name].max_epochs for name in mixture.needed()}
    if mixture.stop != "never_exhausted" or all(caps):
        own = caps.pop() or 1 if len(caps) == 1 else 1
        if epochs not in (_DEFAULT, own):
            raise GrainmixError(
                f"num_train_epochs is {epochs:g}, and the mixture sets its own end. Leave out "
                'num_train_epochs, or the mixture\'s "max_epochs" and "stop".'
            )
        return mixture
    if not mixture.is_union and len(mixture.needed()) > 1:
        raise GrainmixError(
            "a mixture with weights has no length, so the learning rate's schedule needs "
            'max_steps. Set that in args, or give the mixture "max_epochs" or a "stop" rule.'
        )
    return mixture.with_keys({}, max_epochs=epochs)


def progress_of(loader: "RankedRun") -> tuple[float, bool]:
    """How often the mixture's records were read on average, and whether none is left.

    All ranks must call this.
    """

    def own() -> tuple[float, bool]:
        state = loader.arrays.snapshot().state
        live = {name: stats for name, stats in source_stats(state).items() if stats["share"]}
        sizes = [state.run.sources[name].size for name in live]
        passes = np.average([stats["passes"] for stats in live.values()], weights=sizes)
        return float(passes), all(stats["exhausted"] for stats in live.values())

    passes, ends = zip(*loader.peers.gather("an epoch", own, tuple[float, bool]), strict=True)
    return round(float(np.mean(passes)), 9), all(ends)


class AfterStep(transformers.TrainerCallback):
    """Calls a function after each optimizer step, before the trainer decides to log or save."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._function()
