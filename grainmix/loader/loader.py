"""Packed language-model batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import grain

from grainmix.change.steering import timeline_of
from grainmix.errors import GrainmixError, one_of, whole_number
from grainmix.hosts.placement import Hosts
from grainmix.hosts.processes import Agree
from grainmix.loader.collators.pairs import PairCollator
from grainmix.loader.collators.rows import RowCollator, check_padding
from grainmix.loader.iterator import MixtureIterator
from grainmix.loader.job import Job, tokenizer_settings
from grainmix.loader.shapes import check_lanes_divide, placed
from grainmix.loader.validation import Validation
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.timeline import Shape, Timeline
from grainmix.state.settings import OVERFLOWS, PACKINGS, PAIR_LAYOUTS, Settings
from grainmix.text.reading import Reading
from grainmix.text.tokenizers.load import TokenizerLike, load_tokenizer
from grainmix.text.transform import Transforms, checked_transforms


class Loader(grain.IterDataset):
    """Packed batches for a language model, drawn from a mixture of datasets.

    A `Loader` is a `grain.IterDataset`, and `iter(loader)` gives a `MixtureIterator`. A batch is a
    dict of MaxText's six `int32` arrays, each of shape `[rows, seq_len]`. The mixture is parsed at
    once, and its files are opened when an iterator is first used.

    Args:
        mixture: A mixture file, or anything else that `load_mixture` takes.
        global_batch_size: Rows in a batch, over all hosts, until the schedule sets another size.
        seq_len: Tokens in a row, until the schedule sets another length.
        seed: Decides the order of every source.
        packing: "best_fit" fills a row with whole pieces, "concat" cuts records at the ends of
            rows, and "none" gives each piece a row.
        overflow: What to do with a record longer than a row: "split", "truncate" or "drop".
            "split" refuses a record that has a prompt, unless its source has an `overflow` too.
        max_segments_per_seq: The most segments in a row. Each document of a packed row is one.
        one_segment: Numbers a whole row as one segment, so that its documents see each other.
        balance_steps: Rows may move by up to so many steps, so that the rows with the costliest
            attention fall in the same step in all lanes.
        pad_documents_to: Each segment is padded to a multiple of this, which must divide
            `seq_len`. Context parallelism over packed documents needs twice its size.
        pair_layout: For preference pairs: "maxtext" gives the prompt a fixed part of `seq_len`,
            and "joined" asks only that the prompt and each answer fit `seq_len` together.
        max_prompt_length: For preference pairs, the part of `seq_len` that holds the prompt. The
            default is half. Pairs come one to a row, in the arrays of MaxText's DPO.
        pad_id: The id that pads the arrays of preference pairs.
        shuffle: False reads every source in its stored order.
        tokenizer: For text records: "bytes", a file, a hub name, a tokenizer object, or a
            function from a list of texts to a list of lists of ids.
        add_bos: Whether text gets the tokenizer's BOS.
        add_eos: Whether text gets the tokenizer's EOS.
        vocab_size: A record with an id at or above this is bad. The default is the tokenizer's.
        transforms: The functions that sources name as their `transform`, by those names.
        host_index: This host's rank, given with `host_count`. The default is this JAX process.
        host_count: How many hosts divide the batch.
        host_blocks: For each host, which equal block of a batch's rows it gets, where hosts share
            rows as under tensor parallelism. By default, host k gets block k.
        sharding: A JAX sharding, in place of the three `host_` arguments. Batches are then global
            `jax.Array`s on their devices.
        lanes: How many independent streams of rows make up a batch. With the same lanes, batches
            are the same on any number of hosts. The default is the host count, or on a resume the
            saved number where that fits.
        agree: An all-gather: it takes this host's string and returns every host's. The default
            uses JAX.
        watch: Read the mixture file every so many steps, and switch to it if it has changed.
        complete: A function that adds the caller's own defaults to a `Mixture`. It is applied to
            every mixture, also by `watch` and `update()`, so it must accept its own results.
        on_change: "allow", "add_only" (refuse to remove a source) or "strict" (refuse any edit).
        on_bad_record: "raise", or "skip" to skip and count records that cannot be read.
        max_bad_records: How many bad records one lane may skip in one pass of one source.
        provenance: Adds the array `source_ids`, which is -1 on padding.
        threads: The most reads at once, 128 by default. Threads are used only while the storage
            is slow.
        workers: How many processes read, transform and tokenize. With 0, this process does.
        prefetch: How many batches a thread makes ahead. With 0, `next()` makes each batch.

    Examples:
        >>> mixture = {"ids": {"data": [[5, 6, 7], [8, 9]], "max_epochs": 1}}
        >>> batch = next(iter(Loader(mixture, global_batch_size=1, seq_len=6, shuffle=False)))
        >>> batch["inputs"].tolist(), batch["inputs_segmentation"].tolist()
        ([[5, 6, 7, 8, 9, 0]], [[1, 1, 1, 2, 2, 0]])
    """

    def __init__(
        self,
        mixture: MixtureLike,
        *,
        global_batch_size: int,
        seq_len: int,
        seed: int = 0,
        packing: str = "best_fit",
        overflow: str = "split",
        max_segments_per_seq: int | None = None,
        one_segment: bool = False,
        balance_steps: int | None = None,
        pad_documents_to: int = 1,
        pair_layout: str = "maxtext",
        max_prompt_length: int | None = None,
        pad_id: int = 0,
        shuffle: bool = True,
        tokenizer: TokenizerLike | None = None,
        add_bos: bool = True,
        add_eos: bool = True,
        vocab_size: int | None = None,
        transforms: Transforms | None = None,
        host_index: int | None = None,
        host_count: int | None = None,
        host_blocks: Sequence[int] | None = None,
        sharding: Any = None,
        lanes: int | None = None,
        agree: Agree | None = None,
        watch: int | None = None,
        complete: Callable[[Mixture], Mixture] | None = None,
        on_change: str = "allow",
        on_bad_record: str = "raise",
        max_bad_records: int = 1000,
        provenance: bool = False,
        threads: int | None = None,
        workers: int = 0,
        prefetch: int = 2,
    ) -> None:
        super().__init__()
        parsed = load_mixture(mixture)
        if complete:
            parsed = complete(parsed)
        batch = whole_number("global_batch_size", global_batch_size)
        seq_len = whole_number("seq_len", seq_len)
        if sharding is not None and (host_index, host_count, host_blocks) != (None, None, None):
            raise GrainmixError(
                "sharding decides this host's rows. Leave out host_index and count."
            )

        def place(shape: Shape) -> Hosts:
            if lanes is not None:
                check_lanes_divide(whole_number("lanes", lanes), shape.global_batch_size)
            if sharding is not None:
                return Hosts.of_sharding(sharding, shape[2:], agree)
            return Hosts.in_blocks(host_index, host_count, shape[2], agree, host_blocks)

        hosts, shapes = placed(Timeline(parsed.schedule, Shape(0, 0, batch, seq_len)).jobs(), place)
        sizes = [shape.global_batch_size for shape in shapes] + [batch] * (shapes[0].step == 0)
        if watch is not None:
            _check_watch(watch, parsed.file, hosts)
        if max_segments_per_seq is not None:
            max_segments_per_seq = whole_number("max_segments_per_seq", max_segments_per_seq)
        balance_steps = whole_number("balance_steps", 1 if balance_steps is None else balance_steps)
        if max_prompt_length is not None:
            max_prompt_length = whole_number("max_prompt_length", max_prompt_length)
        is_joined = one_of("pair_layout", pair_layout, PAIR_LAYOUTS) == "joined"
        _check_pair_arguments(parsed, is_joined, max_prompt_length)
        multiple = whole_number("pad_documents_to", pad_documents_to)
        if one_segment and multiple > 1:
            raise GrainmixError("one_segment leaves no documents to pad. Omit pad_documents_to.")
        reading = Reading(
            whole=parsed.has_pairs,
            only_tokens=True,
            tokenizer=load_tokenizer(tokenizer),
            add_bos=add_bos,
            add_eos=add_eos,
            vocab_size=vocab_size,
            shuffle=shuffle,
            transforms=checked_transforms(transforms),
            seed=whole_number("seed", seed, least=0),
        )
        settings = Settings(
            kind="rows",
            seed=reading.seed,
            lanes=int(lanes or math.gcd(hosts.default_lanes(), *sizes)),
            global_batch_size=batch,
            seq_len=seq_len,
            packing=one_of("packing", packing, PACKINGS),
            overflow=one_of("overflow", overflow, OVERFLOWS),
            max_segments_per_seq=max_segments_per_seq,
            max_prompt_length=max_prompt_length,
            balance_steps=balance_steps if balance_steps > 1 else None,
            pad_documents_to=multiple if multiple > 1 else None,
            one_segment=bool(one_segment) or None,
            pair_layout="joined" if is_joined else None,
            on_change=on_change,
            even_end=hosts.count == 1 or hosts.agree is not None,
            **tokenizer_settings(reading),
        )
        self._collator: RowCollator | PairCollator = RowCollator(hosts, provenance, multiple)
        if parsed.has_pairs:
            settings, pad_id = settings.for_pairs(), whole_number("pad_id", pad_id, -1)
            prompt = settings.max_prompt_length
            self._collator = PairCollator(hosts, provenance, seq_len, prompt, pad_id)
        check_padding(multiple, seq_len)
        self.job = Job(
            mixture=parsed,
            settings=settings,
            hosts=hosts,
            reading=reading,
            collator=self._collator,
            threads=threads,
            workers=workers,
            on_bad_record=on_bad_record,
            max_bad_records=max_bad_records,
            fixed_lanes=lanes is not None,
            prefetch=prefetch,
            watch=watch,
            complete=complete,
            is_placed=host_index is not None or hosts.count > 1,
        )

    @property
    def mixture(self) -> Mixture:
        """The mixture that this loader was given, without any later `update()`."""
        return self.job.mixture

    def shapes(self) -> list[Shape]:
        """Every shape of batch in a new run, with its first step. The iterator has the same."""
        return timeline_of(self.mixture, self.job.settings).shapes

    def validation(
        self, global_batch_size: int | None = None, seq_len: int | None = None
    ) -> Validation:
        """The records that `holdout` keeps from training, once for each `iter()`.

        Every host gets the same number of batches, each with the `source_ids` of training.
        Sources and files are those of this loader's iterator, so restore that first.

        Args:
            global_batch_size: The default is the loader's argument, whatever the schedule sets.
            seq_len: Likewise.

        Examples:
            >>> mixture = {"sources": {"a": {"data": [[k, k] for k in range(99)], "holdout": 3}}}
            >>> loader = Loader(mixture, global_batch_size=2, seq_len=8)
            >>> [int((batch["source_ids"] == 0).sum()) for batch in loader.validation()]
            [6]
        """
        job, settings = self.job, self.job.settings
        batch = settings.global_batch_size if global_batch_size is None else global_batch_size
        batch = whole_number("global_batch_size", batch)
        if seq_len is not None and not settings.cuts_records:
            raise GrainmixError("preference pairs are validated at their own length. Omit seq_len.")
        seq_len = whole_number("seq_len", settings.seq_len if seq_len is None else seq_len)
        job.hosts.check(batch, seq_len)
        check_padding(settings.pad_documents_to or 1, seq_len)
        # Hosts that cannot communicate all run one lane, and so end at the same step.
        lanes = math.gcd(settings.lanes, batch) if job.hosts.agree or job.hosts.count == 1 else 1
        shape: dict[str, Any] = {"global_batch_size": batch, "seq_len": seq_len, "lanes": lanes}
        collator = replace(self._collator, provenance=True)
        return Validation(job, replace(settings, **shape, even_end=True), collator=collator)

    def __iter__(self) -> MixtureIterator:
        return MixtureIterator(self.job)

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Grain's `mp_prefetch` calls this in each of several workers."""
        raise GrainmixError(
            "a Loader cannot be divided among the workers of mp_prefetch, as its batches would "
            "then depend on their number. Use Loader(workers=...), or mix()."
        )

    def __str__(self) -> str:
        return "Loader"


def _check_pair_arguments(mixture: Mixture, is_joined: bool, max_prompt_length: int | None) -> None:
    if is_joined and max_prompt_length:
        raise GrainmixError('pair_layout="joined" has no max_prompt_length. Leave one of them out.')
    if (is_joined or max_prompt_length) and not mixture.has_pairs:
        raise GrainmixError(
            f"{'pair_layout' if is_joined else 'max_prompt_length'} is for preference pairs, and "
            'no source has "chosen" and "rejected". Name those fields, or leave it out.'
        )


def _check_watch(watch: int, file: str | None, hosts: Hosts) -> None:
    whole_number("watch", watch)
    if file is None:
        raise GrainmixError("watch needs a mixture file. Give its path, or use update().")
    if hosts.count > 1 and hosts.agree is None:
        raise GrainmixError(
            "watch needs hosts to switch at one step, and they were given by hand. Pass agree=, "
            "or leave out host_index and host_count."
        )
