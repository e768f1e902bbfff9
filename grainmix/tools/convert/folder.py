"""The output folder: its shards, and the notes that let a later run trust them.

part-00000-00000.array_record   shard 0 of the first group of input files
.convert/plan.json              the inputs and options that every shard here comes from
.convert/00000-00000.json       a receipt, written once that shard is in place
.convert/unfinished             blocks sources from reading the folder until all shards exist
"""

import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from array_record.python.array_record_module import ArrayRecordWriter

from grainmix.errors import GrainmixError, listing, printable
from grainmix.sources.catalog.paths import CONVERSION_PLAN, UNFINISHED
from grainmix.storage import fs

PATTERN = "part-*.array_record"
_OURS = re.compile(r"part-\d{5,}-\d{5,}\.array_record")


class ShardId(NamedTuple):
    """A shard's group of input files, and its number within the group."""

    group: int
    number: int

    def __str__(self) -> str:
        return f"{self.group:05}-{self.number:05}"


class Receipt(NamedTuple):
    """What a finished shard holds."""

    records: int
    tokens: int
    bad_records: int
    size: int = 0
    last: bool = False
    """Whether the shard is the last of its group."""


class Folder:
    """A conversion's output, on a disk or in a bucket."""

    def __init__(self, path: str, plan: dict[str, Any], overwrite: bool) -> None:
        """Claims the folder for `plan`. Many processes may claim it with the same plan."""
        self.path = path
        self._plan_path = f"{path}/{CONVERSION_PLAN}"
        self._plan = json.loads(json.dumps(plan))
        shards = [name for name in _names(path) if ".array_record" in name]
        known = fs.exists(self._plan_path)
        if foreign := [name for name in shards if not (known and _OURS.fullmatch(name))]:
            raise GrainmixError(
                f"{printable(path)} already holds other ArrayRecord files ({listing(foreign, 3)}). "
                "Convert into a folder of its own."
            )
        with fs.exclusive(self._plan_path):
            self._claim(overwrite)

    def shard_path(self, shard: ShardId) -> str:
        return f"{self.path}/part-{shard}.array_record"

    def receipt(self, shard: ShardId) -> Receipt | None:
        """None unless the shard is finished and still as it was written."""
        try:
            receipt = Receipt(**_read(self._note(f"{shard}.json")))
            sound = not receipt.records or fs.stat(self.shard_path(shard)).size == receipt.size
        except (TypeError, FileNotFoundError):
            return None
        return receipt if sound else None

    def finished(self, group: int) -> dict[ShardId, Receipt] | None:
        """The receipts of a group, if all of its shards are finished."""
        receipts = {}
        for number in itertools.count():
            if (receipt := self.receipt(ShardId(group, number))) is None:
                return None
            receipts[ShardId(group, number)] = receipt
            if receipt.last:
                break
        return receipts

    def write(self, shard: ShardId, records: Iterable[bytes], compress: bool) -> int:
        """Writes a shard whole or not at all, and gives its size. No records make no file."""
        records = iter(records)
        if (first := next(records, None)) is None:
            return 0
        staged = self._note(f"{shard}.shard")  # so that drafts and locks stay out of sight
        with fs.exclusive(staged), fs.replacing(self.shard_path(shard), staged) as draft:
            try:
                _write(draft, itertools.chain([first], records), compress)
            except RuntimeError as error:
                raise OSError(error) from error
            if _read(self._plan_path) != self._plan:
                raise GrainmixError(
                    f"another conversion has taken over {printable(self.path)}. Give every part "
                    "the same inputs and options, or each conversion a folder of its own."
                )
            return draft.stat().st_size

    def write_receipt(self, shard: ShardId, receipt: Receipt) -> None:
        with fs.exclusive(path := self._note(f"{shard}.json")):
            fs.write_bytes(path, json.dumps(receipt._asdict()).encode())

    def mark_finished(self, groups: Iterable[int]) -> None:
        """Lets sources read the folder, if this was the last part to finish."""
        if all(map(self.finished, groups)):
            fs.remove(f"{self.path}/{UNFINISHED}")

    def _note(self, name: str) -> str:
        return f"{self.path}/.convert/{name}"

    def _claim(self, overwrite: bool) -> None:
        """Lists shards before reading the plan, so another part's new shards never look stale."""
        shards = [f"{self.path}/{name}" for name in _names(self.path) if _OURS.fullmatch(name)]
        receipts = [self._note(name) for name in _names(self._note("")) if name[0].isdigit()]
        if (saved := _read(self._plan_path)) == self._plan:
            return
        if shards and not overwrite:
            changed = [key for key, value in self._plan.items() if saved.get(key) != value]
            raise GrainmixError(
                f"{printable(self.path)} holds shards of another conversion, which differs in: "
                f"{listing(changed)}. Use another folder, or --overwrite to delete them."
            )
        fs.write_bytes(f"{self.path}/{UNFINISHED}", b"")
        for stale in (*receipts, *shards):
            fs.remove(stale)
        fs.write_bytes(self._plan_path, json.dumps(self._plan, indent=1).encode())


def _names(folder: str) -> list[str]:
    try:
        return fs.names(folder)
    except FileNotFoundError:
        return []


def _write(path: Path, records: Iterable[bytes], compress: bool) -> None:
    options = "group_size:1," + ("zstd:3" if compress else "uncompressed")
    writer = ArrayRecordWriter(str(path), options)
    try:
        for record in records:
            writer.write(record)
    finally:
        writer.close()


def _read(path: str) -> dict[str, Any]:
    try:
        value = json.loads(fs.read_bytes(path))
    except (FileNotFoundError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
