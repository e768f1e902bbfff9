"""The golden runs of `mix()`, token budgets and `blend()`.

No `mix()` run here filters out or drops a record. The release charged such a record to its
source's turn, which was a fault; tests/engine/oracle holds the right rule.
"""

import itertools

import grainmix
from tests.golden import data
from tests.golden.data import BAD, edited, ids, many, source, trio, with_holes
from tests.golden.loader_runs import STOPS, UNITS
from tests.golden.runs import Call, Run, chain, stream


def streams():
    for unit in UNITS:
        base = trio(200, unit=unit)
        changed = edited(base, code=None, new=source("new", 19, 4), web={"weight": 1})
        yield chain(
            f"mix-{unit}",
            stream,
            {"mixture": base},
            {},
            {"hosts": 3, "steps": 40},
            {"mixture": changed},
            {"mixture": base, "hosts": 2},
        )
        yield chain(f"mix-hosts-{unit}", stream, {"mixture": base, "hosts": 2, "steps": 60}, {})
        ramp = {**base, "schedule": [{"step": 10, "weights": {"web": 0, "math": 7}, "ramp": 40}]}
        yield chain(f"mix-ramp-{unit}", stream, {"mixture": ramp, "steps": 30}, {"steps": 60})
        yield chain(f"mix-wide-{unit}", stream, {"mixture": many(70, unit=unit), "steps": 300}, {})
        for stop in STOPS:
            capped = edited({**base, "stop": stop, "max_epochs": 2}, code={"max_epochs": 0.7})
            start = {"mixture": capped, "steps": 20}
            yield chain(f"mix-{unit}-{stop}", stream, start, {"steps": None, "hosts": 2})
        # An empty list is delivered like any other value, and a bad record costs no credit.
        lists = with_holes([record.tolist() for record in ids("web", 61, 200)], [])
        yield {f"mix-empty-lists-{unit}": stream(edited(base, web={"data": lists}), 300)}
        bad = edited(base, web={"data": with_holes(ids("web", 61, 200), BAD)})
        yield {f"mix-bad-{unit}": stream(bad, tokenizer="bytes", on_bad_record="skip")}
        words = {n: {"data": [data.text(30, n, k) for k in range(20)], "weight": 1} for n in "ab"}
        start = {"mixture": {"sources": words, "unit": unit}, "length": len, "shuffle": False}
        yield chain(f"mix-length-{unit}", stream, start, {})


def budgets():
    kinds = {
        "all": {"max_tokens": 100},
        "alone": {"max_tokens": 25},
        "loss": {"max_tokens": 30, "count": "loss"},
        "total": {"max_tokens": 30, "count": "loss", "max_total_tokens": 45},
        "nothing-dropped": {"max_tokens": 70, "overflow": "drop"},
    }
    for unit, (name, budget) in itertools.product(UNITS, kinds.items()):
        masks = edited(trio(70, unit=unit), web={"data": data.masked("web", 61, 70)})
        yield chain(
            f"budget-{name}-{unit}",
            stream,
            {"mixture": masks, "budget": budget, "steps": 25},
            {},
            {"budget": {"max_tokens": 90}, "steps": 5},
            {"budget": budget, "hosts": 2},
            {"mixture": {**masks, "max_epochs": 5}, "steps": None},
        )


def grain_workers():
    """Each "host" here is a worker of `mp_prefetch`, which gives each its slice of one stream."""
    for unit in UNITS:

        def worker(host_index, host_count, agree, unit=unit):
            records = grainmix.mix(trio(200, unit=unit), seed=3)
            records.set_slice(slice(host_index, None, host_count))
            return records

        yield chain(f"mix-workers-{unit}", Run, {"dataset": worker, "steps": 40, "hosts": 2}, {})


def blends():
    def blended(mixture, size=None, multiple=1, **options):
        def read():
            blend = grainmix.blend(mixture, size, **options).padded_to(multiple)
            return [blend.counts, blend.read(range(len(blend))), blend[len(blend) // 2]]

        return Call(read)

    union = {"a": source("a", 40), "b": source("b", 13, slice="2:"), "c": source("c", 1)}
    tied = {name: source(name, 9, 1) for name in "cab"}
    holes = edited(trio(), web={"data": with_holes(ids("web", 61), BAD)})
    yield {
        "blend": blended(trio()),
        "blend-passes": blended(trio(), 333, seed=9),
        "blend-in-order": blended(trio(), 50, shuffle=False),
        "blend-union": blended(union, 150, seed=1),
        "blend-tied": blended(tied, 20),
        "blend-wide": blended(many(70), 400),
        "blend-padded": blended(edited(trio(), web={"data": data.masked("web", 61)}), 45, 8),
        "blend-bad": blended(holes, tokenizer="bytes", on_bad_record="skip"),
    }


def huge_sources():
    """Positions and indices above 32 bits."""
    sizes = {"a": 10**9 + 7, "b": 2**33 + 1, "c": 65_537}
    mixture = {name: {"data": range(size), "weight": 1} for name, size in sizes.items()}
    yield chain("mix-huge", stream, {"mixture": mixture}, {"hosts": 2})
    places = range(0, 2**35, 2**28 + 1)
    yield {"blend-huge": Call(lambda: grainmix.blend(mixture, 2**35).read(places))}


GROUPS = (streams, budgets, grain_workers, blends, huge_sources)
