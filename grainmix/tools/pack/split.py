"""One split to pack, and the key that tells whether a packed file can be reused for it."""

import contextlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.file import RecordKind
from grainmix.formats.find import find_files, format_of_all
from grainmix.formats.table import FORMATS, Opener
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog.paths import matching
from grainmix.sources.select.exclusions import RecordList
from grainmix.state.fingerprint import digest_of
from grainmix.state.mixtures import mixture_text
from grainmix.state.settings import Settings
from grainmix.storage import fs
from grainmix.storage.stamp import Opened
from grainmix.text.chat.source_template import template_of
from grainmix.text.reading import Reading

REVISION = 3
"""Part of every key. Raise it when the same data and settings would give another file."""


@dataclass(frozen=True)
class SplitToPack:
    """What goes into one packed file. `pack` describes the fields."""

    name: str
    mixture: Mixture
    size: int | None
    reading: Reading
    settings: Settings
    """Those that cut records into rows."""
    max_bad_records: int
    """0 if no bad record may be skipped."""
    version: str | None

    def summary(self) -> dict[str, Any]:
        """Everything but the data files that decides the packed file's rows, as JSON data."""
        tokenizer = self.reading.tokenizer
        return {
            "split": self.name,
            "mixture": mixture_text(self.mixture),
            "size": self.size,
            "seed": self.reading.seed,
            "seq_len": self.settings.seq_len,
            "overflow": self.settings.overflow,
            "max_segments_per_seq": self.settings.max_segments_per_seq,
            "tokenizer": tokenizer and tokenizer.identity,
            "add_bos": self.reading.add_bos,
            "add_eos": self.reading.add_eos,
            "vocab_size": self.reading.vocab_size,
            "max_bad_records": self.max_bad_records,
            "version": self.version,
            "chat_template": tokenizer and tokenizer.chat and tokenizer.chat.identity,
            "revision": REVISION,
        }

    def files(self) -> dict[str, list[tuple[str, int, int | str]]]:
        """The path, size and version of every file that each source is read from."""
        found = {}
        for name in self.mixture.needed():
            source, folder = self.mixture.leaves[name], self.mixture.folder
            if source.chosen is not None:
                raise GrainmixError(
                    f"source {quote(name)} holds preference pairs, which take a row each and "
                    "cannot be packed. Give the source to a Loader unpacked."
                )
            try:
                paths = matching(source, folder, ()) if source.path else []
                paths += _beside(paths, source)
                paths += find_files(source.attributes, folder) if source.attributes else []
                paths += [
                    r.where for r in RecordList.of(source, folder) if isinstance(r.where, str)
                ]
                found[name] = list(map(_stamp, paths))
            except GrainmixError as error:
                raise GrainmixError(f"source {quote(name)}: {error}") from error.__cause__
        return found

    def key(self, files: Mapping[str, Any]) -> str:
        """A hash of the settings and of `files`.

        A change inside a Python object cannot be seen. So if the data, a transform or the tokenizer
        is such an object and there is no `version`, the key is new every time. The same holds if
        a store gives a file no version.
        """
        tokenizer, folder = self.reading.tokenizer, self.mixture.folder
        sources = {name: self.mixture.leaves[name] for name in files}
        opaque = any(source.data is not None or source.transform for source in sources.values())
        opaque |= tokenizer is not None and tokenizer.name is None
        opaque |= any(version == "" for found in files.values() for *_, version in found)
        salt = secrets.token_hex() if opaque and self.version is None else None
        used = (template_of(source, tokenizer, name, folder) for name, source in sources.items())
        templates = [[t.source, t.for_tools and t.for_tools.source] for t in used if t]
        return digest_of([self.summary(), files, templates, salt])


def _stamp(path: str) -> tuple[str, int, int | str]:
    try:
        stat = fs.stat(path)
    except OSError as error:
        cause = printable(error.strerror or error)
        raise GrainmixError(
            f"{printable(path)} cannot be read ({cause}). Check the path and your access."
        ) from error
    return fs.resolved(path), stat.size, stat.version


def _beside(paths: list[str], source: Source) -> list[str]:
    """The indexes and masks of token files. Packing itself reports a file that cannot be opened."""
    format = source.format or (format_of_all(paths) if paths else "")
    found = []
    for path in paths if paths and FORMATS[format].record_kind is RecordKind.TOKENS else ():
        with contextlib.suppress(GrainmixError, OSError):
            found += [part.path for part in Opened(Opener.of(format, source), path).parts[1:]]
    return found
