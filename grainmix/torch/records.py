"""`mix()` for PyTorch jobs."""

from typing import Any

from grainmix.loader.mix import mix
from grainmix.recipe.load import MixtureLike
from grainmix.torch.ranks import Ranks
from grainmix.torch.run import RankedRun


class RecordLoader(RankedRun):
    """This rank's whole records of a mixture, as a connected `mix()` gives them.

    It is placed, saved and changed as a `DataLoader` is, and all ranks end at the same step.

    Args:
        mixture: A mixture file, or anything else that `load_mixture` takes.
        max_tokens: If given, a step is a list of records, as from `batch_by_tokens`.
        **options: The arguments of `mix()`, such as `acknowledge`, and those that place a
            `DataLoader`.

    Examples:
        >>> prompts = RecordLoader("prompts.json", acknowledge=True)  # doctest: +SKIP
        >>> draw = next(prompts)  # doctest: +SKIP
        >>> prompts.acknowledge([draw.id])  # doctest: +SKIP
    """

    def __init__(
        self, mixture: MixtureLike, *, max_tokens: int | None = None, **options: Any
    ) -> None:
        ranks = Ranks.taken_from(options)
        stream = mix(mixture, **options, **ranks.loader_arguments(None))
        super().__init__(
            stream if max_tokens is None else stream.batch_by_tokens(max_tokens), ranks
        )

    def __next__(self) -> Any:
        return next(self.arrays)
