"""How large sources are: counted from their files, sampled, or as declared."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from grainmix.change.planner import is_guarded
from grainmix.engine.overflow import too_long, unbroken
from grainmix.errors import GrainmixError, listing, quote
from grainmix.formats.chunk import Int64s
from grainmix.formats.records import Fault, Ids, Pair, Tokens
from grainmix.loader.survey import Survey
from grainmix.progress import progress
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.for_run import try_for_run
from grainmix.sources.catalog.opening import Catalog
from grainmix.sources.catalog.source_files import AllExcluded
from grainmix.sources.reader import Reader
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.scan import batches, own_batches
from grainmix.sources.source import OpenSource
from grainmix.state.model import State
from grainmix.state.selection import kept_size
from grainmix.state.settings import Settings
from grainmix.text.reading import Reading
from grainmix.text.tokenizers.builtin import ByteTokenizer

SAMPLE = 4096
"""The default limit on the records sampled from one source."""

PRECISION = 0.0025
"""The standard error to which the length of a run is measured."""

_ROUNDS = 3
_NONE = np.zeros(0, np.int64)
_LEAST_SAMPLE = 32
_SAMPLES_IN_ALL = 100_000
_TOKENS_PER_SAMPLE = 1024  # sources of long records give fewer of them
_CHUNK_BYTES = 2 << 20
_FAULTS_SHOWN = 3
_KINDS_SHOWN = 20
_PARTICULARS = re.compile(r"""^.*?\d: |".*?"|'.*?'|[\d,]+""")  # the place, names and numbers


@dataclass(frozen=True)
class Lengths:
    """The tokens in each of the records that were read, as a histogram."""

    values: NDArray[np.int64]
    counts: NDArray[np.int64]
    faults: tuple[str, ...] = ()
    """The first few error messages of each kind, from the `bad` records."""
    bad: int = 0
    excluded: int = 0
    filtered: int = 0
    """The records that are left out are in the histogram with length 0."""
    unbroken: int = 0
    """The longest answer, with its prompt unless it is of a preference pair."""
    prompt: int = 0
    """The longest prompt of a preference pair."""

    @property
    def read(self) -> int:
        return int(self.counts.sum())

    def mean(self, of: NDArray[np.int64] | None = None) -> float:
        """The mean length, or that of a figure given for each of `values`."""
        return float((self.values if of is None else of) @ self.counts) / max(self.read, 1)


@dataclass(frozen=True)
class Size:
    """One source's size, as declared and as measured. Unknown values are None."""

    declared: int | None
    records: int | None = None
    opened: OpenSource | None = None
    lengths: Lengths | None = None

    @property
    def tokens(self) -> float:
        return self.measured if self.declared is None else self.declared

    @property
    def measured(self) -> float:
        assert self.lengths is not None
        assert self.records is not None
        return self.lengths.mean() * self.records

    @property
    def kept(self) -> int | None:
        """The records that count towards the source's share where it has no weight."""
        source = self.opened
        return kept_size(source.fingerprint.size, source.selection) if source else self.records

    @property
    def left_out(self) -> dict[str, int]:
        """How many of all records are excluded and filtered, scaled up from those read."""
        lengths = self.lengths or Lengths(_NONE, _NONE)
        scale = (self.records or 0) / max(lengths.read + lengths.bad, 1)
        return {
            "excluded_records": round(lengths.excluded * scale),
            "filtered_records": round(lengths.filtered * scale),
        }

    def check_fits(self, settings: Settings) -> None:
        """Refuses a source as a run would, if a record that was read may not be cut and is long."""
        source, lengths, prompt = self.opened, self.lengths, settings.max_prompt_length or 0
        if not (source and lengths and settings.seq_len):
            return
        is_long = lengths.unbroken > settings.seq_len - prompt
        is_long |= lengths.prompt > (prompt or settings.seq_len)
        if is_long and is_guarded(source.decoder.source, settings):
            raise too_long(f"a record of source {quote(source.name)}", lengths.unbroken, settings)

    @property
    def is_estimate(self) -> bool:
        return self.declared is None and self.is_sampled

    @property
    def is_sampled(self) -> bool:
        return bool(self.lengths and self.lengths.read + self.lengths.bad != self.records)

    @property
    def error(self) -> float:
        """The standard error of `measured`, relative to that figure."""
        if not (self.lengths and self.records and self.is_sampled and self.lengths.mean()):
            return 0.0
        mean, read = self.lengths.mean(), self.lengths.read
        variance = max(0.0, self.lengths.mean(self.lengths.values**2) - mean**2)
        return math.sqrt(variance / read * (1 - read / self.records)) / mean


class Fallback(ByteTokenizer):
    """The byte tokenizer for commands without --tokenizer. `used` tells if any text was read."""

    used = False

    def encode(self, texts: list[str]) -> list[Ids]:
        self.used = True
        return super().encode(texts)

    def encode_chat(self, texts: list[str]) -> list[Ids]:
        self.used = True
        return super().encode_chat(texts)


def reading_warnings(reading: Reading) -> list[str]:
    if isinstance(reading.tokenizer, Fallback) and reading.tokenizer.used:
        return ["text is counted in bytes. Give --tokenizer to count it in your tokens."]
    return []


def survey(
    mixture: Mixture,
    names: Sequence[str],
    reading: Reading,
    sample: int | None = None,
    saved: State | None = None,
    counts_lengths: bool = False,
) -> tuple[dict[str, Size], dict[str, str]]:
    """Opens the sources `names` as a loader would, and reads `sample` records of each.

    Returns the sizes, and the errors of the sources that could not be opened. A source whose
    files are all excluded is in neither. With `counts_lengths`, token files that are selected from
    by their fields give the lengths of all of their documents.
    """
    most = max(_LEAST_SAMPLE, min(SAMPLE, _SAMPLES_IN_ALL // max(len(names), 1)))
    enough = most * _TOKENS_PER_SAMPLE if sample is None else math.inf
    most = most if sample is None else sample

    sizes = {}
    with Reader() as reader:
        adopted = Survey.of_host(saved, mixture, reader, lists=False).adopted if saved else {}
        catalog = Catalog(mixture, reading, reader, adopted=adopted)
        sources, failures = try_for_run(catalog, names, saved)
        counts = {name: source.size for name, source in sources.items()}
        with progress("Reading records", sum(min(n, most) for n in counts.values())) as advance:
            for name, source in sources.items():
                try:
                    lengths = _read(source, reader, min(counts[name], most), enough, advance)
                    if counts_lengths and source.has_lengths and not lengths.bad:
                        lengths = _counted(lengths, source, catalog.pools)
                    sizes[name] = Size(mixture.leaves[name].tokens, counts[name], source, lengths)
                except GrainmixError as error:
                    failures[name] = error
    faulty = (name for name in names if name in failures)
    return sizes, {n: str(failures[n]) for n in faulty if not isinstance(failures[n], AllExcluded)}


def _counted(sampled: Lengths, source: OpenSource, pools: Pools) -> Lengths:
    selector = source.selector
    if not (selector and (selector.known or selector.tokens)):
        return sampled
    lengths = pools.of(source).lengths(selector.all_kept())
    values, counts = np.unique(np.append(0, lengths), return_counts=True)
    counts[0] += source.size - len(lengths) - 1
    excluded, filtered = (selector.left_out[why] for why in ("excluded", "filtered"))
    values, counts = values[counts > 0], counts[counts > 0]
    return replace(sampled, values=values, counts=counts, excluded=excluded, filtered=filtered)


def refined(sizes: Mapping[str, Size], parts: Mapping[str, float]) -> dict[str, Size]:
    """Reads more of each sampled source, so that a sum of their sizes is known to `PRECISION`.

    Args:
        parts: Each source's part in that sum.
    """
    sizes = dict(sizes)
    with Reader() as reader:
        for name, size in sizes.items():
            for _ in range(_ROUNDS):  # a larger sample may show a longer tail
                excess = size.error**2 * parts[name] / PRECISION**2
                if not (size.opened and size.lengths and size.is_estimate and excess > 1):
                    break
                count = min(size.opened.size, math.ceil(1.2 * excess * size.lengths.read))
                with progress(f"Reading records of {name}", count) as advance:
                    lengths = _read(size.opened, reader, count, math.inf, advance)
                sizes[name] = size = replace(size, lengths=lengths)
    return sizes


def sampled_batches(source: OpenSource, most: int | None) -> Iterator[Int64s]:
    """Up to `most` records at random. Those that are known to be left out are not among them."""
    if source.selector and (kept := source.selector.kept) is not None:
        return batches(source, kept, most, _CHUNK_BYTES)
    return own_batches(source, source.sample, most, _CHUNK_BYTES)


def _read(
    source: OpenSource, reader: Reader, count: int, enough: float, advance: Callable[[int], None]
) -> Lengths:
    """Reads `count` records from all over the source, or fewer once it has `enough` tokens."""
    in_order = count == source.size and enough == math.inf
    histogram: dict[int, int] = {}
    faults: dict[str, list[str]] = {}
    omitted = Counter[str]()
    done = tokens = bad = longest = prompt = 0
    kept = source.selector.kept if source.selector else None
    for indices in sampled_batches(source, None if in_order else count):
        for record in reader.load(source, indices).records():
            if type(record) is Fault and record.omitted:
                omitted[record.skip.name.lower()] += 1
                histogram[0] = histogram.get(0, 0) + 1
            elif type(record) is Fault:
                bad += 1
                kind = _PARTICULARS.sub("", record.message)
                if kind in faults or len(faults) < _KINDS_SHOWN:
                    alike = faults.setdefault(kind, [])
                    alike += [record.message][: _FAULTS_SHOWN - len(alike)]
            else:
                length = len(record)
                histogram[length] = histogram.get(length, 0) + 1
                tokens += length
                if isinstance(record, Pair):
                    prompt = max(prompt, len(record.prompt))
                    longest = max(longest, len(record.chosen), len(record.rejected))
                elif source.decoder.source.has_answers:
                    longest = max(longest, length)
                elif isinstance(record, Tokens):
                    longest = max(longest, unbroken(record.loss, record.starts))
        done += len(indices)
        advance(len(indices))
        if tokens >= enough:
            break
    advance(count - done)
    if source.selector and kept is not None:  # the others count in proportion, unread
        part = done / len(kept) if len(kept) else 1
        omitted.update({why: round(n * part) for why, n in source.selector.left_out.items()})
        histogram[0] = histogram.get(0, 0) + omitted.total()
    values, counts = np.array(sorted(histogram.items()), np.int64).reshape(-1, 2).T
    shown = tuple(itertools.chain(*faults.values()))
    return Lengths(values, counts, shown, bad, unbroken=longest, prompt=prompt, **omitted)


def sizes_for_planning(
    mixture: Mixture,
    names: Sequence[str],
    reading: Reading,
    sample: int | None = None,
    saved: State | None = None,
    by_records: bool | None = None,
) -> tuple[dict[str, Size], list[str]]:
    """The sizes of the sources `names`, and warnings.

    A source that declares "tokens" needs no files. Its files are tried only if the weights count
    records, since "tokens" does not give the number of records.
    """
    if by_records is None:
        by_records = not mixture.counts_tokens
    declared = {n: t for n in names if (t := mixture.leaves[n].tokens) is not None}
    if empty := [name for name, tokens in declared.items() if not tokens]:
        raise GrainmixError(
            f'source {quote(empty[0])} declares 0 "tokens". Give its size, or weight 0.'
        )
    with_files = [n for n in names if n not in declared or (by_records and mixture.leaves[n].path)]
    found, errors = survey(mixture, with_files, reading, sample, saved, counts_lengths=True)
    problems = [message for name, message in errors.items() if name not in declared]
    warnings = []
    for name, size in found.items():
        assert size.lengths is not None
        if size.kept and not size.lengths.mean() and name not in declared:
            remedy = "Raise --sample" if any(size.left_out.values()) else "Check its field"
            nothing = f"source {quote(name)}: the records read hold no tokens. {remedy}."
            problems.append(next(iter(size.lengths.faults), nothing))
        elif size.lengths.bad:
            warnings.append(name)
    if not (found or declared or problems):
        problems = ["every file of every source is excluded. Exclude fewer."]
    if problems:
        more = [f"... and {len(problems) - 20:,} more."] * (len(problems) > 20)
        raise GrainmixError("\n".join(problems[:20] + more))
    counted = {n: s.fingerprint.size for n, s in saved.run.sources.items()} if saved else {}
    sizes = {
        n: found.get(n) or Size(declared[n], counted.get(n))
        for n in names
        if n in found or n in declared
    }
    bad = [f"{listing(warnings)}: some records are bad. Run `grainmix check`."] * bool(warnings)
    return sizes, bad + reading_warnings(reading)
