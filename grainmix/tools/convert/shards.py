"""Cutting the input into shards, and writing this part's missing shards.

Where a shard ends depends only on the input and the shard size, so every run and every part
agrees on it. This process reads and writes, and workers encode the blocks in between.
"""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grainmix.formats.chunk import Chunk
from grainmix.formats.faults import check_skippable
from grainmix.formats.partitions import Partition, with_fields
from grainmix.formats.records import Fault
from grainmix.storage.threads import Threads
from grainmix.storage.workers import Workers
from grainmix.tools.convert.encode import Encoded, RecordEncoder, with_options
from grainmix.tools.convert.folder import Folder, Receipt, ShardId
from grainmix.tools.convert.inputs import Advance, Input, read_records

log = logging.getLogger("grainmix")

BLOCK_BYTES = 1 << 20
_BLOCK_RECORDS = 4096
_BAD_RECORDS_SHOWN = 5


class Block(NamedTuple):
    """Records of one file that go to one shard."""

    shard: ShardId
    file: Input
    places: list[int]
    raws: list[Any]
    last: bool = False


class Assignment(NamedTuple):
    """What one part converts: the shards `turn::turns` of each of its groups of files."""

    groups: dict[int, list[Input]]
    turn: int
    turns: int

    @classmethod
    def of(cls, inputs: Sequence[Input], shard_bytes: int, part: int, parts: int) -> "Assignment":
        """A group is a run of files that fit one shard together, or one larger file.

        Parts take whole groups. With more parts than groups, several share each group.
        """
        groups: list[list[Input]] = []
        room = -1
        for file in inputs:
            if file.size > room:
                groups.append([])
                room = shard_bytes
            groups[-1].append(file)
            room -= file.size
        turn, first = divmod(part, len(groups))
        mine = {number: groups[number] for number in range(first, len(groups), parts)}
        return cls(mine, turn, len(range(first, parts, len(groups))))

    @property
    def size(self) -> int:
        return sum(file.size for files in self.groups.values() for file in files)


@dataclass
class Sharder:
    """Reads the input files of one part, and writes the shards that are not yet finished."""

    folder: Folder
    encoder: RecordEncoder
    text_unit: str
    shard_bytes: int
    compress: bool
    max_bad_records: int
    assignment: Assignment
    partitions: Mapping[str, Partition]
    """By path, the fields that an input's folders give its records."""
    receipts: dict[ShardId, Receipt] = field(default_factory=dict)
    """The receipts of this part's finished shards."""
    kept: int = 0
    """How many of those shards an earlier run made."""
    _bad_records: int = 0  # in the shard being made

    def run(self, workers: int, advance: Advance) -> None:
        groups = self.assignment.groups
        blocks = (b for g, files in groups.items() for b in self._blocks(g, files, advance))
        pool, threads = Workers(workers), Threads(workers, "grainmix-convert")
        try:
            encoded = self._encoded(blocks, pool, threads)
            for shard, pairs in itertools.groupby(encoded, lambda pair: pair[0].shard):
                self._make(shard, pairs)
        finally:
            pool.close()
            threads.close()

    def _is_wanted(self, shard: ShardId) -> bool:
        """Whether this run must make the shard. A shard that is finished is counted as kept."""
        if shard.number % self.assignment.turns != self.assignment.turn:
            return False
        if receipt := self.folder.receipt(shard):
            self.receipts[shard] = receipt
            self.kept += receipt.records > 0
        return receipt is None

    def _blocks(self, group: int, files: Sequence[Input], advance: Advance) -> Iterator[Block]:
        if finished := self.folder.finished(group):
            for shard in finished:
                self._is_wanted(shard)
            advance(sum(file.size for file in files))
            return
        shard, room = ShardId(group, 0), self.shard_bytes
        wanted, keys = self._is_wanted(shard), self.encoder.source
        for file in files:
            block, held = Block(shard, file, [], []), 0
            for place, raw, size in read_records(file, self.text_unit, advance, keys):
                if room <= 0 or held >= BLOCK_BYTES or len(block.raws) >= _BLOCK_RECORDS:
                    if wanted:
                        yield block
                    if room <= 0:
                        shard, room = ShardId(group, shard.number + 1), self.shard_bytes
                        wanted = self._is_wanted(shard)
                    block, held = Block(shard, file, [], []), 0
                room -= size + 1
                if wanted:
                    held += size
                    block.places.append(place)
                    block.raws.append(raw)
            if wanted:
                yield block._replace(last=file is files[-1])

    def _encoded(
        self, blocks: Iterator[Block], pool: Workers, threads: Threads
    ) -> Iterator[tuple[Block, Encoded]]:
        """Encodes blocks in order, with two in flight for each worker."""
        coming: deque[tuple[Block, Future[Encoded]]] = deque()
        for block in blocks:
            partition = self.partitions.get(block.file.path, {})
            raws = with_fields(Chunk.of_values(block.raws), partition, None).records()
            task = (RecordEncoder.encode, self.encoder, block.file.format, raws)
            if not pool.count:
                yield block, self.encoder.encode(*task[2:])
                continue
            coming.append((block, threads.submit(pool.call, "convert", *task)))
            if len(coming) > 2 * pool.count:
                done, future = coming.popleft()
                yield done, future.result()
        for done, future in coming:
            yield done, future.result()

    def _make(self, shard: ShardId, pairs: Iterable[tuple[Block, Encoded]]) -> None:
        receipt = Receipt(0, 0, 0)

        def records() -> Iterator[bytes]:
            nonlocal receipt
            for block, encoded in pairs:
                sound = [record for record in encoded.records if isinstance(record, bytes)]
                if bad := len(block.raws) - len(sound):
                    self._skip(block, encoded)
                receipt = Receipt(
                    receipt.records + len(sound),
                    receipt.tokens + encoded.tokens,
                    receipt.bad_records + bad,
                    last=block.last,
                )
                yield from sound

        size = self.folder.write(shard, records(), self.compress)
        self.receipts[shard] = receipt._replace(size=size)
        self.folder.write_receipt(shard, self.receipts[shard])
        self._bad_records = 0

    def _skip(self, block: Block, encoded: Encoded) -> None:
        before = sum(r.bad_records for shard, r in self.receipts.items() if shard < block.shard)
        for place, fault in zip(block.places, encoded.records, strict=True):
            if not isinstance(fault, Fault):
                continue
            cause = with_options(fault.message)
            fault = fault._replace(message=f"{block.file.where(place)}: {cause}")
            check_skippable(fault, before + self._bad_records, self.max_bad_records, "", cli=True)
            self._bad_records += 1
            if before + self._bad_records <= _BAD_RECORDS_SHOWN:
                log.warning("skipped %s", fault.message)
