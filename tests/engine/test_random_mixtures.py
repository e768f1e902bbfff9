"""Random mixtures deliver each token once a pass with its own target, and resume exactly.

What is owed is worked out here one token at a time, with no knowledge of how lanes draw and pack.
"""

import itertools
import math
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grainmix
from tests.order.model import derive_seed, index_at
from tests.support import plain, resumed, take

OVERFLOWS = ("split", "truncate", "drop")
SEEDS = st.integers(0, 2**32)
FILTERED_OUT = [None, grainmix.Tokens(np.zeros(0, np.int32))]
by_unit = pytest.mark.parametrize("unit", ["records", "tokens"])


class Record(NamedTuple):
    ids: list[int]
    loss: list[bool]
    starts: tuple[int, ...] = ()  # where each document after the first begins

    def masked_lengths(self):
        spans = itertools.pairwise([0, *self.starts, len(self.ids)])
        return [stop - first for first, stop in spans if not all(self.loss[first + 1 : stop])]

    def cells(self, rule, seq_len):
        """Each token that is delivered, with its target and whether the target carries loss."""
        ids, loss, starts = self
        kept = len(ids)
        if kept > seq_len and rule != "split":
            kept = seq_len * (rule == "truncate" and any(loss[1:seq_len]))
        for at in range(kept):
            follows = at + 1 < len(ids) and at + 1 not in starts
            yield (ids[at], ids[at + 1], loss[at + 1]) if follows else (ids[at], 0, False)


def usable_record(rng, ids):
    """A record as it is stored, and as the model sees it."""
    loss = [True] * len(ids)
    if not ids or rng.random() < 0.6:
        return rng.choice([ids, np.array(ids, np.int32)]), Record(ids, loss)
    starts = tuple(sorted(rng.sample(range(1, len(ids)), min(rng.randrange(4), len(ids) - 1))))
    mask = None
    if rng.random() < 0.7:
        prompt = rng.randint(0, len(ids))
        loss = [at >= prompt and rng.random() < 0.8 for at in range(len(ids))]
        loss[0] = rng.random() < 0.3  # the first token is never a target, whatever its mask
        mask = np.array(loss)
    return grainmix.Tokens(np.array(ids, np.int32), mask, starts), Record(ids, loss, starts)


def random_mixture(rng, unit, typical, unusable, overflows=()):
    """A finite mixture whose records have about `typical` tokens, and its sources' records."""
    tokens, entries, records = itertools.count(1), {}, {}
    for name in rng.sample("abcdefgh", rng.randint(1, 5)):
        pairs = [usable_record(rng, [next(tokens)])]  # so that every source can give something
        mean, holes = typical * rng.choice([0.1, 0.4, 1, 2]), rng.choice([0, 0.1, 0.7])
        for _ in range(rng.choice([0, 3, 20, 60])):
            length = rng.choice(
                [int(rng.expovariate(1 / mean)) + 1] * 9 + [0, typical, typical + 1]
            )
            is_hole = rng.random() < holes
            pairs.append(
                (rng.choice(unusable), None)
                if is_hole
                else usable_record(rng, take(tokens, length))
            )
        stored, records[name] = map(list, zip(*pairs, strict=True))
        entries[name] = {
            "data": stored,
            "weight": rng.choice([1, 1, 2, 3, 7, 40]),
            "max_epochs": rng.choice([1, 1, 1.5, 2]),
            "overflow": rng.choice([None, None, None, *overflows]),
            "shuffle": rng.random() < 0.8,
        }
    return {"sources": entries, "unit": unit}, records


def owed_indices(mixture, name, seed):
    """The index of the record at each position of a source."""
    source = mixture["sources"][name]
    size, own = (
        len(source["data"]),
        derive_seed(seed, "source", name) if source["shuffle"] else None,
    )
    return [index_at(at, size, own) for at in range(math.floor(source["max_epochs"] * size))]


def all_with_a_resume(dataset, rng):
    """Every element, after checking that a resume at a random step gives the same."""
    with iter(dataset) as first:
        elements = take(first, rng.randrange(12))
        state, rest = first.get_state(), list(first)
    with resumed(dataset, state) as second:
        assert plain(list(second)) == plain(rest)
    return elements + rest


@by_unit
@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
@settings(max_examples=20)
@given(seed=SEEDS)
def test_a_loader_delivers_what_it_owes(packing, unit, seed):
    rng = random.Random(seed)
    seq_len, overflow = rng.choice([2, 5, 16, 16, 64, 200]), rng.choice(OVERFLOWS)
    mixture, records = random_mixture(rng, unit, seq_len, [None, [0.5]], OVERFLOWS)
    owed, most_segments, lanes = Counter(), rng.choice([None, None, 1, 3]), rng.randint(1, 3)
    for name, source in mixture["sources"].items():
        lengths = [n for record in records[name] if record for n in record.masked_lengths()]
        if overflow == "split" and max(lengths, default=0) > seq_len:  # it would be refused
            source["overflow"] = source["overflow"] or "split"
        for index in owed_indices(mixture, name, seed):
            if record := records[name][index]:
                owed.update(record.cells(source["overflow"] or overflow, seq_len))
    loader = grainmix.Loader(
        mixture,
        global_batch_size=rng.randint(2, 6) * lanes,
        seq_len=seq_len,
        lanes=lanes,
        seed=seed,
        packing=packing,
        overflow=overflow,
        max_segments_per_seq=most_segments,
        balance_steps=rng.choice([None, None, 3]),
        on_bad_record="skip",
        prefetch=rng.choice([0, 2]),
    )
    found, cut_before = Counter(), Counter()
    for batch in all_with_a_resume(loader, rng):
        segments, targets = batch["inputs_segmentation"], batch["targets"]
        real, is_last = segments > 0, np.diff(segments, append=0) != 0
        columns = (batch["inputs"], targets, batch["targets_segmentation"] > 0)
        found.update(zip(*(column[real].tolist() for column in columns), strict=True))
        cut_before.update((token, 0, False) for token in targets[real & is_last].tolist())
        assert segments.max() <= (most_segments or seq_len)
        is_first = np.diff(segments, prepend=0) != 0
        assert ((batch["inputs_position"] == 0) == is_first)[real].all()
    assert not found - owed
    assert not owed - found - cut_before  # a record's last token may come only as a target


@by_unit
@settings(max_examples=20)
@given(seed=SEEDS)
def test_mix_gives_each_source_in_its_own_order(unit, seed):
    rng = random.Random(seed)
    mixture, records = random_mixture(rng, unit, rng.choice([10, 100, 300]), FILTERED_OUT)
    hosts = rng.randint(1, 3)
    host = rng.randrange(hosts)
    found = all_with_a_resume(
        grainmix.mix(mixture, seed=seed, host_index=host, host_count=hosts), rng
    )
    for name, source in mixture["sources"].items():
        owed = [k for k in owed_indices(mixture, name, seed)[host::hosts] if records[name][k]]
        own = [record for record in found if record.source == name]
        assert [record.index for record in own] == owed
        assert all(plain(record.value) == plain(source["data"][record.index]) for record in own)


@by_unit
@settings(max_examples=20)
@given(seed=SEEDS)
def test_batch_by_tokens_gives_each_record_within_the_budget(unit, seed):
    rng = random.Random(seed)
    most, count = rng.choice([4, 30, 200]), rng.choice(["all", "loss"])
    total, overflow = rng.choice([None, most // 2, most * 3 // 2]), rng.choice(["alone", "drop"])
    mixture, records = random_mixture(rng, unit, most, FILTERED_OUT)

    def fits(places):
        some = [records[name][index] for name, index in places]
        costs = [max(1, sum(r.loss) if count == "loss" else len(r.ids)) for r in some]
        return sum(costs) <= most and sum(len(r.ids) for r in some) <= (total or math.inf)

    budget = {"count": count, "max_total_tokens": total, "overflow": overflow}
    stream = grainmix.mix(mixture, seed=seed).batch_by_tokens(most, **budget)
    lists = [[record[:2] for record in batch] for batch in all_with_a_resume(stream, rng)]
    assert all(len(places) == 1 or fits(places) for places in lists)
    owed = [(n, k) for n in records for k in owed_indices(mixture, n, seed) if records[n][k]]
    owed = [place for place in owed if overflow == "alone" or fits([place])]
    assert sorted(itertools.chain(*lists)) == sorted(owed)
