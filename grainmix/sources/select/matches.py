"""What a list of places or keys matches in a source. A list that misses its aim is refused."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import BadRecord, Fault
from grainmix.recipe.selection import Exclude
from grainmix.sources.catalog.named_files import NamedFiles, hint, missed
from grainmix.sources.catalog.paths import excluded, files_under, matching
from grainmix.sources.reader import Reader
from grainmix.sources.select.exclusions import RecordList, hash_of, spellings
from grainmix.sources.select.fields import Fields
from grainmix.sources.select.list_file import normalised
from grainmix.sources.select.scan import batches, is_small, judge, plain_selector
from grainmix.sources.select.selector import KEPT, Selector, key_text
from grainmix.sources.source import OpenSource
from grainmix.storage.files import FileRef

_KEYS_SAMPLED = 2048
_FORMS = {
    "a number": re.compile(r"-?[\d.]+"),
    "a place": re.compile(r"[^:]+\.[a-z_]+:\d+"),
    "a row of a table": re.compile(r".*[,;|\t].*"),
    "text": re.compile(r".*", re.DOTALL),
}


def with_lists(
    source: OpenSource,
    selector: Selector,
    folder: str | None,
    reader: Reader,
    fields: Callable[[], Fields],
) -> Selector:
    """`selector` with what each of its lists matches in the source."""
    places = (records for records in selector.lists if not records.key)
    selector = replace(selector, places=None if selector.sample else next(places, None))
    for records, exclude in zip(selector.lists, source.decoder.source.lists, strict=True):
        try:
            if records.key:
                known = fields() if records.key in selector.known else None
                own = _match_keys(source, selector, records, exclude, known, reader)
            else:
                own = _match_places(source, selector, records, exclude, folder, reader)
        except GrainmixError as error:
            who = f"source {quote(source.name)}"
            raise (
                error if str(error).startswith(who) else GrainmixError(f"{who}: {error}")
            ) from None
        selector = replace(own, note="; ".join(filter(None, [selector.note, own.note])))
    return selector


def _match_places(
    source: OpenSource,
    selector: Selector,
    records: RecordList,
    exclude: Exclude,
    folder: str | None,
    reader: Reader,
) -> Selector:
    """Adds the places that the selector does not look up by hash, and notes how many match."""
    entry, fingerprint, is_hashed = (
        source.decoder.source,
        source.fingerprint,
        records is selector.places,
    )
    counts = np.array(fingerprint.counts)
    listed, found = len(records.hashes), is_hashed * int(selector.listed(0 * counts, counts).sum())
    misses = set(selector.misses)
    if found < listed:
        paths, names = list(source.paths), fingerprint.files
        if entry.path and not exclude.shared:  # to know the files that it does not read
            paths = reader.files.retry(
                FileRef(source.name, ""), lambda: matching(entry, folder, names)
            )
        files = files_under(source.paths[0].removesuffix(names[0]), names, paths)
        named, numbers = NamedFiles(files, folder), {name: k for k, name in enumerate(names)}
        by_path, firsts, found = [selector.by_path], np.cumsum(counts) - counts, 0
        for file, highest in records.files.items():
            name, place = named.exactly(file), quote(f"{file}:{highest}".removeprefix(":"))
            what = f"no record is at {place}, so the record that is meant could be trained on"
            if (number := numbers.get(name) if name is not None else None) is not None:
                indices = records.indices_in(file)
                indices = indices[indices < counts[number]]
                found += len(indices)
                by_path += [firsts[number] + indices] * (file != name or not is_hashed)
                if highest >= counts[number]:
                    details = f"There are {counts[number]:,} records, counted from 0."
                    misses |= missed(exclude, what, details.strip)
            elif name is None and not (
                file in entry.excluded_files or excluded(entry, None, [file])
            ):
                misses |= missed(exclude, what, functools.partial(hint, file, files))
        places = np.unique(np.concatenate(by_path))
        selector = replace(selector, by_path=places[~selector.is_listed(places)])
    note = f"{found:,} of {listed:,} excluded places match"
    return replace(selector, note=note, misses=frozenset(misses))


def _match_keys(
    source: OpenSource,
    selector: Selector,
    records: RecordList,
    exclude: Exclude,
    known: Fields | None,
    reader: Reader,
) -> Selector:
    """Notes how many keys match, and adds their records if the keys are `known`.

    Of a large source whose keys are not, it only compares the form of the first keys.
    """
    entry, fingerprint = source.decoder.source, source.fingerprint
    assert records.key
    total, header = sum(fingerprint.counts), records.key.casefold()
    first = [text for text, _ in itertools.islice(records.entries(), _KEYS_SAMPLED)]
    if has_header := bool(first) and first[0].casefold() == header:
        del first[0]
    is_whole = bool(known) or is_small(source)
    form = Counter(map(_form, first)).most_common(1)[0][0] if first else ""
    hashes, example, has_form = set[int](), "", not first
    tried: Iterable[list[str]]
    if known:
        values = known.column(records.key).values.drop_null()[:_KEYS_SAMPLED].to_pylist()
        tried = [[normalised(key_text({"": value}, "")) for value in values]]
    else:
        tried = _keys(source, records, total if is_whole else min(total, _KEYS_SAMPLED), reader)
    for keys in tried:
        hashes.update(hash_of(text) for key in keys for text in spellings(key))
        example, has_form = example or "".join(keys[:1]), has_form or form in map(_form, keys)
        if has_form and not is_whole:
            break
    listed, found = len(records.hashes) - has_header, int(records.has(_array(hashes)).sum())
    if known:
        indices, found = known.listed(records)
        by_path = np.union1d(selector.by_path, indices)
        selector = replace(selector, by_path=by_path[~selector.is_listed(by_path)])
    has_unread_files = entry.excluded_files or source.partitions or entry.new_files == "adopt"
    may_match_elsewhere = has_unread_files or not is_whole
    if first and not (found or (has_form and may_match_elsewhere)):
        entry_shown = next(text for text in first if _form(text) == form)
        remedy = {
            "a place": 'Remove "key" to exclude by place.',
            "a row of a table": f"Give the column of keys the header {quote(records.key)}.",
        }.get(form, 'Correct the list or its "key".')
        what = f"the list has entries such as {quote(entry_shown)}, and no record read is listed"
        details = f"The field {quote(records.key)} has values such as {quote(example)}. {remedy}"
        selector = replace(selector, misses=selector.misses | missed(exclude, what, details.strip))
    if is_whole:
        return replace(selector, note=f"{found:,} of {listed:,} excluded keys match")
    return replace(selector, note=f"{listed:,} excluded keys, whose matches stats() counts")


def _keys(
    source: OpenSource, records: RecordList, count: int, reader: Reader
) -> Iterator[list[str]]:
    """The keys of the first `count` records, a batch at a time. Refuses a field that none has."""
    key, files, faults, read = str(records.key), plain_selector(source), list[Fault](), 0
    selector = replace(files, lists=(records,))
    lost = itertools.takewhile(source.excluded_files.__contains__, itertools.count())
    first = sum(source.fingerprint.counts[number] for number in lost)
    for some in batches(source, range(first, min(first + count, sum(source.fingerprint.counts)))):
        some, keys = some[files.by_place(some) == KEPT], []
        chunks = reader.stored(source, some, selector.columns) if len(some) else []
        for index, stored in zip(some, (r for c in chunks for r in c.records()), strict=True):
            try:
                if stored is not None and type(stored) is not Fault:
                    keys.append(normalised(key_text(selector.parse(stored), key)))
            except BadRecord:
                if not faults:
                    at = np.array([index])
                    kept = judge(source, selector, at, reader, whole=True)[1]
                    faults += source.with_places(kept, at, reader.files).faults.values()
        read += len(keys)
        yield list(filter(None, keys))
    if faults and not read:
        raise GrainmixError(faults[0].message)


def _form(text: str) -> str:
    return next(name for name, pattern in _FORMS.items() if pattern.fullmatch(text))


def _array(hashes: set[int]) -> np.ndarray:
    return np.fromiter(hashes, np.uint64, len(hashes))
