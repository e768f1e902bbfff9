"""What is to be packed: the splits, the settings, and the key that they and the files make."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grainmix.engine.exclusions import Listing
from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.find import find_files
from grainmix.recipe.mixture import Mixture
from grainmix.state.fingerprint import digest_of
from grainmix.state.mixtures import mixture_text
from grainmix.storage import fs
from grainmix.text.answers import template_source
from grainmix.text.tokenizer import Tokenizer
from grainmix.text.transform import Transforms

REVISION = 2
"""Part of every key. Raise it when the same request would give another file."""


@dataclass(frozen=True)
class Request:
    """One split. See `pack` for the fields."""

    split: str
    mixture: Mixture
    size: int | None
    seed: int
    seq_len: int
    overflow: str
    max_segments_per_seq: int | None
    tokenizer: Tokenizer | None
    add_bos: bool
    add_eos: bool
    max_bad_records: int
    """0 if none may be skipped."""
    version: str | None
    transforms: Transforms

    def settings(self) -> dict[str, Any]:
        """All but the files, as JSON data."""
        tokenizer = self.tokenizer
        return {
            **{key: value for key, value in vars(self).items() if key != "transforms"},
            "mixture": mixture_text(self.mixture),
            "tokenizer": tokenizer and tokenizer.identity,
            "chat_template": tokenizer and tokenizer.chat and tokenizer.chat.identity,
            "revision": REVISION,
        }

    def files(self) -> dict[str, list[tuple[str, int, int | str]]]:
        """For each source, the path, size and version of its files and its list. None is opened."""
        found = {}
        for name in self.mixture.needed():
            if self.mixture.leaves[name].chosen is not None:
                raise GrainmixError(
                    f"source {quote(name)} holds preference pairs, which take a row each and "
                    "cannot be packed. Give it to a Loader as it is."
                )
            try:
                paths = find_files(self.mixture.leaves[name].path or (), self.mixture.folder)
                listed = Listing.of(self.mixture.leaves[name], self.mixture.folder)
                paths += [listed.where] if listed and isinstance(listed.where, str) else []
                found[name] = list(map(_stamp, paths))
            except GrainmixError as error:
                raise GrainmixError(f"source {quote(name)}: {error}") from error.__cause__
        return found

    def key(self, files: Mapping[str, Any]) -> str:
        """A change inside a Python object cannot be seen, so without `version` it is assumed."""
        sources = (self.mixture.leaves[name] for name in files)
        opaque = any(source.data is not None or source.transform for source in sources)
        opaque |= self.tokenizer is not None and self.tokenizer.name is None
        salt = secrets.token_hex() if opaque and self.version is None else None
        given = (self.mixture.leaves[name].chat_template for name in files)
        templates = [template_source(text, self.mixture.folder) for text in given if text]
        return digest_of([self.settings(), files, templates, salt])


def _stamp(path: str) -> tuple[str, int, int | str]:
    try:
        return fs.resolved(path), *fs.stat(path)
    except OSError as error:
        cause = printable(error.strerror or error)
        raise GrainmixError(
            f"{printable(path)} cannot be read ({cause}). Check the path and your access."
        ) from error
