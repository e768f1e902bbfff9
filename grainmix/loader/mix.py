"""The mixed stream before packing, for any kind of data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import grain

from grainmix.errors import GrainmixError, one_of, whole_number
from grainmix.hosts.placement import Hosts
from grainmix.loader.collators.records import RecordCollator
from grainmix.loader.iterator import MixtureIterator
from grainmix.loader.job import Job, tokenizer_settings
from grainmix.loader.validation import Validation
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.state.settings import Settings
from grainmix.text.reading import Reading
from grainmix.text.tokenizers.load import TokenizerLike, load_tokenizer
from grainmix.text.transform import Transforms, checked_transforms


def mix(
    mixture: MixtureLike,
    *,
    seed: int = 0,
    host_index: int | None = None,
    host_count: int | None = None,
    length: Callable[[Any], int] | None = None,
    shuffle: bool = True,
    tokenizer: TokenizerLike | None = None,
    add_bos: bool = True,
    add_eos: bool = True,
    vocab_size: int | None = None,
    transforms: Transforms | None = None,
    on_change: str = "allow",
    on_bad_record: str = "raise",
    max_bad_records: int = 1000,
    threads: int | None = None,
    workers: int = 0,
) -> "MixedStream":
    """This host's part of the mixed stream, unpacked, as a `grain.IterDataset` of `Record`s.

    The records may be of any kind. The stream is saved and changed as a `Loader` is. A step is one
    element of this host, and each host ends when its own records do.

    Args:
        mixture: A mixture file, or anything else that `load_mixture` takes.
        seed: Decides the order of every source.
        host_index: This host's rank, given with `host_count`. The default is this JAX process.
        host_count: How many hosts divide the records.
        length: A function that counts the tokens in a value, for `unit: tokens` and
            `batch_by_tokens`. Lists of ids need none.
        shuffle: False reads every source in its stored order.
        tokenizer: As for `Loader`. With a tokenizer, each value is a `Tokens`. Without one, it is
            the source's `field`, or the only feature of a stored `Example`, or the whole record.
        add_bos: Whether text gets the tokenizer's BOS.
        add_eos: Whether text gets the tokenizer's EOS.
        vocab_size: A record with an id at or above this is bad. The default is the tokenizer's.
        transforms: The functions that sources name as their `transform`, by those names.
        on_change: "allow", "add_only" (refuse to remove a source) or "strict" (refuse any edit).
        on_bad_record: "raise", or "skip" to skip and count records that cannot be read.
        max_bad_records: How many bad records one host may skip in one pass of one source.
        threads: The most reads at once, 128 by default.
        workers: How many processes read, transform and tokenize. With 0, this process does.

    Examples:
        >>> stream = mix({"even": {"data": [0, 2], "weight": 1}}, shuffle=False)
        >>> next(iter(stream))
        Record(source='even', index=0, value=0)
    """
    hosts = replace(Hosts.in_blocks(host_index, host_count, None), agree=None)
    seed, named = whole_number("seed", seed, least=0), checked_transforms(transforms)
    loaded = load_tokenizer(tokenizer)
    reading = Reading(
        True,
        loaded,
        add_bos,
        add_eos,
        shuffle,
        length,
        transforms=named,
        seed=seed,
        vocab_size=vocab_size,
    )
    parsed = load_mixture(mixture)
    settings = Settings(
        "records", seed, hosts.count, on_change=on_change, **tokenizer_settings(reading)
    )
    RecordCollator(settings).check(parsed)
    job = Job(
        mixture=parsed,
        settings=settings,
        hosts=hosts,
        reading=reading,
        collator=RecordCollator(settings),
        threads=threads,
        workers=workers,
        on_bad_record=on_bad_record,
        max_bad_records=max_bad_records,
        is_placed=host_index is not None or hosts.count > 1,
    )
    return MixedStream(job)


class MixedStream(grain.IterDataset):
    """The `grain.IterDataset` that `mix()` returns. `iter()` of it gives a `MixtureIterator`."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._whole = self.job = job

    def __iter__(self) -> MixtureIterator:
        return MixtureIterator(self.job)

    def batch_by_tokens(
        self,
        max_tokens: int,
        *,
        count: str = "all",
        max_total_tokens: int | None = None,
        overflow: str = "alone",
        warmup_steps: int | None = None,
        warmup_tokens: int | None = None,
    ) -> "MixedStream":
        """Lists of whole records, as many as fit in `max_tokens`. A step is then one list.

        Args:
            max_tokens: The budget of one list on one host.
            count: "all", or "loss" for a budget of only the tokens that carry loss.
            max_total_tokens: A second cap, on all tokens.
            overflow: A record that is over the budget comes "alone", or is dropped: "drop".
            warmup_steps: The budget rises in a straight line to `max_tokens` over so many steps.
                Only `max_tokens` decides which records are dropped.
            warmup_tokens: The budget at step 0. The default is `max_tokens / warmup_steps`.
        """
        max_tokens = whole_number("max_tokens", max_tokens)
        if warmup_steps := whole_number("warmup_steps", warmup_steps or 0, least=0) or None:
            first = -(-max_tokens // warmup_steps) if warmup_tokens is None else warmup_tokens
            warmup_tokens = whole_number("warmup_tokens", first)
        if warmup_tokens is not None and not (warmup_steps and warmup_tokens <= max_tokens):
            raise GrainmixError(
                f"warmup_tokens is {warmup_tokens}. Give at most max_tokens, and warmup_steps too."
            )
        if max_total_tokens is not None:
            max_total_tokens = whole_number("max_total_tokens", max_total_tokens)
        settings = replace(
            self.job.settings,
            max_tokens=max_tokens,
            warmup_steps=warmup_steps,
            warmup_tokens=warmup_tokens,
            count=one_of("count", count, ("all", "loss")),
            max_total_tokens=max_total_tokens,
            overflow=one_of("overflow", overflow, ("alone", "drop")),
        )
        return MixedStream(replace(self.job, settings=settings, collator=RecordCollator(settings)))

    def validation(self) -> Validation:
        """This host's part of the records that `holdout` keeps from training, once.

        Hosts may get different numbers of elements. See `Loader.validation`.
        """
        settings = replace(self.job.settings, warmup_steps=None, warmup_tokens=None)
        return Validation(self.job, settings)

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Grain's `mp_prefetch` calls this in each of its workers, which then runs its own lane."""
        job, worker, workers = self._whole, sl.start or 0, sl.step or 1
        lanes = job.hosts.count * workers
        self.job = replace(
            job,
            hosts=Hosts.in_blocks(job.hosts.index * workers + worker, lanes, None),
            settings=replace(job.settings, lanes=lanes, grain_workers=workers),
        )

    def __str__(self) -> str:
        return "MixedStream"
