"""The mixed stream before packing, for any kind of data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import grain

from grainmix.errors import GrainmixError, one_of, whole_number
from grainmix.hosts.placement import Hosts
from grainmix.hosts.processes import Agree
from grainmix.loader.collators.records import RecordCollator
from grainmix.loader.iterator import MixtureIterator
from grainmix.loader.job import Job, tokenizer_settings
from grainmix.loader.validation import Validation
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.mixture import Mixture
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
    host_blocks: Sequence[int] | None = None,
    agree: Agree | bool = False,
    acknowledge: bool = False,
    length: Callable[[Any], int] | None = None,
    shuffle: bool = True,
    tokenizer: TokenizerLike | None = None,
    add_bos: bool = True,
    add_eos: bool = True,
    vocab_size: int | None = None,
    transforms: Transforms | None = None,
    complete: Callable[[Mixture], Mixture] | None = None,
    on_change: str = "allow",
    on_bad_record: str = "raise",
    max_bad_records: int = 1000,
    threads: int | None = None,
    workers: int = 0,
) -> "MixedStream":
    """This host's part of the mixed stream, unpacked, as a `grain.IterDataset` of `Record`s.

    The records may be of any kind. The stream is saved and changed as a `Loader` is. A step is one
    element of this host. Unless hosts are connected by `agree`, each ends when its own records do.

    Args:
        mixture: A mixture file, or anything else that `load_mixture` takes.
        seed: Decides the order of every source.
        host_index: This host's rank, given with `host_count`. The default is this JAX process.
        host_count: How many hosts divide the records.
        host_blocks: As for `Loader`. Hosts with the same block get the same records.
        agree: Connects the hosts, which must then call `next()` alike, and end at the same step.
            True uses JAX, and a function is as for `Loader`.
        acknowledge: Gives `Draw`s, which stay owed until the iterator's `acknowledge()` is called.
        length: A function that counts the tokens in a value, for `unit: tokens` and
            `batch_by_tokens`. Lists of ids need none.
        shuffle: False reads every source in its stored order.
        tokenizer: As for `Loader`. With a tokenizer, each value is a `Tokens`. Without one, it is
            the source's `field`, or the only feature of a stored `Example`, or the whole record.
        add_bos: Whether text gets the tokenizer's BOS.
        add_eos: Whether text gets the tokenizer's EOS.
        vocab_size: A record with an id at or above this is bad. The default is the tokenizer's.
        transforms: The functions that sources name as their `transform`, by those names.
        complete: As for `Loader`.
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
    given = agree if callable(agree) else None
    hosts = Hosts.in_blocks(host_index, host_count, None, given, host_blocks)
    hosts = hosts if agree else replace(hosts, agree=None)
    if agree and hosts.count > 1 and hosts.agree is None:
        raise GrainmixError(
            "agree=True uses JAX's hosts. Leave out host_index and host_count, or give a function."
        )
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
    if complete:
        parsed = complete(parsed)
    settings = Settings(
        kind="records",
        seed=seed,
        lanes=hosts.default_lanes(),
        on_change=on_change,
        even_end=hosts.agree is not None,
        **tokenizer_settings(reading),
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
        complete=complete,
        acknowledges=acknowledge,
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
        if job.acknowledges or job.hosts.agree or job.settings.lanes < job.hosts.count:
            raise GrainmixError(
                "with agree, host_blocks or acknowledge, a mix() cannot be divided among the "
                "workers of mp_prefetch. Use mix(workers=...)."
            )
        lanes = job.hosts.count * workers
        self.job = replace(
            job,
            hosts=Hosts.in_blocks(job.hosts.index * workers + worker, lanes, None),
            settings=replace(job.settings, lanes=lanes, grain_workers=workers),
        )

    def __str__(self) -> str:
        return "MixedStream"
