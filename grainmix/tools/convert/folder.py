"""The output folder: its shards, and the notes that let a later run trust them.

part-00000-00000.array_record   shard 0 of the first group of input files
.convert/plan.json              the inputs and options that every shard here comes from
.convert/00000-00000.json       a receipt, written once that shard is in place
.convert/unfinished             there until all shards are, so that no source reads only some
"""

import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from array_record.python.array_record_module import ArrayRecordWriter

from grainmix.engine.catalog import CONVERSION_PLAN, UNFINISHED
from grainmix.errors import GrainmixError, listing, printable
from grainmix.storage.fs import atomic, locked

PATTERN = "part-*.array_record"
_OURS = re.compile(r"part-\d{5,}-\d{5,}\.array_record")


class ShardId(NamedTuple):
    group: int
    number: int

    def __str__(self) -> str:
        return f"{self.group:05}-{self.number:05}"


class Receipt(NamedTuple):
    records: int
    tokens: int
    bad_records: int
    size: int = 0
    last: bool = False
    """Whether it ends its group."""


class Folder:
    def __init__(self, path: Path, plan: dict[str, Any], overwrite: bool) -> None:
        """Claims the folder for `plan`. Any number of processes may, with the same plan."""
        self.path = path
        self._notes = path / ".convert"
        self._plan_path = path / CONVERSION_PLAN
        self._plan = json.loads(json.dumps(plan))
        shards = sorted(file.name for file in path.glob("*.array_record*"))
        known = self._plan_path.exists()
        if foreign := [name for name in shards if not (known and _OURS.fullmatch(name))]:
            raise GrainmixError(
                f"{printable(path)} already holds other ArrayRecord files ({listing(foreign, 3)}). "
                "Convert into a folder of its own."
            )
        self._notes.mkdir(parents=True, exist_ok=True)
        with locked(self._plan_path):
            if (saved := _read(self._plan_path)) != self._plan:
                self._replace_plan(saved, overwrite)

    def shard_path(self, shard: ShardId) -> Path:
        return self.path / f"part-{shard}.array_record"

    def receipt(self, shard: ShardId) -> Receipt | None:
        """None unless the shard is finished and still as it was written."""
        try:
            receipt = Receipt(**_read(self._notes / f"{shard}.json"))
            sound = not receipt.records or self.shard_path(shard).stat().st_size == receipt.size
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
        path = self.shard_path(shard)
        staged = self._notes / f"{shard}.shard"  # so that drafts and locks stay out of sight
        with locked(staged):
            with atomic(staged) as draft:
                try:
                    _write(draft, itertools.chain([first], records), compress)
                except RuntimeError as error:
                    raise OSError(error) from error
            if _read(self._plan_path) != self._plan:
                raise GrainmixError(
                    f"another conversion has taken over {printable(self.path)}. Give every part "
                    "the same inputs and options, or each conversion a folder of its own."
                )
            return staged.replace(path).stat().st_size

    def sign(self, shard: ShardId, receipt: Receipt) -> None:
        path = self._notes / f"{shard}.json"
        with locked(path), atomic(path) as draft:
            draft.write_text(json.dumps(receipt._asdict()))

    def release(self, groups: Iterable[int]) -> None:
        """Lets sources read the folder, if this was the last part to finish."""
        if all(map(self.finished, groups)):
            (self.path / UNFINISHED).unlink(missing_ok=True)

    def _replace_plan(self, saved: dict[str, Any], overwrite: bool) -> None:
        shards = list(self.path.glob(PATTERN))
        if shards and not overwrite:
            changed = [key for key, value in self._plan.items() if saved.get(key) != value]
            raise GrainmixError(
                f"{printable(self.path)} holds shards of another conversion, which differs in: "
                f"{listing(changed)}. Use another folder, or --overwrite to delete them."
            )
        (self.path / UNFINISHED).touch()
        for stale in (*self._notes.glob("[0-9]*.json"), *shards):
            stale.unlink()
        with atomic(self._plan_path) as draft:
            draft.write_text(json.dumps(self._plan, indent=1))


def _write(path: Path, records: Iterable[bytes], compress: bool) -> None:
    options = "group_size:1," + ("zstd:3" if compress else "uncompressed")
    writer = ArrayRecordWriter(str(path), options)
    try:
        for record in records:
            writer.write(record)
    finally:
        writer.close()


def _read(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
