"""Opening the sources of a run, which starts or goes on from a saved state."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from grainmix.change.handover import AllLanes
from grainmix.change.renames import find_renames
from grainmix.errors import listing, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog.checks import check_distinct, check_misses, check_tokenizers
from grainmix.sources.catalog.opening import Catalog, Errors, Sources, raise_all
from grainmix.sources.catalog.paths import excluded
from grainmix.sources.catalog.redrawn import earlier_mixture, with_other_files, with_taken_files
from grainmix.sources.catalog.source_files import AllExcluded
from grainmix.sources.select.holdouts import with_late_holdouts, with_shared_holdouts
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import digest_of
from grainmix.state.model import Run, State
from grainmix.state.selection import kept_size, part_of

Chooser = Callable[[Mapping[str, str]], Collection[str]]


def open_for_run(
    catalog: Catalog,
    names: Sequence[str],
    saved: State | None,
    kept: Mapping[str, OpenSource],
    others: AllLanes = AllLanes(),  # noqa: B008
) -> Sources:
    """Opens the sources `names`, but for those whose files are all excluded.

    Args:
        kept: Sources to take as they are, even if their lists of exclusions were edited.
    """
    mixture, reader = catalog.mixture, catalog.reader
    wanted = [name for name in names if name not in kept]
    if not wanted:
        return {name: kept[name] for name in names}
    catalog, fresh, errors = _open(catalog, wanted, saved, may_redraw=not kept)
    raise_all({name: e for name, e in errors.items() if not isinstance(e, AllExcluded)})
    sources = {name: kept.get(name) or fresh[name] for name in names if name not in errors}
    check_distinct(list(sources.values()))
    check_misses(mixture, sources)
    if any(s.decoder is not getattr(catalog.opened.get(n), "decoder", 0) for n, s in fresh.items()):
        check_tokenizers(list(sources.values()), catalog.reading.tokenizer, reader)
    return _with_holdouts(sources, catalog, saved, others)


def try_for_run(
    catalog: Catalog, names: Sequence[str], saved: State | None
) -> tuple[Sources, Errors]:
    """For commands that go on after a fault: the sources that open, and the errors of the rest."""
    catalog, sources, errors = _open(catalog, names, saved, may_redraw=True)
    return _with_holdouts(sources, catalog, saved, AllLanes()), errors


def _open(
    catalog: Catalog, names: Sequence[str], saved: State | None, may_redraw: bool
) -> tuple[Catalog, Sources, Errors]:
    """Opens the sources `names`, and returns the catalog that knows the run too."""
    if saved is None:
        return catalog, *catalog.open(names)
    anew = with_other_files(catalog, names, saved.run) if may_redraw else set()
    known = _knowing(catalog, saved.run, names, anew)
    sources, errors = known.open(names)
    # Only the stamps of the open files show that a source takes what another one had excluded.
    if may_redraw and (givers := with_taken_files(known, sources, saved.run)):
        known = _knowing(catalog, saved.run, names, anew | givers)
        sources, errors = known.open(names)
    return known, sources, errors


def _knowing(catalog: Catalog, run: Run, names: Sequence[str], anew: Collection[str]) -> Catalog:
    """`catalog` with what `run` knows of the sources `names`, but for the files of those `anew`."""
    mixture = catalog.mixture
    fixed = {n: s for n, s in run.sources.items() if has_fixed_files(run, n) and n not in anew}
    return replace(
        catalog,
        saved={name: source.fingerprint for name, source in fixed.items()},
        opened={name: source for name, source in catalog.opened.items() if name not in anew},
        in_blocks={
            name
            for name in fixed.keys() & names
            if not fixed[name].blocks and _may_begin_blocks(run, mixture, name)
        },
        accepted={n: _earlier_files(run, mixture, n) for n in names if mixture.leaves[n].exclude},
        selections={name: source.selection for name, source in run.sources.items()},
    )


def _with_holdouts(
    sources: Sources, catalog: Catalog, saved: State | None, others: AllLanes
) -> Sources:
    if saved is None:
        return with_shared_holdouts(sources)
    renames = find_renames(saved.run, sources, catalog.mixture)
    sources = with_late_holdouts(sources, saved, renames, others, catalog.reader, catalog.pools)
    return with_shared_holdouts(sources, saved.run, renames)


def _may_begin_blocks(run: Run, mixture: Mixture, name: str) -> bool:
    entry, source = mixture.leaves[name], run.sources[name]
    is_reshuffled = source.seed is None and entry.shuffle and source.fingerprint.is_compressed
    return entry.shuffle == "blocks" or bool(is_reshuffled)


def emptied(
    mixture: Mixture, names: Sequence[str], sources: Sources, step: int, tokens: int
) -> list[str]:
    """Those of the sources `names` that keep no record. Refuses to leave a step with no source."""
    full = {
        n for n, source in sources.items() if kept_size(source.fingerprint.size, source.selection)
    }
    empty = [name for name in names if name not in full]
    if not empty:
        return []
    present = dict.fromkeys(mixture.shares(step, tokens=tokens), True)
    later = [] if mixture.fixed_shares else [s.present for s in mixture.switches(step, tokens)]
    for switch in [{}, *later]:
        present |= switch
        if not any(map(present.get, full)):
            raise AllExcluded(
                f'source {listing(quote(n) for n in empty if present.get(n))}: "exclude" leaves '
                f"none of its records, and no other source has a weight{' then' * bool(switch)}. "
                "Exclude fewer, or give another source a weight."
            )
    return empty


def has_fixed_files(run: Run, name: str) -> bool:
    """Whether a source keeps to its saved files: it may have been read, or it has a holdout."""
    source = run.sources.get(name)
    return bool(source and (run.is_bound(name) or part_of(source.selection, "holdout").size))


def adoption(run: Run, mixture: Mixture, name: str) -> Chooser | None:
    """What tells which of its unread files a source adopts now, or None if it adopts none.

    Besides `"new_files": "adopt"`, a source takes the files that come before it has started, and
    those that an edit of its filter or of `exclude.files` lets in.
    """
    entry = mixture.leaves[name]
    if not (entry.path and has_fixed_files(run, name)) or entry.slice or entry.sample:
        return None
    if entry.new_files == "adopt" or not run.is_bound(name):
        return lambda files: files
    saved = run.sources[name]
    folders = {file.rpartition("/")[0] for file in saved.fingerprint.files if "=" in file}
    old_filter = part_of(saved.selection, "filter")
    is_refiltered = folders and old_filter.size and old_filter.digest != digest_of(entry.filter)
    earlier = _earlier(run).get(name)
    lifted = set(_files(earlier)) - set(_files(entry))

    def let_in(files: Mapping[str, str]) -> set[str]:
        partitions = (f for f in files if is_refiltered and f.rpartition("/")[0] not in folders)
        return excluded(earlier or entry, mixture.folder, files).union(partitions)

    return let_in if lifted or is_refiltered else None


def _earlier(run: Run) -> Mapping[str, Source]:
    """The sources of the run's last mixture, if any of them excludes something."""
    text = run.log[-1].mixture
    return earlier_mixture(text).leaves if '"exclude"' in text else {}


def _earlier_files(run: Run, mixture: Mixture, name: str) -> set[str]:
    """The files that a source excluded before this change, perhaps under another name."""
    earlier = _earlier(run)
    former = [name] if name in earlier else earlier.keys() - mixture.leaves.keys()
    return {file for other in former for file in _files(earlier[other])}


def _files(source: Source | None) -> Sequence[str]:
    return source.excluded_files if source else ()
