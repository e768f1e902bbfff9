"""Each row of the table of changes, and each refusal."""

import json
import logging
import shutil

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import lengths, plain, resumed, take, tokens_of, write_array_record


@pytest.fixture
def three(corpus):
    for seed, name in enumerate("abc"):
        corpus.add(name, lengths(300, 12, seed), files=2)
    return corpus


def loader(mixture, **options):
    return grainmix.Loader(mixture, **{"global_batch_size": 4, "seq_len": 32, **options})


def after(steps, dataset):
    batches = iter(dataset)
    return take(batches, steps), batches.get_state()


def order_of(name, mixture, count):
    alone = {"sources": {name: mixture["sources"][name]}}
    return [record.index for record in take(iter(grainmix.mix(alone)), count)]


def drawn(records, name):
    return [record.index for record in records if record.source == name]


def assert_all_once(corpus, batches, *names):
    assert np.array_equal(np.sort(tokens_of(batches)), corpus.ids(*names))


def test_reweighted_sources_go_on_at_the_new_shares_without_catching_up(corpus):
    corpus.add("a", [1] * 1000).add("b", [1] * 1000)
    early, state = after(600, grainmix.mix(corpus.mixture({"a": 1, "b": 1})))
    mixture = corpus.mixture({"a": 2, "b": 1})
    late = take(resumed(grainmix.mix(mixture), state), 300)
    for name, count in ("a", 200), ("b", 100):
        assert abs(len(drawn(late, name)) - count) <= 1
        both = drawn(early + late, name)
        assert both == order_of(name, mixture, len(both))


def test_added_source_starts_at_its_beginning_and_the_others_go_on(three):
    early, state = after(400, grainmix.mix(three.mixture({"a": 1, "b": 1})))
    mixture = three.mixture({"a": 1, "b": 1, "c": 1})
    late = take(resumed(grainmix.mix(mixture), state), 150)
    for name in "abc":
        assert abs(len(drawn(late, name)) - 50) <= 1
        both = drawn(early + late, name)
        assert both == order_of(name, mixture, len(both))


@pytest.mark.parametrize("without", [{"a": 1}, {"a": 1, "b": 0}])
def test_removed_source_continues_when_added_back_even_if_its_files_were_gone(three, without):
    both = three.mixture({"a": 1, "b": 1}, max_epochs=1)
    first, state = after(5, loader(both))
    (three.folder / "b").rename(three.folder / "away")
    second = []
    for _ in range(2):  # it stays parked in every later state
        batches = resumed(loader(three.mixture(without, max_epochs=1)), state)
        second, state = second + take(batches, 3), batches.get_state()
    assert set(three.tokens_by_source(second)) == {"a"}
    (three.folder / "away").rename(three.folder / "b")
    batches = resumed(loader(both), state)
    assert "b re-added at 0.50, goes on at record" in str(batches.report)
    assert_all_once(three, first + second + list(batches), "a", "b")


def test_the_report_is_logged_and_says_where_each_source_stands(three, caplog):
    def stream(weights):
        return grainmix.mix(three.mixture(weights))

    caplog.set_level(logging.INFO, "grainmix")
    early, state = after(500, stream({"a": 0.7, "b": 0.3}))
    report = resumed(stream({"a": 0.4, "c": 0.6}), state).report
    a, b = len(drawn(early, "a")), len(drawn(early, "b"))
    line = f"a 0.70 → 0.40, goes on at record {a - 300} (pass 2); c added; "
    line += f"b removed, parked at record {b}"
    assert str(report) == line
    assert (
        "grainmix",
        logging.INFO,
        f"step 500, resume: {line}",
    ) in caplog.record_tuples


@pytest.mark.parametrize(("name", "note"), [("b", "b moved"), ("z", "z renamed from b")])
def test_moved_or_renamed_source_gives_the_unbroken_run(three, name, note):
    mixture = three.mixture({"a": 1, "b": 1})
    expected, _ = after(12, loader(mixture))
    _, state = after(5, loader(mixture))
    shutil.move(three.folder / "b", three.folder / "new place")
    sources = {
        "a": mixture["sources"]["a"],
        name: {"path": three.folder / "new place", "weight": 1},
    }
    batches = resumed(loader(sources), state)
    assert str(batches.report).startswith(note)
    assert plain(take(batches, 7)) == plain(expected[5:])


def test_new_files_are_left_out_with_a_warning_that_names_them(three, caplog):
    mixture = three.mixture({"a": 1, "b": 1})
    expected, _ = after(12, loader(mixture))
    _, state = after(5, loader(mixture))
    write_array_record(three.folder / "a/early.array_record", [{"text": [1, 2]}])
    for start in 5, 8:  # and in every later resume
        batches = resumed(loader(mixture), state)
        assert "early.array_record" in batches.report.warnings[0]
        assert plain(take(batches, 3)) == plain(expected[start : start + 3])
        state = batches.get_state()
    assert "early.array_record" in caplog.text


def rewrite(corpus, records):
    write_array_record(corpus.folder / "a/part-0001.array_record", ({"text": r} for r in records))


REFUSALS = {
    "count": (lambda c: rewrite(c, c.records["a"][150:-1]), {}, {}, "had 150 records.*149 now"),
    "content": (lambda c: rewrite(c, [[7]] * 150), {}, {}, "part-0001.* other content"),
    "file": (lambda c: (c.folder / "a/part-0001.array_record").unlink(), {}, {}, "part-0001"),
    "seed": (None, {}, {"seed": 1}, "Use seed=0"),
    "tokenizer": (None, {}, {"tokenizer": lambda texts: [[1] for _ in texts]}, "Use bytes"),
    "eos": (None, {}, {"add_eos": False}, "Use add_eos=True"),
    "strict": (None, {"weight": 2}, {"on_change": "strict"}, "refuses any change.*a 0.50 → 0.67"),
    "add_only": (None, {"weight": 0}, {"on_change": "add_only"}, "refuses to remove a"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_gives_the_cause_and_touches_nothing(three, case):
    damage, keys, options, message = REFUSALS[case]
    _, state = after(5, loader(three.mixture({"a": 1, "b": 1}), tokenizer="bytes"))
    saved = json.dumps(state)
    if damage:
        damage(three)
    mixture = three.mixture({"a": {"weight": 1, **keys}, "b": 1})
    batches, twin = (iter(loader(mixture, **{"tokenizer": "bytes", **options})) for _ in "12")
    assert plain(next(batches)) == plain(next(twin))
    with pytest.raises(GrainmixError, match=message):
        batches.set_state(state)
    assert json.dumps(state) == saved
    assert batches.get_state() == twin.get_state()
    assert plain(take(batches, 3)) == plain(take(twin, 3))


def test_restart_starts_changed_data_afresh(three):
    _, state = after(5, loader(three.mixture({"a": 1})))
    rewrite(three, three.records["a"][150:-1])
    batches = resumed(
        loader({"a": {"path": three.pattern("a"), "max_epochs": 1, "restart": 1}}), state
    )
    assert np.array_equal(np.sort(tokens_of(batches)), np.concatenate(three.records["a"][:-1]))


def test_policies_allow_what_they_do_not_name(three):
    mixture = three.mixture({"a": 1, "b": 1}, schedule=[{"step": 7, "weights": {"b": 0}}])
    _, state = after(5, loader(mixture))
    strict = resumed(loader(mixture, on_change="strict", seq_len=16, lanes=2), state)
    assert str(strict.report) == "lanes 1 → 2; seq_len 32 → 16"
    assert len(take(strict, 4)) == 4
    adding = resumed(loader(three.mixture({"a": 3, "b": 1, "c": 1}), on_change="add_only"), state)
    assert "c added" in str(adding.report)


def test_a_loaders_state_is_refused_by_a_stream(three):
    _, state = after(1, loader(three.mixture({"a": 1})))
    with pytest.raises(GrainmixError, match="saved by a Loader"):
        resumed(grainmix.mix(three.mixture({"a": 1})), state)


@pytest.mark.parametrize("unit", ["records", "tokens"])
@pytest.mark.parametrize("packing", ["best_fit", "concat"])
@pytest.mark.parametrize("step", [0, 1, 6])
def test_editing_updating_watching_and_scheduling_give_the_same_batches(three, step, packing, unit):
    old, new = {"a": 3, "b": 1}, {"a": 1, "b": 0, "c": 2}
    options = {"packing": packing, "lanes": 2, "provenance": True}
    file = three.write(old, unit=unit)
    updated, watched = iter(loader(file, **options)), iter(loader(file, watch=1, **options))
    take(updated, step), take(watched, step)
    state = updated.get_state()
    three.write(new, unit=unit)
    updated.update()
    schedule = [{"step": step, "weights": new}]
    scheduled = iter(
        loader(three.mixture({**old, "c": 0}, unit=unit, schedule=schedule), **options)
    )
    take(scheduled, step)
    runs = [resumed(loader(file, **options), state), updated, watched, scheduled]
    first, *others = (plain(take(batches, 10)) for batches in runs)
    if step == 0:  # b never had an id in the scheduled run
        others[-1] = [
            {**b, "source_ids": a["source_ids"]} for a, b in zip(first, others[-1], strict=True)
        ]
    assert others == [first] * 3


def test_an_update_holds_through_a_resume_until_the_file_changes(three, caplog):
    file = three.write({"a": 1, "b": 1})
    batches = iter(loader(file))
    take(batches, 3)
    batches.update(batches.mixture.with_weights({"a": np.float32(3)}))
    state = batches.get_state()
    again = resumed(loader(file), state)
    assert not again.report.changed
    assert "stays in force" in caplog.text
    assert plain(take(again, 5)) == plain(take(batches, 5))
    edited = resumed(loader(three.write({"a": 1, "b": 4})), state)
    assert "a 0.75 → 0.20" in str(edited.report)
    log = edited.get_state()["run"]["log"]
    assert [(entry["step"], entry["cause"]) for entry in log] == [
        (0, "start"),
        (3, "update"),
        (3, "resume"),
    ]


def test_relative_paths_of_an_update_go_by_the_loaders_file(three):
    batches = iter(loader(three.write({"a": 1})))
    batches.update({"b": {"path": "b/*.array_record"}})
    assert set(three.tokens_by_source(take(batches, 2))) == {"b"}


def test_a_refused_update_changes_nothing(three):
    batches, twin = (iter(loader(three.mixture({"a": 1}))) for _ in "12")
    take(batches, 2), take(twin, 2)
    for mixture in None, {}, three.mixture({"a": 1, "nowhere": 1}), three.mixture({"a": -1}):
        with pytest.raises(GrainmixError):
            batches.update(mixture)
    assert plain(take(batches, 5)) == plain(take(twin, 5))
    assert batches.get_state() == twin.get_state()


def test_a_watched_file_that_cannot_be_used_warns_once_and_is_tried_again(three, caplog):
    file = three.write({"a": 1})
    batches = iter(loader(file, watch=2))
    take(batches, 1)
    file.write_text(file.read_text()[:20])
    delivered = take(batches, 4)
    assert caplog.text.count("stay on the old mixture") == 1
    three.write({"a": 0, "late": 1})
    delivered += take(batches, 2)
    assert set(three.tokens_by_source(delivered)) == {"a"}
    three.add("late", [5] * 200)
    assert set(three.tokens_by_source(take(batches, 3)[1:])) == {"late"}
    assert (batches.report.step, batches.report.cause) == (8, "watch")


def test_skip_drops_batches_and_is_logged(three):
    dataset = loader(three.mixture({"a": 1, "b": 1}))
    expected, _ = after(10, dataset)
    batches = iter(dataset)
    next(batches)
    batches.skip(4)
    state = batches.get_state()
    assert (batches.step, state["run"]["log"][-1]["summary"]) == (5, "skipped 4 batches")
    assert plain(take(batches, 5)) == plain(take(resumed(dataset, state), 5)) == plain(expected[5:])


def test_source_ids_and_origins_tell_what_is_at_each_place_through_changes(three):
    batches = iter(loader(three.mixture({"b": 1, "c": 1}), seq_len=16, provenance=True))
    for weights in {"b": 1, "c": 1}, {"a": 1, "c": 1}, {"a": 1, "b": 1}:
        batches.update(three.mixture(weights))
        batch, places = next(batches), 0
        for origin in batches.origins():
            span = origin.row, slice(origin.column, origin.column + origin.stop - origin.first)
            record = three.records[origin.source][origin.index]
            assert plain(batch["inputs"][span]) == plain(record[origin.first : origin.stop])
            assert set(batch["source_ids"][span]) == {{"b": 0, "c": 1, "a": 2}[origin.source]}
            assert origin.file.endswith(
                f"{origin.source}/part-000{origin.index // 150}.array_record"
            )
            assert origin.index_in_file == origin.index % 150
            places += origin.stop - origin.first
        assert places == (batch["source_ids"] >= 0).sum() == len(tokens_of([batch]))
    assert batches.source_ids == {"b": 0, "c": 1, "a": 2}
