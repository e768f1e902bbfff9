"""`Loader` and `mix()` give, bit for bit, what the record-at-a-time model gives.

Each run is also saved and resumed at a random step, of which the model knows nothing.
"""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grainmix
from tests.engine.oracle import model
from tests.support import plain, resumed, take

OVERFLOWS = ("split", "truncate", "drop")
STOPS = ("never_exhausted", "first_exhausted", "all_exhausted")
SEEDS = st.integers(0, 2**32)
FILTERED_OUT = [None, grainmix.Tokens(np.zeros(0, np.int32))]
by_unit = pytest.mark.parametrize("unit", ["records", "tokens"])


def usable_record(rng, ids):
    """A record as it is stored, and as the model sees it."""
    loss = [True] * len(ids)
    if not ids or rng.random() < 0.6:
        return rng.choice([ids, np.array(ids, np.int32)]), model.Record(ids, loss)
    starts = tuple(sorted(rng.sample(range(1, len(ids)), min(rng.randrange(4), len(ids) - 1))))
    mask = None
    if rng.random() < 0.7:
        prompt = rng.randint(0, len(ids))
        loss = [at >= prompt and rng.random() < 0.8 for at in range(len(ids))]
        loss[0] = rng.random() < 0.3  # the first token is never a target, whatever its mask
        mask = np.array(loss)
    return grainmix.Tokens(np.array(ids, np.int32), mask, starts), model.Record(ids, loss, starts)


def random_mixture(rng, unit, typical, unusable, overflows=()):
    """A mixture whose records have about `typical` tokens, and the model's sources for it."""
    run = {"unit": unit, "stop": rng.choice([STOPS[0], *STOPS])}
    sizes = [0, 3, 20, 90] if run["stop"] == STOPS[0] else [11, 20, 90]  # a record for each lane
    tokens, entries, sources = itertools.count(1), {}, []
    for name in rng.sample("abcdefgh", rng.randint(1, 5)):
        pairs = [usable_record(rng, [next(tokens)])]  # so that every source can give something
        mean = typical * rng.choice([0.1, 0.4, 1, 2])
        holes = rng.choice([0, 0.1, 0.7]) if unusable else 0
        for _ in range(rng.choice(sizes)):
            length = rng.choice([int(rng.expovariate(1 / mean)) + 1] * 9 + [0, typical])
            if rng.random() < holes:
                pairs.append((rng.choice(unusable), None))
            else:
                pairs.append(usable_record(rng, take(tokens, length)))
        keys = {
            "weight": rng.choice([1, 1, 2, 3, 7, 40]),
            "max_epochs": rng.choice([None, None, 0.25, 1, 1.5, 3]),
            "overflow": rng.choice([None, None, None, *overflows]),
        }
        # Only one source is unshuffled, since fingerprints break a tie between two. It has a cap,
        # since a lane may otherwise meet only its dropped records, for ever.
        keys["shuffle"] = bool(sources) or not keys["max_epochs"] or rng.random() < 0.5
        stored, records = map(list, zip(*pairs, strict=True))
        entries[name] = {"data": stored, **keys}
        sources.append(model.Source(name, records, **keys))
    return {"sources": entries, **run}, sources, run


def take_with_a_resume(dataset, steps, rng):
    with iter(dataset) as first:
        elements = take(first, rng.randrange(steps))
        state = first.get_state()
    with resumed(dataset, state) as second:
        return elements + take(second, steps - len(elements))


@by_unit
@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
@settings(max_examples=35)
@given(seed=SEEDS)
def test_a_loader_gives_the_models_batches(packing, unit, seed):
    rng = random.Random(seed)
    seq_len = rng.choice([2, 5, 16, 16, 64, 64, 200, 530])
    mixture, sources, run = random_mixture(rng, unit, seq_len, [None, [0.5]], OVERFLOWS)
    options = {
        "seed": seed,
        "seq_len": seq_len,
        "packing": packing,
        "overflow": rng.choice(OVERFLOWS),
        "max_segments_per_seq": rng.choice([None, None, 1, 3]),
        "lanes": rng.randint(1, 3),
    }
    for at, source in enumerate(sources):  # these would be refused
        is_long = any(max(r.masked_lengths, default=0) > seq_len for r in source.records if r)
        if is_long and options["overflow"] == "split" and not source.overflow:
            sources[at] = source._replace(overflow="split")
            mixture["sources"][source.name]["overflow"] = "split"
    rows = rng.randint(1, 4)
    steps = min(40, 2 + 3000 // (seq_len * rows * options["lanes"]))
    loader = grainmix.Loader(
        mixture,
        global_batch_size=rows * options["lanes"],
        on_bad_record="skip",
        prefetch=rng.choice([0, 2]),
        **options,
    )
    # The model has no sharing of the end, so lanes end as those of unconnected hosts do.
    loader.job = replace(loader.job, settings=replace(loader.job.settings, even_end=False))
    expected = take(model.batches(sources, rows=rows, **options, **run), steps)
    assert plain(take_with_a_resume(loader, steps, rng)) == expected


def random_stream(rng, unit, typical):
    """`mix()` on one of up to three hosts, the stored records, and the model's arguments."""
    mixture, sources, run = random_mixture(rng, unit, typical, FILTERED_OUT)
    seed, hosts = rng.randrange(100), rng.randint(1, 3)
    host = rng.randrange(hosts)
    stream = grainmix.mix(mixture, seed=seed, host_index=host, host_count=hosts)
    stored = {name: entry["data"] for name, entry in mixture["sources"].items()}
    return stream, stored, {"sources": sources, "host": host, "lanes": hosts, "seed": seed, **run}


@by_unit
@settings(max_examples=35)
@given(seed=SEEDS)
def test_mix_gives_the_models_records(unit, seed):
    rng = random.Random(seed)
    stream, stored, arguments = random_stream(rng, unit, rng.choice([10, 100, 300]))
    found = take_with_a_resume(stream, 120, rng)
    assert [record[:2] for record in found] == take(model.records(**arguments), 120)
    assert all(plain(r.value) == plain(stored[r.source][r.index]) for r in found[::10])


@by_unit
@settings(max_examples=35)
@given(seed=SEEDS)
def test_batch_by_tokens_gives_the_models_lists(unit, seed):
    rng = random.Random(seed)
    max_tokens = rng.choice([4, 30, 200])
    stream, _, arguments = random_stream(rng, unit, max_tokens)
    budget = {
        "max_tokens": max_tokens,
        "count": rng.choice(["all", "loss"]),
        "max_total_tokens": rng.choice([None, max_tokens // 2, max_tokens * 3 // 2]),
        "overflow": rng.choice(["alone", "drop"]),
    }
    found = take_with_a_resume(stream.batch_by_tokens(**budget), 25, rng)
    expected = take(model.budgeted(**arguments, **budget), 25)
    assert [[record[:2] for record in batch] for batch in found] == expected
