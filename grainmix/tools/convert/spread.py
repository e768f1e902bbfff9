"""Spreading a conversion over the workers of an executor.

Where a shard ends depends only on the input, and a shard appears whole or not at all. So a task may
run on any machine, and may run again after its worker was killed.
"""

import pickle
from concurrent.futures import Executor
from dataclasses import replace

import cloudpickle

from grainmix.errors import GrainmixError, printable
from grainmix.storage import fs
from grainmix.tools.cluster import run_all
from grainmix.tools.convert.folder import Receipt, ShardId
from grainmix.tools.convert.inputs import Advance
from grainmix.tools.convert.shards import Assignment, Sharder

_MOST_TURNS = 16
"""How many tasks may share one large file. Each reads all of it, and encodes only its own part."""

_FEW_GROUPS = 64


def spread(sharder: Sharder, executor: Executor, advance: Advance) -> None:
    """Does the work of `sharder.run`, with a task for each group of files, or part of one."""
    job = cloudpickle.dumps(  # a tokenizer may be a lambda
        replace(sharder, assignment=Assignment({}, 0, 1))
    )
    own, tasks, bad = sharder.assignment, [], 0
    for number, files in own.groups.items():
        shards = -(-sum(file.size for file in files) // sharder.shard_bytes)
        turns = max(1, min(shards, _MOST_TURNS)) if len(own.groups) < _FEW_GROUPS else 1
        for turn in range(turns):
            assignment = Assignment({number: files}, own.turn + own.turns * turn, own.turns * turns)
            tasks.append((job, assignment))
    for (_, assignment), (receipts, kept) in run_all(executor, _run, tasks):
        sharder.receipts.update(receipts)
        sharder.kept += kept
        advance(assignment.size * own.turns // assignment.turns)
        bad += sum(receipt.bad_records for receipt in receipts.values())
        if bad > sharder.max_bad_records > 0:  # with no skipping, these are from an earlier run
            raise GrainmixError(
                f"there are {bad:,} bad records so far, which is over the limit of "
                f"{sharder.max_bad_records:,}. Mend the data, or raise --max-bad-records."
            )


def _run(task: tuple[bytes, Assignment]) -> tuple[dict[ShardId, Receipt], int]:
    sharder: Sharder = replace(pickle.loads(task[0]), assignment=task[1])
    if not fs.is_folder(sharder.folder.path):
        raise GrainmixError(
            f"a worker cannot see {printable(sharder.folder.path)}. Convert into a bucket, or into "
            "a folder that every worker has mounted."
        )
    sharder.run(0, lambda amount: None)
    return sharder.receipts, sharder.kept
