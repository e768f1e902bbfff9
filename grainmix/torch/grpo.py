"""TRL's `GRPOTrainer`, fed from a mixture of prompts."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import datasets
import trl

from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import Draw
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import ENDLESS
from grainmix.state.selection import part_of
from grainmix.torch.base import MixtureTrainer
from grainmix.torch.for_trl import first_record
from grainmix.torch.records import RecordLoader


class GRPOTrainer(MixtureTrainer, trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, with a mixture of prompts in place of `train_dataset`.

    A prompt stays owed until the last optimizer step on its completions, so a resume on any number
    of ranks trains on every prompt once. Reward functions get each record's other fields.

    Args:
        model: The model to train, or its name on the Hugging Face hub.
        reward_funcs: As in TRL.
        args: The `GRPOConfig`.
        mixture: A mixture of prompts alone. A source that names no field has a "prompt".
        loader_options: More arguments of `RecordLoader`.
        **options: The other arguments of TRL's `GRPOTrainer`.

    Attributes:
        loader: The `RecordLoader`. To drop solved prompts, a callback excludes them by `update()`.

    Examples:
        >>> sums = {"path": "sums.jsonl", "prompt": "question", "as_chat": True}
        >>> GRPOTrainer(model, reward, mixture={"sums": sums}).train()  # doctest: +SKIP
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *,
        mixture: MixtureLike,
        loader_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._first = _first_prompt(load_mixture(mixture), (loader_options or {}).get("transforms"))
        self._open: deque[tuple[int, list[Draw]]] = deque()
        """The prompts of each generation, with the count of micro-batches at which it ends."""
        super().__init__(model, args, mixture, loader_options, reward_funcs=reward_funcs, **options)

    def _new_loader(self) -> RecordLoader:
        """Every rank draws all the prompts, since the ranks divide each prompt's completions."""
        own: dict[str, Any] = {"acknowledge": True, "data_rank": 0, "data_size": 1}
        own["complete"] = self._completed
        options = self._reading_options() | {"shuffle": self.args.shuffle_dataset}
        return RecordLoader(self._mixture, **options | self._loader_options | own)

    def _placement(self) -> dict[str, Any]:
        return {}

    def _with_columns(self, mixture: Mixture) -> Mixture:
        return _of_prompts(mixture)

    def _micro_batches(self) -> Iterator[list[dict[str, Any]]]:
        """As TRL's sampler does, gives a generation's rows once for each of its micro-batches."""
        args, self._open = self.args, deque()
        repeats, ranks = self._repeats, self.accelerator.num_processes
        done = self.state.global_step * args.gradient_accumulation_steps
        count = repeats - done % repeats * (not args.ignore_data_skip)
        while draws := list(itertools.islice(self.loader, self._prompts)):
            done += count
            self._open.append((done, draws))
            rows = _rows(draws, self.num_generations, ranks * args.steps_per_generation)
            first = len(rows) // ranks * self.accelerator.process_index
            yield from itertools.repeat(rows[first : first + len(rows) // ranks], count)
            count = repeats

    def _after_step(self) -> None:
        done = self.state.global_step * self.args.gradient_accumulation_steps
        while self._open and self._open[0][0] <= done:
            self.loader.acknowledge(draw.id for draw in self._open.popleft()[1])
        super()._after_step()

    def _step_to_save(self) -> int:
        """What was drawn and not trained on is in the state."""
        return int(self.loader.step)

    def _planned_steps(self) -> int:
        run = self.loader.arrays.snapshot().state.run
        live = [source for source in run.sources.values() if source.share]
        if any(run.limit(source) >= ENDLESS for source in live):
            raise GrainmixError('give every source a "max_epochs", or set max_steps in the config.')
        prompts = sum(
            run.limit(one) * (one.size - part_of(one.selection, "absent").size) // one.size
            for one in live
        )
        micro_batches = math.ceil(prompts / self._prompts) * self._repeats
        return math.ceil(micro_batches / int(self.args.gradient_accumulation_steps))

    def _unused_dataset(self) -> Any:
        """TRL looks at one prompt, to tell whether generation must stop at the end of a turn."""
        return datasets.Dataset.from_dict({"prompt": [self._first]})

    @property
    def _prompts(self) -> int:
        return int(self.args.generation_batch_size // self.num_generations)

    @property
    def _repeats(self) -> int:
        return int(self.num_iterations * self.args.steps_per_generation)


def _rows(draws: Sequence[Draw], generations: int, parts: int) -> list[dict[str, Any]]:
    """A row for each completion. The data's last prompts repeat until the rows divide evenly."""
    count = next(n for n in itertools.count(len(draws)) if n * generations % parts == 0)
    keys = dict.fromkeys(key for draw in draws for key in draw.value if key != "prompt_ids")
    chosen = itertools.islice(itertools.cycle(draws), count)
    return [{key: one.value.get(key) for key in keys} for one in chosen for _ in range(generations)]


def _of_prompts(mixture: Mixture) -> Mixture:
    mixture = mixture.with_fields({"prompt": "prompt"})
    for name, source in mixture.leaves.items():
        if not source.has_prompts_alone or source.chat_template or source.chat_template_kwargs:
            raise GrainmixError(
                f'source {quote(name)}: GRPO takes prompts alone. Name only its "prompt", and set '
                "a chat template or its variables in the tokenizer or the GRPOConfig."
            )
    return mixture


def _first_prompt(mixture: Mixture, transforms: Any) -> Any:
    mixture = _of_prompts(mixture)
    unlimited = mixture.with_keys({name: {"max_prompt_length": None} for name in mixture.leaves})
    return first_record(unlimited, transforms)["prompt"]
