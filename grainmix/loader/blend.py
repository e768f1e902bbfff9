"""A finite blend with random access."""

import copy
import logging
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import grain
import numpy as np

from grainmix.change.steering import with_unit_of
from grainmix.errors import GrainmixError, one_of, quote, whole_number
from grainmix.formats.records import Fault, Record, Tokens
from grainmix.loader.collators.records import check_unmasked
from grainmix.loader.interleaving import Interleaving, apportion
from grainmix.order.shuffle import derive_seed
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import is_stream
from grainmix.sources.catalog.for_run import open_for_run
from grainmix.sources.catalog.opening import Catalog
from grainmix.sources.reader import Reader
from grainmix.sources.select.scan import Kept
from grainmix.sources.source import OpenSource
from grainmix.text.reading import Reading
from grainmix.text.tokenizers.load import TokenizerLike, load_tokenizer
from grainmix.text.transform import Transforms, checked_transforms

log = logging.getLogger("grainmix")


def blend(
    mixture: MixtureLike,
    size: int | None = None,
    *,
    seed: int = 0,
    shuffle: bool = True,
    tokenizer: TokenizerLike | None = None,
    add_bos: bool = True,
    add_eos: bool = True,
    vocab_size: int | None = None,
    transforms: Transforms | None = None,
    on_bad_record: str = "raise",
) -> "Blend":
    """A finite `grain.MapDataset` of `Record`s, in which each source has exactly its share.

    A source is drawn without replacement, and shuffled anew for each further pass. With no
    weights, the blend goes in rounds. A round has each record once, or if the sources' `max_epochs`
    differ or are below 1, each source up to its cap.

    Args:
        mixture: Anything that `load_mixture` takes. A schedule, a stop rule and streams are
            refused, since a blend has fixed counts of records. Weights by tokens need token
            files, and hold on average.
        size: The number of records. The default is the sum of the sources, or with no weights one
            round. A size that would take a source past its `max_epochs` is refused.
        seed: Decides the order.
        shuffle: False reads every source in its stored order.
        tokenizer: As for `mix()`. With a tokenizer, each value is a `Tokens`.
        add_bos: Whether text gets the tokenizer's BOS.
        add_eos: Whether text gets the tokenizer's EOS.
        vocab_size: A record with an id at or above this is bad. The default is the tokenizer's.
        transforms: The functions that sources name as their `transform`, by those names.
        on_bad_record: "raise", or "skip" to give None, which Grain's iterators leave out.

    Examples:
        >>> letters = {"a": {"data": ["a"], "weight": 3}, "b": {"data": ["b"], "weight": 1}}
        >>> blend(letters, size=8).counts
        {'a': 6, 'b': 2}
    """
    parsed = load_mixture(mixture)
    skips = one_of("on_bad_record", on_bad_record, ("raise", "skip")) == "skip"
    seed, named = whole_number("seed", seed, least=0), checked_transforms(transforms)
    loaded = load_tokenizer(tokenizer)
    reading = Reading(
        True, loaded, add_bos, add_eos, shuffle, transforms=named, seed=seed, vocab_size=vocab_size
    )
    return Blend(parsed, size, reading, skips)


class Blend(grain.MapDataset):
    """The `grain.MapDataset` that `blend()` returns. A lookup is arithmetic, with no index."""

    def __init__(
        self, mixture: Mixture, size: int | None, reading: Reading, skips: bool = False
    ) -> None:
        super().__init__()
        _check_is_fixed(mixture)
        self._seed, self._skips = reading.seed, skips
        with Reader() as reader:
            catalog = Catalog(mixture, reading, reader)
            opened = open_for_run(catalog, mixture.needed(), None, {})
            kept = {name: Kept(source, reader, self._seed) for name, source in opened.items()}
            sizes = {name: kept[name].size if name in kept else 0 for name in mixture.leaves}
            selectors = {name: source.selector for name, source in opened.items() if sizes[name]}
            sizes |= {name: own.tokens for name, own in selectors.items() if own and own.tokens}
            shares = mixture.shares(0, sizes)
            if with_unit_of(mixture, opened).counts_tokens:
                shares = _shares_of_records(shares, opened, catalog)
        for source in opened.values():
            for warning in source.warnings:
                log.warning("%s", warning)
            if source.selector and source.selector.note:
                log.info("source %s: %s", quote(source.name), source.selector.note)
        self.kept = {name: records for name, records in kept.items() if records.size}
        self.sources = {name: opened[name] for name in self.kept}
        self._sizes = {name: sizes[name] for name in self.kept}
        self._round = _round_of(mixture, self._sizes)
        self._total = sum(self._round.values())
        if not self._total:
            raise GrainmixError(
                f"{mixture.file or 'mixture'}: no source gives a record. Check its exclusions, "
                "filters and max_epochs."
            )
        self._size = self._length = self._total if size is None else whole_number("size", size)
        self._runs = self._size // self._total if mixture.is_union else 0
        if mixture.is_union:
            shares = {name: Fraction(self._round[name], self._total) for name in shares}
        rest = apportion(shares, self._size - self._runs * self._total)
        self._full, self._last = Interleaving(self._round), Interleaving(rest)
        self.counts = {name: self._runs * n + rest[name] for name, n in self._round.items()}
        """How many records each source gives."""
        for name, records in self._sizes.items():
            if (cap := mixture.cap(name, records)) is not None and self.counts[name] > cap:
                raise GrainmixError(
                    f"source {quote(name)}: a blend of {self._size:,} takes {self.counts[name]:,} "
                    f"of its records, and max_epochs allows {cap:,}. Lower size, or raise the cap."
                )
        self._reader: Reader | None = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self.slice(index) if isinstance(index, slice) else self.read([index])[0]

    def read(self, indices: Sequence[int]) -> list[Record | None]:
        """Reads many elements at once, which is quicker than one by one.

        Args:
            indices: Places in the blend. As in Grain, an index past the end wraps around.
        """
        places = [int(index) % self._length for index in indices]
        wanted: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for at, place in enumerate(places):
            name, position = self._locate(place % self._size)
            wanted[name].append((at, position))
        records: list[Record | None] = [None] * len(places)
        for name, pairs in wanted.items():
            source, positions = self.sources[name], np.array([position for _, position in pairs])
            stored = self.kept[name].shuffled(positions)
            passes = positions // self._sizes[name] if source.decoder.takes_rng else None
            items = self._open().load(source, stored, passes=passes).records()
            for (at, _), index, item in zip(pairs, stored.tolist(), items, strict=True):
                if not isinstance(item, Fault):
                    real = places[at] < self._size
                    if item is not None:
                        records[at] = Record(name, index, item) if real else _padding(item)
                elif not (self._skips and item.skippable):
                    raise GrainmixError(item.message) from item.cause
        return records

    def padded_to(self, multiple: int) -> "Blend":
        """This blend followed by padding records, so that a last batch need not be dropped.

        A padding record has `is_padding`. It has the value of a real record so that batches stack,
        and if that value is a `Tokens`, no token has loss.

        Args:
            multiple: The length is rounded up to a multiple of this number.
        """
        padded = copy.copy(self)
        padded._length = self._size + -self._size % whole_number("multiple", multiple)
        return padded

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def __str__(self) -> str:
        return "Blend"

    def _locate(self, place: int) -> tuple[str, int]:
        run = min(place // self._total, self._runs)
        order = self._full if run < self._runs else self._last
        name, draw = order.draw(place - run * self._total, derive_seed(self._seed, "blend", run))
        return name, run * self._round[name] + draw

    def _open(self) -> Reader:
        if self._reader is None:
            self._reader = reader = Reader()
            weakref.finalize(self, reader.close)
        return self._reader


def _padding(value: Any) -> Record:
    if isinstance(value, Tokens):
        value = type(value)(value.ids, np.zeros(len(value), bool), value.starts)
    return Record("", -1, value)


def _round_of(mixture: Mixture, sizes: Mapping[str, int]) -> dict[str, int]:
    """The records that each source gives in one round."""
    epochs = {mixture.entries[name].max_epochs or 1 for name in sizes}
    if not mixture.is_union or (len(epochs) == 1 and min(epochs) >= 1):
        return dict(sizes)
    caps = {name: mixture.cap(name, size) for name, size in sizes.items()}
    return {name: sizes[name] if cap is None else cap for name, cap in caps.items()}


def _shares_of_records(
    shares: Mapping[str, Fraction], sources: Mapping[str, OpenSource], catalog: Catalog
) -> dict[str, Fraction]:
    """Turns shares of tokens into shares of records, by the mean length that token files tell."""
    parts, reader = {}, catalog.reader
    for name, share in shares.items():
        source = sources[name]
        if not source.is_token_file:
            raise GrainmixError(
                f"source {quote(name)}: a blend has fixed counts of records, so it cannot honour "
                '"unit": "tokens" except over token files. Remove that, or use mix() or a Loader.'
            )
        if source.selector and (kept := source.selector.kept) is not None:
            tokens = int(catalog.pools.of(source).lengths(kept).sum())
            parts[name] = share * len(kept) / max(tokens, 1)
            continue
        files = [k for k in range(len(source.files)) if k not in source.excluded_files]
        tokens = sum(reader.files.use(source.files[k], lambda file: file.ids.count) for k in files)
        parts[name] = share * sum(source.fingerprint.counts[k] for k in files) / max(tokens, 1)
    total = sum(parts.values())
    return {name: part / total for name, part in parts.items()}


def _check_is_fixed(mixture: Mixture) -> None:
    check_unmasked(mixture, "a blend")
    unfit = {
        '"schedule"': mixture.schedule,
        "a source that is a stream": any(is_stream(s.data) for s in mixture.leaves.values()),
        '"stop"': mixture.stop != "never_exhausted",
    }
    if key := next((key for key, used in unfit.items() if used), None):
        raise GrainmixError(
            f"{mixture.file or 'mixture'}: a blend has fixed counts of records, so it cannot "
            f"honour {key}. Remove that, or use mix() or a Loader."
        )
