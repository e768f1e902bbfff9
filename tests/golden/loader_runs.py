"""The golden runs of `Loader` over in-memory data."""

import itertools

from tests.golden import data
from tests.golden.data import BAD, edited, ids, many, source, trio, with_holes
from tests.golden.runs import chain, rows
from tests.support import take

PACKINGS = ("best_fit", "concat", "none")
UNITS = ("records", "tokens")
OVERFLOWS = ("split", "truncate", "drop")
STOPS = ("never_exhausted", "first_exhausted", "all_exhausted")


def cutting():
    """Each packing, unit and overflow rule: new, resumed, and resumed with another rule."""
    for packing, unit, overflow in itertools.product(PACKINGS, UNITS, OVERFLOWS):
        steps = 60 if (packing, unit) == ("none", "tokens") else 25
        start = {"mixture": trio(70, unit=unit), "packing": packing, "overflow": overflow}
        name = f"{packing}-{unit}-{overflow}"
        yield chain(name, rows, {**start, "steps": steps}, {})
        changes = [{"seq_len": 7}, {"seq_len": 50}]
        changes += [{"packing": other} for other in PACKINGS if other != packing]
        changes += [{"overflow": other} for other in OVERFLOWS if other != overflow]
        for change in changes:
            ((key, value),) = change.items()
            yield {f"{name}/{key}={value}": rows(**start | change, steps=8, after=f"{name}/0")}


def half_delivered():
    """Records of many rows, so that each change meets some that are partly delivered."""
    for unit in UNITS:
        start = {"mixture": trio(600, unit=unit), "lanes": 2, "steps": 3}
        yield chain(
            f"long-{unit}",
            rows,
            start,
            {"seq_len": 9, "packing": "concat"},
            {"seq_len": 40, "packing": "best_fit"},
            {"packing": "none", "max_segments_per_seq": 2},
            {"mixture": trio(600, unit=UNITS[unit == "records"]), "packing": "best_fit"},
            {"steps": 40, "seq_len": 100, "max_segments_per_seq": None},
        )
        for packing, overflow, seq_len in itertools.product(PACKINGS, OVERFLOWS[1:], (16, 130)):
            change = {"packing": packing, "overflow": overflow, "seq_len": seq_len, "steps": 6}
            run = rows(**start | change, after=f"long-{unit}/0")
            yield {f"long-{unit}/{packing}-{overflow}-{seq_len}": run}


def special_records():
    empty = ids("web", 1)[0][:0]
    for packing, unit in itertools.product(PACKINGS, UNITS):
        base, name = trio(unit=unit), f"{packing}-{unit}"
        own = edited(base, web={"overflow": "truncate"}, code={"overflow": "drop"})
        swapped = edited(base, web={"overflow": "split"}, math={"overflow": "truncate"})
        start = {"packing": packing, "steps": 20, "provenance": True}
        yield chain(
            f"own-overflow-{name}",
            rows,
            {**start, "mixture": own},
            {"mixture": swapped, "overflow": "drop"},
            {"mixture": own, "overflow": "split"},
        )
        segments = {"mixture": base, "seq_len": 32, "max_segments_per_seq": 3}
        yield chain(f"segments-{name}", rows, start | segments, {"max_segments_per_seq": 1})
        holes = edited(
            base,
            web={"data": with_holes(ids("web", 61), empty, None)},
            code={"data": with_holes(ids("code", 37), BAD, empty)},
        )
        yield chain(
            f"holes-{name}",
            rows,
            {**start, "mixture": holes, "on_bad_record": "skip"},
            {"lanes": 2, "mixture": {**holes, "max_epochs": 4}, "steps": None},
        )
        masks = edited(
            base, web={"data": data.masked("web", 61)}, code={"data": data.prepacked("code", 37)}
        )
        yield chain(
            f"masks-{name}",
            rows,
            {**start, "mixture": masks},
            {"overflow": "truncate", "seq_len": 10},
        )


def token_grants():
    """The grant is 256 tokens up to a row of 512, and half a row above that."""
    for packing, seq_len in itertools.product(PACKINGS[:2], (512, 515, 1500)):
        start = {"mixture": trio(2000, unit="tokens"), "packing": packing, "seq_len": seq_len}
        yield chain(f"grant-{packing}-{seq_len}", rows, {**start, "steps": 3}, {"seq_len": 700})


def lanes():
    for packing, unit in itertools.product(PACKINGS, UNITS):
        name, base = f"{packing}-{unit}", trio(70, unit=unit)
        start = {"mixture": base, "packing": packing, "global_batch_size": 12, "steps": 5}
        yield chain(
            f"lanes-{name}",
            rows,
            {**start, "lanes": 3, "provenance": True},
            {"hosts": 2},  # the hosts share the middle lane
            {"hosts": 6, "lanes": None},
        )
        large = edited(base, web=source("web", 400, 5, 70), code=source("code", 250, 3, 70))
        capped = edited({**large, "max_epochs": 1.3}, math={"max_epochs": 9})
        yield chain(
            f"redeal-{name}",
            rows,
            {**start, "mixture": capped, "lanes": 2, "steps": 7},
            {"lanes": 12, "steps": 1},
            {"lanes": 3, "steps": 0},
            {"lanes": 4, "steps": 2, "mixture": edited(capped, code=None)},
            {"lanes": 1, "steps": 2, "mixture": edited(capped, web={"max_epochs": 0.2})},
            {"lanes": 6, "steps": None, "mixture": capped, "seq_len": 64},
        )
    # One lane reads far ahead of the other, so the re-deal cuts a long backlog into runs.
    records = ids("web", 400, 2000)
    uneven = [record if at % 2 else record[:1] for at, record in enumerate(records)]
    start = {"mixture": {"web": {"data": uneven}}, "shuffle": False, "packing": "concat"}
    yield chain(
        "redeal-uneven",
        rows,
        {**start, "lanes": 2, "global_batch_size": 12, "steps": 2},
        {"lanes": 12},
        {"lanes": 3},
    )


def schedules():
    for packing, unit in itertools.product(PACKINGS[:2], UNITS):
        schedule = [
            {"step": 2, "weights": {"web": 1, "late": 4}, "ramp": 5},
            {"step": 9, "weights": {"code": 0}},
            {"step": 13, "weights": {"code": 6, "math": 0}, "ramp": 3},
        ]
        mixture = edited(trio(unit=unit, schedule=schedule), late=source("late", 23, 0))
        start = {"mixture": mixture, "packing": packing, "seq_len": 96, "provenance": True}
        yield chain(f"ramp-{packing}-{unit}", rows, {**start, "steps": 4}, {"lanes": 2}, {}, {}, {})
    slow = trio(schedule=[{"step": 1, "weights": {"web": 0.1, "math": 9}, "ramp": 137}])
    yield chain("stairs", rows, {"mixture": slow, "steps": 70, "packing": "concat"}, {})


def ends():
    for packing, unit, stop in itertools.product(PACKINGS, UNITS, STOPS):
        name, base = f"{packing}-{unit}-{stop}", trio(unit=unit, stop=stop)
        capped = edited({**base, "max_epochs": 1.5}, code={"max_epochs": 0.4})
        yield {f"end-{name}": rows(capped, None, packing=packing, hosts=2)}
        start = {"mixture": capped if stop == "never_exhausted" else base, "packing": packing}
        yield chain(
            f"end-resumed-{name}",
            rows,
            {**start, "steps": 3},
            {"steps": None, "lanes": 4},
            {"mixture": {**base, "max_epochs": 3}, "seq_len": 48},
        )


def weights():
    web = {"en": source("en", 30, 2), "de": source("de", 20, 1, slice="10%:90%")}
    code = {"py": source("py", 25), "c": source("c", 9, shuffle=False)}
    groups = {
        "web": {"weight": 0.6, "sources": web},
        "code": {"weight": 0.4, "max_epochs": 2, "sources": code},
    }
    union = {"a": source("a", 40), "b": source("b", 13), "c": source("c", 1)}
    close = {n: source(n, 17, w) for n, w in {"a": 0.334, "b": 0.333, "c": 1e-6, "d": 0.01}.items()}
    tied = {name: source(name, 9, 1) for name in "abcdef"}
    twins = {name: source("same", 9, 1) for name in "bca"}
    mixtures = {"groups": groups, "union": union, "close": close, "tied": tied, "twins": twins}
    for (name, sources), shuffle in itertools.product(mixtures.items(), (True, False)):
        start = {"mixture": {"sources": sources}, "shuffle": shuffle, "provenance": True}
        yield chain(f"{name}-shuffle={shuffle}", rows, {**start, "seed": 2**40}, {"lanes": 2})


def many_sources():
    """Mixers nest above 64 sources, and again above 256."""
    for count, unit in ((64, "records"), (65, "records"), (70, "tokens"), (270, "records")):
        mixture = many(count, unit=unit)
        yield chain(
            f"sources-{count}",
            rows,
            {"mixture": mixture, "seq_len": 256, "steps": 4},
            {"mixture": many(count + 3, unit=unit), "lanes": 2},
        )
    start = {"mixture": many(80, max_epochs=2), "seq_len": 128, "steps": 3}
    yield chain("sources-running-out", rows, start, {"steps": None})
    yield chain("sources-1030", rows, {"mixture": many(1030), "seq_len": 512, "steps": 3}, {})


def edits():
    for packing, unit in itertools.product(PACKINGS[:2], UNITS):
        base = trio(unit=unit)
        added = edited(base, code=None, new=source("new", 19, 4), web={"weight": 1})
        renamed = edited(base, web=None, text=base["sources"]["web"])

        def live(it, base=base, added=added):
            batches = take(it, 3)
            it.update(added)
            batches += take(it, 3)
            it.skip(2)
            it.update(base)
            batches += take(it, 6)
            return [batches, it.source_ids, [origin[:7] for origin in it.origins()]]

        start = {"mixture": base, "packing": packing, "seq_len": 64, "provenance": True}
        name = f"{packing}-{unit}"
        yield chain(f"edit-{name}", rows, start, {"mixture": added}, {"mixture": renamed})
        yield chain(f"update-{name}", rows, {**start, "steps": live}, {})


GROUPS = (
    cutting,
    half_delivered,
    special_records,
    token_grants,
    lanes,
    schedules,
    ends,
    weights,
    many_sources,
    edits,
)
