"""A run remembers records, not names: splits, merges, forks and late holdouts."""

import json
import re
from collections import Counter

import grain
import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.state import codec
from tests.change.shards import Shards, delivered, ids_of
from tests.support import on_hosts, plain, resumed, take

POOL = {"path": "pool/*.jsonl"}
HALVES = {"x": {"path": "pool/*[01].jsonl"}, "y": {"path": "pool/*[23].jsonl"}}


@pytest.fixture
def data(tmp_path):
    shards = Shards(tmp_path)
    for _ in range(4):
        shards.add("pool", 40, mean=20)
    return shards


def by_score(least):
    return {n: POOL | {"filter": [["score", op, least]]} for n, op in (("hi", ">="), ("lo", "<"))}


def through(data, *mixtures, steps=8, epochs=1, **options):
    """How often each token comes in a run that resumes with each mixture, and the reports."""
    times, state, reports = Counter(), None, []
    for at, sources in enumerate(mixtures, 1):
        data.write(sources, max_epochs=epochs)
        loader = data.loader(**options)
        with resumed(loader, state) if state else iter(loader) as batches:
            reports.append(batches.report)
            times.update(delivered(take(batches, steps if at < len(mixtures) else None)))
            state = batches.get_state()
    return times, reports


def each(docs, times=1):
    return dict.fromkeys(ids_of(docs), times)


@pytest.mark.parametrize(
    "mixtures",
    [
        [{"web": POOL}, HALVES, {"web": POOL}],
        [HALVES, {"x": POOL}, HALVES],
        [by_score(3), by_score(1), by_score(4)],
        [{"web": POOL | {"slice": ":50"}}, {"web": POOL}],
        [{"web": POOL | {"filter": [["score", ">", 2]]}}, {"crawl": POOL}],
        [{"web": POOL}, {"web": POOL | {"exclude": {"files": ["*[23].jsonl"]}}, "y": HALVES["y"]}],
        [HALVES, {"x": POOL | {"new_files": "adopt"}}],
    ],
    ids=["split", "merge", "threshold", "slice", "rename", "exclude", "adopt"],
)
@pytest.mark.parametrize(("epochs", "steps"), [(1, 8), (2, 55)])
def test_max_epochs_counts_over_every_arrangement(data, mixtures, epochs, steps):
    assert through(data, *mixtures, epochs=epochs, steps=steps)[0] == each(data.docs, epochs)


@pytest.mark.parametrize("least", [5, 60])
def test_a_threshold_on_the_length_of_token_files_moves(tmp_path, least):
    def by_length(least):
        pool = {"path": "pool/*.bin"}
        return {
            n: pool | {"filter": [["length", op, least]]}
            for n, op in zip("ab", ("<", ">="), strict=True)
        }

    data = Shards(tmp_path)
    data.add("pool", 300, "bin", mean=20)
    stages = [{"web": {"path": "pool/*.bin"}}, by_length(30), by_length(least)]
    assert through(data, *stages, steps=20, lanes=2)[0] == each(data.docs)


def test_the_report_and_diff_say_what_a_source_inherits(data, cli, save):
    data.write({"web": POOL})
    with iter(data.loader(lanes=2)) as batches:
        take(batches, 50)
        run, _ = save(batches), data.write(HALVES)
        for hosts in 1, 2:
            shown = cli("diff", run, data.file, "--hosts", hosts).stdout
            assert "x added, inherits from web (0." in shown
        report = batches.update()
    assert {c.name: c.inherits for c in report.sources} == {
        "x": ("web",),
        "y": ("web",),
        "web": None,
    }


def test_an_edit_and_a_resume_give_the_batches_of_an_update_and_resume_exactly(data):
    data.write({"web": POOL}, max_epochs=1)
    with iter(data.loader(lanes=2)) as batches:
        take(batches, 70)
        state, _ = batches.get_state(), data.write(by_score(2), max_epochs=1)
        batches.update()
        states, rest = zip(*((batches.get_state(), b) for b in batches), strict=True)
    with resumed(data.loader(lanes=2), state) as batches:
        assert plain(list(batches)) == plain(rest)
    for step in range(0, len(rest), 5):
        with resumed(data.loader(lanes=2), states[step]) as batches:
            assert plain(list(batches)) == plain(rest[step + 1 :])


def test_a_record_that_is_left_in_several_spans_is_finished(tmp_path):
    data = Shards(tmp_path)
    data.add("pool", 3, mean=900)
    data.write({"web": POOL}, max_epochs=1)
    options = {"global_batch_size": 6, "lanes": 6}
    with iter(data.loader(**options)) as batches:
        first = take(batches, 3)
        data.write({"web": POOL}, max_epochs=1, reshuffle=1), batches.update()
        (view,) = codec.load(batches.get_state()).run.formers
        assert max(map(len, view.progress.spans.values())) > 1
        assert delivered([*first, *batches]) == ids_of(data.docs)


def test_branches_get_their_own_orders_of_exactly_the_unread_data(data):
    twins = {"web": POOL, "again": POOL | {"filter": [["score", ">", 2]]}}
    data.write(twins, max_epochs=1)
    with iter(data.loader()) as batches:
        assert "overlaps" in str(batches.report)
        take(batches, 30)
        state, branches = batches.get_state(), [list(batches)]
    for number in 1, 2:
        data.write(twins, max_epochs=1, reshuffle=number)
        with resumed(data.loader(), state) as batches:
            branches.append(list(batches))
    assert delivered(branches[0]) == delivered(branches[1]) == delivered(branches[2])
    assert len({json.dumps(plain(branch[:3])) for branch in branches}) == 3


def test_a_source_that_joins_a_live_one_is_independent(data):
    stages = [{"web": POOL}, {"web": POOL | {"reshuffle": 1}, "y": HALVES["y"]}]
    times, reports = through(data, *stages)
    assert times == each(data.docs) | each(data.docs[80:], 2)
    assert "y overlaps web" in str(reports[1])


def test_restart_repeats_on_purpose_and_later_heirs_count_from_there(data):
    data.write({"web": POOL}, max_epochs=1)
    with iter(data.loader()) as batches:
        take(batches, 20)
        data.write({"web": POOL | {"restart": 1}}, max_epochs=1)
        assert "web starts afresh" in str(batches.update())
        after = take(batches, 20)
        data.write(HALVES, max_epochs=1), batches.update()
        assert delivered([*after, *batches]) == ids_of(data.docs)


def test_without_a_cap_new_records_join_the_pass_under_way(data):
    data.write({"web": POOL | {"slice": ":20"}})
    with iter(data.loader()) as batches:
        take(batches, 400)
        assert batches.stats()["web"]["passes"] > 20
        data.write({"web": POOL | {"slice": ":24"}}), batches.update()
        assert max(Counter(delivered(take(batches, 10))).values()) <= 2


def shuffled(record, rng):
    return {"text": rng.permutation(record["text"]).tolist()}


def backwards(record):
    return {"text": record["text"][::-1]}


def test_a_record_is_finished_with_the_transform_and_rng_that_began_it(data):
    def tokens(batches):  # as a record's last id may be anywhere, every target counts
        return [(b["inputs"][b["inputs_segmentation"] > 0], b["targets"]) for b in batches]

    options = {"transforms": {"shuffled": shuffled, "backwards": backwards}, "packing": "concat"}
    stages = [{"web": POOL}, {"web": POOL | {"transform": "shuffled"}}]
    stages += [
        {n: keys | {"transform": t} for n, keys in HALVES.items()} for t in options["transforms"]
    ]
    state, found = None, []
    for at, sources in enumerate(stages, 1):
        data.write(sources, max_epochs=1)
        with (
            resumed(data.loader(**options), state) if state else iter(data.loader(**options)) as it
        ):
            found += tokens(take(it, 15 if at < len(stages) else None))
            state = it.get_state()
    inputs, targets = (
        np.concatenate(part, axis=None).tolist() for part in zip(*found, strict=True)
    )
    assert len(set(inputs)) == len(inputs)
    assert {*inputs, *targets} - {0} == set(ids_of(data.docs))


def test_a_transform_that_began_records_must_stay_available(data):
    data.write({"web": POOL | {"transform": "backwards"}})
    with iter(data.loader(transforms={"backwards": backwards})) as batches:
        take(batches, 5)
        state, _ = batches.get_state(), data.write({"web": POOL})
    with pytest.raises(GrainmixError, match=r'Keep its transform in transforms=."backwards"'):
        resumed(data.loader(), state)


def test_mix_and_data_in_memory_are_split_by_slices():
    def mixture(**slices):
        return {n: {"data": range(200), "slice": s, "max_epochs": 1} for n, s in slices.items()}

    with iter(grainmix.mix(mixture(all=None))) as records:
        first, _ = take(records, 90), records.update(mixture(head=":70", tail="70:"))
        assert sorted(record.value for record in (*first, *records)) == list(range(200))


def test_a_stream_keeps_its_place_through_a_new_filter_unless_it_restarts():
    rows = grain.MapDataset.source([{"n": n} for n in range(20)]).to_iter_dataset()
    with iter(grainmix.mix({"s": {"weight": 1, "data": rows}})) as records:
        take(records, 5)
        records.update(
            {"s": {"weight": 1, "data": rows, "filter": [["n", "!=", 5]], "reshuffle": 1}}
        )
        assert next(records).value == {"n": 6}
        records.update({"s": {"weight": 1, "data": rows, "restart": 1}})
        assert next(records).value == {"n": 0}


def test_hosts_that_cannot_hear_each_other_refuse_unless_they_have_all_lanes(data):
    data.write({"web": POOL}, max_epochs=1)
    hosts = [iter(data.loader(host_index=k, host_count=2)) for k in range(2)]
    first = [batch for host in hosts for batch in take(host, 9)]
    data.write(HALVES, max_epochs=1)
    with pytest.raises(GrainmixError, match="how far every lane has read"):
        hosts[0].update()
    state = grainmix.merge_states(host.get_state() for host in hosts)
    hosts = [resumed(data.loader(host_index=k, host_count=2), state) for k in range(2)]
    assert delivered([*first, *hosts[0], *hosts[1]]) == ids_of(data.docs)


def test_connected_hosts_rename_a_source_and_change_its_order_in_one_update(data):
    data.write({"web": POOL}, max_epochs=2, shuffle="blocks")

    def host(index, agree):
        with iter(data.loader(host_index=index, host_count=2, agree=agree)) as batches:
            first = take(batches, 9)
            batches.update({"crawl": POOL | {"max_epochs": 2}})
            return delivered([*first, *batches])

    assert Counter(n for own in on_hosts(2, host) for n in own) == each(data.docs, 2)


def test_a_cap_inside_the_pass_under_way_is_refused(data):
    with pytest.raises(GrainmixError, match='Give it "max_epochs": 1'):
        through(data, {"web": POOL}, HALVES, epochs=0.5)


def test_a_path_that_loses_files_to_no_source_is_refused(data):
    with pytest.raises(GrainmixError, match=r"no longer matches part-003.jsonl.*\"restart\""):
        through(data, {"web": POOL}, {"web": HALVES["x"], "y": {"path": "pool/*2.jsonl"}})


@pytest.mark.parametrize(
    "stages",
    [
        [{"web": POOL}, {"web": POOL | {"reshuffle": 1}}, {"web": POOL | {"reshuffle": 2}}],
        [{"web": POOL}, by_score(2), {"all": POOL}],
        [{"x": HALVES["x"] | {"weight": 3}, "y": HALVES["y"] | {"weight": 1}}, {"all": POOL}],
        [{"web": POOL | {"slice": ":3000"}}, {"web": POOL}],
    ],
    ids=["reshuffle", "filters", "merge", "slice"],
)
@pytest.mark.parametrize("steps", [25, 130])
def test_passes_count_the_deliveries_that_a_source_inherits(tmp_path, stages, steps):
    data = Shards(tmp_path)
    for _ in range(4):
        data.add("pool", 1000, mean=5)
    data.write(stages[0], max_epochs=6)
    with iter(data.loader(seq_len=100)) as batches:
        for sources in stages[1:]:
            take(batches, steps)
            data.write(sources, max_epochs=6), batches.update()
        (name,) = sources
        for _ in range(4):
            take(batches, 10)
            stats = batches.stats()
            read = sum(one["records"] for one in stats.values()) / len(data.docs)
            assert stats[name]["passes"] == pytest.approx(read, abs=0.04)
            assert batches.metrics()[f"passes/{name}"] == pytest.approx(stats[name]["passes"])


def refused_line(batches):
    """The source that `update()` refuses, and the "exclude" that it asks for."""
    with pytest.raises(GrainmixError, match="would train on records that") as refusal:
        batches.update()
    name, line = re.search(r'Give "(\w+)" "exclude": (.*)\. To lift', str(refusal.value)).groups()
    return name, json.loads(line)


@pytest.mark.parametrize("kind", ["files", "places", "list", "keys"])
def test_an_exclusion_outlasts_a_split_and_a_merge(data, kind):
    out = data.docs[120:] if kind == "files" else data.docs[120:135]
    exclude = {
        "files": {"files": ["*3.jsonl"]},
        "places": {"records": [doc.place for doc in out]},
        "list": {"records": data.list(doc.place for doc in out)},
        "keys": {"records": [doc.id for doc in out], "key": "id"},
    }[kind]
    data.write({"web": POOL | {"exclude": exclude}}, max_epochs=1)
    with iter(data.loader()) as batches:
        found = []
        stages = [(by_score(2), 2), (HALVES, 1 + (kind == "keys")), ({"web": POOL}, 1)]
        for sources, refusals in stages:  # "x" has none of the excluded files or places
            found += take(batches, 5)
            for _ in range(refusals):
                data.write(sources, max_epochs=1)
                name, line = refused_line(batches)
                sources = sources | {name: sources[name] | {"exclude": line}}
            data.write(sources, max_epochs=1), batches.update()
        assert delivered([*found, *batches]) == ids_of(d for d in data.docs if d not in out)


def test_an_exclusion_is_lifted_in_an_edit_of_its_own(data):
    exclude = {"exclude": {"records": [doc.place for doc in data.docs[::4]]}}
    data.write({"web": POOL | exclude}, max_epochs=1)
    with iter(data.loader()) as batches:
        take(batches, 1)
        for sources, keys in (by_score(2), exclude), (by_score(2), {}), ({"all": POOL}, {}):
            data.write(sources, max_epochs=1, **keys), batches.update()
        assert len(set(ids_of(data.docs[::4])) & set(delivered(batches))) > 400
        assert grainmix.trace(batches.get_state(), 3)["pieces"]


@pytest.mark.parametrize("way", ["update", "resume", "moved"])
@pytest.mark.parametrize("taker", ["new", "old"])
def test_files_that_were_excluded_earlier_get_a_source_and_are_not_repeated(data, way, taker):
    more = data.add("more", 40)
    web = {"web": POOL | {"exclude": {"files": ["*[23].jsonl"]}}, "more": {}}
    data.write({"web": POOL, "more": {}}, max_epochs=1)
    batches = iter(data.loader())
    found = take(batches, 30)
    data.write(web, max_epochs=1), batches.update()
    found += take(batches, 10)
    path = HALVES["y"]["path"]
    if way == "moved":
        (data.folder / "aside").mkdir()
        for file in list(data.folder.glob(path)):
            file.rename(data.folder / "aside" / file.name)
        path = "aside/*.jsonl"
    taking = {"y": {"path": path}} if taker == "new" else {"more": {"path": ["more/*", path]}}
    data.write(web | taking, max_epochs=1)
    if way == "update":
        batches.update()
    else:
        batches = resumed(data.loader(), batches.get_state())
    passed_over = batches.stats()["web"]["excluded_records"]
    times = Counter(delivered([*found, *batches]))
    assert set(times.values()) == {1}
    assert times.keys() >= set(ids_of([*data.docs[:80], *more]))
    missed = [doc for doc in data.docs[80:160] if not times.keys() >= set(doc.tokens)]
    assert len(missed) <= passed_over < 60  # those were met while they were excluded


@pytest.mark.parametrize("keys", [{"sample": "100%"}, {"slice": "0:"}], ids=str)
@pytest.mark.parametrize("kind", ["exclusion", "partitions"])
def test_a_source_that_cannot_adopt_takes_the_files_that_an_edit_lets_in(tmp_path, keys, kind):
    data, web = Shards(tmp_path), {"path": "pool", **keys}
    for language in "de", "en", "fr":
        data.add(f"pool/lang={language}", 40, "parquet")
    before, after = {
        "exclusion": ({"exclude": {"files": ["lang=fr"]}}, {}),
        "partitions": ({"filter": [["lang", "<", "fr"]]}, {"filter": [["lang", "<=", "fr"]]}),
    }[kind]
    assert through(data, {"web": web | before}, {"web": web | after})[0] == each(data.docs)


def test_a_source_whose_files_are_all_excluded_hands_them_over(data):
    stages = [{"web": POOL}, {"web": POOL | {"exclude": {"files": ["*.jsonl"]}}, **HALVES}]
    assert through(data, *stages)[0] == each(data.docs)


def test_an_excluded_file_that_a_split_gives_a_source_stays_excluded_until_a_later_edit(data):
    data.write({"web": POOL}, max_epochs=1)
    exclude = {"exclude": {"files": ["*[23].jsonl"]}}
    with iter(data.loader()) as batches:
        found = take(batches, 20)
        data.write({"web": POOL | exclude}, max_epochs=1), batches.update()
        data.write(HALVES, max_epochs=1)
        name, line = refused_line(batches)
        data.write(HALVES | {name: HALVES[name] | {"exclude": line}}, max_epochs=1)
        batches.update()
        data.write(HALVES, max_epochs=1), batches.update()
        assert delivered([*found, *batches]) == ids_of(data.docs)


def test_a_list_of_places_must_name_files_as_the_heir_does(data):
    data.add("more", 40)
    exclude = {"records": ["pool/part-000.jsonl:7"], "shared": True}
    data.write({"web": {"path": "*/*.jsonl", "exclude": exclude}})
    with iter(data.loader()) as batches:
        take(batches, 3)
        data.write({"pool": {}, "more": {}}, exclude=exclude | {"records": ["elsewhere.jsonl:7"]})
        with pytest.raises(GrainmixError, match=r'"part-000.jsonl" for "pool/part-000.jsonl"'):
            batches.update()
        data.write({"pool": {"exclude": {"records": ["part-000.jsonl:7"]}}, "more": {}})
        batches.update()


def test_the_state_forgets_views_whose_passes_are_over(data):
    data.write({"web": POOL}, max_epochs=3)
    with iter(data.loader()) as batches:
        found = take(batches, 2)
        for sources in HALVES, {"web": POOL}, by_score(1), by_score(3), {"web": POOL}:
            data.write(sources, max_epochs=3), batches.update()
            found += take(batches, 2)
        assert len(batches.get_state()["run"]["formers"]) == 8
        found += take(batches, 150)
        state = batches.get_state()
    assert state["run"]["formers"] == []
    data.write(HALVES, max_epochs=3)
    assert Counter(delivered([*found, *resumed(data.loader(), state)])) == each(data.docs, 3)


def test_a_late_holdout_is_drawn_from_unread_records_and_stays(data):
    data.write({"web": POOL}, max_epochs=1)

    def host(index, agree):
        loader, held = data.loader(host_index=index, host_count=2, agree=agree), []
        with iter(loader) as batches:
            found = take(batches, 30)
            for size in 5, 12:
                batches.update({"web": POOL | {"holdout": size, "max_epochs": 1}})
                found += take(batches, 3)
                held.append(delivered(loader.validation()))
            return delivered(found), held, batches.get_state()

    found, held, states = zip(*on_hosts(2, host), strict=True)
    few, many = ({*a, *b} for a, b in zip(*held, strict=True))
    assert few < many
    assert sum(doc.tokens[0] in many for doc in data.docs) == 12
    data.write(HALVES, max_epochs=1)
    rest = delivered(resumed(data.loader(), grainmix.merge_states(states)))
    assert sorted([*found[0], *found[1], *rest, *many]) == ids_of(data.docs)


def test_a_late_holdout_is_refused_if_too_little_is_unread(data):
    with pytest.raises(GrainmixError, match=r'only \d+ of its records surely.*"holdout": \d'):
        through(data, {"web": POOL}, {"web": POOL | {"holdout": 100}}, steps=70)
