import csv
import functools
import json
import shutil
import tarfile

import orbax.checkpoint as ocp
import pytest

import grainmix
from grainmix.state import log
from tests.change.shards import Shards
from tests.stored.runs import ARCHIVES, dataset, restored
from tests.support import lengths, take, tokens_of, write_array_record

SHAPE = {"global_batch_size": 4, "seq_len": 32}

trace_step = functools.partial(grainmix.trace, ids=True)


@pytest.fixture
def three(corpus):
    corpus.add("a", lengths(60, seed=1), files=3).add("b", lengths(40, seed=2))
    return corpus.add("c", lengths(30, seed=3), files=2)


def rows_of(batch):
    masks = batch["inputs_segmentation"] > 0
    return [row[mask].tolist() for row, mask in zip(batch["inputs"], masks, strict=True)]


def rows_named(trace, corpus):
    """The batch that the named records make, from the corpus and not from the replay."""
    rows = {}
    for piece in trace["pieces"]:
        folder, file = piece["file"].split("/")[-2:]
        files = {"a": 3, "b": 1, "c": 2}[folder]
        index = int(file[5:9]) * len(corpus.records[folder]) // files + piece["index_in_file"]
        assert index == piece["index"]
        ids = corpus.records[folder][index][piece["first"] : piece["stop"]].tolist()
        assert ids == piece["ids"]
        rows.setdefault(piece["row"], []).extend(ids)
    return list(rows.values())


def test_trace_names_the_records_that_were_delivered_across_a_live_edit(cli, three, tmp_path):
    batches, delivered = iter(grainmix.Loader(three.write({"a": 3, "b": 1}), watch=1, **SHAPE)), []
    options = ocp.CheckpointManagerOptions(step_prefix="ckpt")
    with ocp.CheckpointManager(tmp_path / "run", options=options) as manager:
        for step in range(1, 13):
            delivered.append(rows_of(next(batches)))
            if step == 6:
                three.write({"b": 1, "c": 4}, unit="tokens")
            if step % 4 == 0:
                manager.save(1000 + step, args=ocp.args.Composite(it=grainmix.MixtureSave(batches)))
    for step, rows in enumerate(delivered):
        trace = cli.json("trace", tmp_path / "run", "--ids", "--step", step)
        assert rows_named(trace, three) == rows, step
        assert (trace["replayed_from"] or {"step": 0})["step"] == step // 4 * 4
        assert [change["cause"] for change in trace["changes"]] == ["watch"] * (step in (6, 7))


def test_trace_follows_every_kind_of_change_from_the_start(three, save):
    ramp = {"step": 1, "ramp": 3, "weights": {"a": 1}}
    file = three.write({"a": 9, "b": 1}, schedule=[ramp])
    renamed = three.mixture({"first": {"path": three.pattern("a"), "weight": 1}, "c": 2})
    batches, delivered = iter(grainmix.Loader(file, seed=5, **SHAPE)), []

    def resume(mixture, **options):
        again = iter(grainmix.Loader(mixture, seed=5, **SHAPE | options))
        again.set_state(batches.get_state())
        return again

    delivered += take(batches, 3)
    batches.update(three.mixture({"b": 1}))
    batches.update(three.mixture({"a": 1, "b": 1}))
    delivered += take(batches, 2)
    batches.update(grainmix.load_mixture(file))  # back to what the file says
    delivered += take(batches, 2)
    batches = resume(renamed, lanes=4, global_batch_size=8)
    delivered += take(batches, 2)
    batches.skip(2)
    delivered += [None, None]
    batches = resume(renamed, lanes=2, seq_len=24, packing="concat", on_change="strict")
    delivered += take(batches, 2)
    run = save(batches)
    for step, batch in enumerate(delivered):
        trace = trace_step(run, step, verify=step == 0)
        assert trace["skipped"] == (batch is None)
        assert batch is None or rows_named(trace, three) == rows_of(batch), step


@pytest.mark.parametrize("saved_at", [None, "last batch", "end"])
def test_trace_follows_changes_that_came_after_the_end_of_the_data(tmp_path, save, saved_at):
    data = Shards(tmp_path)
    docs = data.add("pool", 200)
    others = {"exclude": {"records": [doc.place for doc in docs[1:]]}}
    data.write({"pool": {}}, max_epochs=1, shuffle=False)
    with iter(data.loader()) as batches:
        take(batches, 5)
        data.write({"pool": others}, max_epochs=1, shuffle=False), batches.update()
        if saved_at == "last batch":
            save(batches)
        assert next(batches, None) is None  # on the way, the lane passes over the other records
        if saved_at == "end":
            save(batches)
        for epochs in 2, 3:
            data.write({"pool": {}}, max_epochs=epochs, shuffle=False), batches.update()
        rows, pieces = rows_of(next(batches)), trace_step(save(batches), 5)["pieces"]
    assert [n for piece in pieces for n in piece["ids"]] == [n for row in rows for n in row]


def test_a_view_that_was_forgotten_before_files_came_needs_a_nearer_checkpoint(tmp_path, save):
    data = Shards(tmp_path)
    data.add("pool", 40)
    data.write({"pool": {}}, max_epochs=1, new_files="adopt")
    with iter(data.loader()) as batches:
        rows = rows_of(take(batches, 3)[1])
        data.write({"pool": {}}, max_epochs=1, new_files="adopt", reshuffle=1), batches.update()
        run = save(batches)
        data.add("pool", 40), batches.update(), list(batches)
        with pytest.raises(
            grainmix.GrainmixError, match="give a folder with a checkpoint from before"
        ):
            trace_step(batches.get_state(), 1)
        save(batches)
    pieces = trace_step(run, 1)["pieces"]
    assert [n for piece in pieces for n in piece["ids"]] == [n for row in rows for n in row]


def test_text_is_decoded_with_the_runs_own_tokenizer_and_options(cli, write, save, tmp_path):
    texts = [f"record {k} naïve" for k in range(20)]
    write_array_record(tmp_path / "t.array_record", [{"text": text} for text in texts])
    file, options = write({"t": "t.array_record"}), {"add_bos": False, "shuffle": False}
    batches = iter(grainmix.Loader(file, tokenizer="bytes", packing="none", **options, **SHAPE))
    take(batches, 3)
    trace = cli.json("trace", save(batches), "--ids", "--step", 1, "--verify")
    assert [piece["text"] for piece in trace["pieces"]] == texts[4:8]
    shown = cli("trace", tmp_path / "run", "--step", 1).stdout
    assert "t.array_record, record 5, tokens 0:16, pass 1\n  record 5 naïve\n" in shown


@pytest.mark.parametrize("budget", [None, 1200])
def test_the_hosts_of_a_stream_are_traced_together(three, tmp_path, budget):
    file, delivered = three.write({"a": 1, "b": 2}), []
    streams = [grainmix.mix(file, host_index=k, host_count=2) for k in range(2)]
    hosts = [iter(s.batch_by_tokens(budget, count="loss") if budget else s) for s in streams]
    for step in range(5):
        for host in hosts * (step == 2):
            host.update(three.mixture({"a": 1, "c": 3}))
        delivered.append([next(host) if budget else [next(host)] for host in hosts])
    state = grainmix.merge_states(host.get_state() for host in hosts)
    grainmix.MixtureCheckpointHandler().save(tmp_path, grainmix.MixtureSave(state))
    named = [(p["row"], p["source"], p["index"]) for p in trace_step(tmp_path, 3)["pieces"]]
    assert named == [(k, r.source, r.index) for k, part in enumerate(delivered[3]) for r in part]


def test_a_stream_with_its_own_lengths_is_refused_unless_they_are_passed(three, save):
    options = {"length": lambda ids: 300 if ids[0] < 20_000_000 else 10}
    records = iter(grainmix.mix(three.write({"a": 1, "b": 1}, unit="tokens"), **options))
    delivered, run = take(records, 60), save(records)
    with pytest.raises(grainmix.GrainmixError, match="does not arrive"):
        trace_step(run, 40)
    assert trace_step(run, 40, **options)["pieces"][0]["ids"] == delivered[40].value.tolist()


def test_a_step_past_the_last_checkpoint_is_traced_only_on_request(cli, three, save):
    batches = iter(grainmix.Loader(three.write({"a": 1, "b": 1}, max_epochs=1), **SHAPE))
    take(batches, 2)
    run = save(batches)
    with pytest.raises(grainmix.GrainmixError, match="--assume-unchanged"):
        cli("trace", run, "--step", 2)
    trace = cli.json("trace", run, "--ids", "--step", 2, "--assume-unchanged")
    assert trace["assumed_unchanged"]
    assert rows_named(trace, three) == rows_of(next(batches))
    with pytest.raises(
        grainmix.GrainmixError, match=f"ends after {3 + len(list(batches))} batches"
    ):
        cli("trace", run, "--step", 500, "--assume-unchanged")


def test_a_checkpoint_of_an_abandoned_branch_is_not_replayed_from(three, save):
    batches = iter(grainmix.Loader(three.write({"a": 1, "b": 1}), **SHAPE))
    take(batches, 2)
    fork = batches.get_state()
    take(batches, 2)
    save(batches)
    batches.set_state(fork)
    batches.update(three.mixture({"a": 1, "c": 5}))
    delivered = take(batches, 5)
    trace = trace_step(save(batches), 5)
    assert trace["replayed_from"] is None
    assert rows_named(trace, three) == rows_of(delivered[3])


def test_a_log_that_lost_the_changes_is_refused(three, save, monkeypatch):
    monkeypatch.setattr(log, "MAX_LOG_ENTRIES", 2)
    batches, delivered = iter(grainmix.Loader(three.write({"a": 1, "b": 1}), **SHAPE)), []
    for step in range(1, 7):
        delivered.append(next(batches))
        batches.update(three.mixture({"a": 1, "b": 1 + step}))
        if step in (1, 5, 6):
            run = save(batches)
    with pytest.raises(grainmix.GrainmixError, match="begins at step 4"):
        trace_step(run, 2)
    assert rows_named(trace_step(run, 5), three) == rows_of(delivered[5])


def test_files_that_came_later_are_left_out_and_changed_ones_refused(three, save):
    batches = iter(grainmix.Loader(three.write({"a": 1, "b": 1}), **SHAPE))
    delivered, run = take(batches, 3), save(batches)
    write_array_record(three.folder / "a/part-0009.array_record", [{"text": [1, 2]}])
    assert rows_named(trace_step(run, 1), three) == rows_of(delivered[1])
    write_array_record(three.folder / "b/part-0000.array_record", [{"text": [1, 2]}])
    with pytest.raises(grainmix.GrainmixError, match="had 40 records when saved"):
        trace_step(run, 1)


def test_moved_data_is_found_through_a_mixture(cli, three, save, write):
    batches = iter(grainmix.Loader(three.write({"a": 1, "b": 1}), **SHAPE))
    delivered, run = take(batches, 3), save(batches)
    shutil.move(three.folder / "a", three.folder / "elsewhere/a")
    with pytest.raises(grainmix.GrainmixError, match="give --mixture"):
        cli("trace", run, "--step", 1)
    trace = cli.json("trace", run, "--ids", "--step", 1, "--mixture", write({"a": "elsewhere/a"}))
    assert rows_named(trace, three) == rows_of(delivered[1])


def test_python_objects_are_asked_for_and_can_be_passed(save):
    def tokenizer(texts):
        return [[ord(c) for c in text] for text in texts]

    mixture = {"t": {"data": ["one", "two", "three"], "transform": str.upper}}
    batches = iter(grainmix.Loader(mixture, tokenizer=tokenizer, packing="none", **SHAPE))
    delivered, run = take(batches, 2), save(batches)
    with pytest.raises(grainmix.GrainmixError, match="its data is a Python object"):
        trace_step(run, 1)
    with pytest.raises(grainmix.GrainmixError, match="tokenizer was a Python function"):
        trace_step(run, 1, mixture=mixture)
    trace = trace_step(run, 1, mixture=mixture, tokenizer=tokenizer)
    assert [piece["ids"] for piece in trace["pieces"]] == rows_of(delivered[1])


def test_bad_records_that_the_run_skipped_are_skipped_again(write, save, tmp_path):
    records = [{"text": [k] * 20} if k % 3 != 1 else {"other": [0]} for k in range(30)]
    write_array_record(tmp_path / "t.array_record", records)
    batches = iter(grainmix.Loader(write({"t": "t.array_record"}), on_bad_record="skip", **SHAPE))
    delivered = take(batches, 3)
    assert [p["ids"] for p in trace_step(save(batches), 2)["pieces"]] == rows_of(delivered[2])


def test_a_name_that_passed_to_other_data_is_traced_to_the_data_it_had(three, save):
    batches = iter(grainmix.Loader(three.write({"a": 1, "b": 1}), **SHAPE))
    delivered = take(batches, 2)
    renamed = {"old": {"path": three.pattern("a"), "weight": 3, "max_epochs": 9}}
    for weights in (renamed | {"b": 1}, renamed | {"a": {"path": three.pattern("c"), "weight": 9}}):
        batches.update(three.mixture(weights))
        delivered += take(batches, 1)
    run = save(batches)
    for step, batch in enumerate(delivered):
        assert rows_named(trace_step(run, step), three) == rows_of(batch)


def test_changed_data_of_a_source_that_the_schedule_brought_in_is_refused(three, save):
    file = three.write({"a": 1, "b": 0}, schedule=[{"step": 1, "weights": {"b": 1}}])
    batches = iter(grainmix.Loader(file, **SHAPE))
    take(batches, 4)
    run = save(batches)
    write_array_record(three.folder / "b/part-0000.array_record", [{"text": [1, 2]}] * 40)
    with pytest.raises(grainmix.GrainmixError, match="not what was saved"):
        trace_step(run, 3)


def test_streams_whose_steps_name_no_one_batch_are_refused(three, tmp_path):
    file, handler = three.write({"a": 1, "b": 1}), grainmix.MixtureCheckpointHandler()
    apart = [iter(grainmix.mix(file, host_index=k, host_count=2)) for k in range(2)]
    workers = [grainmix.mix(file) for _ in range(2)]
    for k, stream in enumerate(workers):
        stream.set_slice(slice(k, None, 2))  # as mp_prefetch does
    for hosts, cause in [(apart, "different steps"), (list(map(iter, workers)), "mp_prefetch")]:
        take(hosts[0], 3), take(hosts[1], 5)
        state = grainmix.merge_states(host.get_state() for host in hosts)
        handler.save(tmp_path, grainmix.MixtureSave(state))
        with pytest.raises(grainmix.GrainmixError, match=cause):
            trace_step(tmp_path, 1)


def test_a_source_that_was_renamed_and_moved_later_is_followed(three, save):
    batches = iter(grainmix.Loader(three.write({"a": 1, "b": 1}), **SHAPE))
    delivered, run = take(batches, 3), save(batches)
    for old, new in [("a", "a"), ("a", "later/a")]:
        (three.folder / "later").mkdir(exist_ok=True)
        (three.folder / old).rename(three.folder / new)
        mixture = three.mixture({"bard": {"path": str(three.folder / new), "weight": 1}, "b": 1})
        state, batches = batches.get_state(), iter(grainmix.Loader(mixture, **SHAPE))
        batches.set_state(state)
        take(batches, 1), save(batches)
    assert rows_named(trace_step(run, 1), three) == rows_of(delivered[1])
    shutil.move(three.folder / "later", three.folder / "last")
    given = {"bard": str(three.folder / "last/a")}
    assert rows_named(trace_step(run, 1, mixture=given), three) == rows_of(delivered[1])
    with pytest.raises(grainmix.GrainmixError, match='you gave has no source "bard"'):
        trace_step(run, 1, mixture={"other": given["bard"]})


def test_a_source_that_an_update_added_moves_with_the_project(three, save, write, tmp_path):
    for name in "ac":
        shutil.copytree(three.folder / name, tmp_path / "before" / name)
    batches = iter(grainmix.Loader(write({"a": "a"}, "before/m.json"), **SHAPE))
    take(batches, 1)
    batches.update(write({"a": "a", "c": "c"}, "before/more.json"))
    delivered, run = take(batches, 2), save(batches)
    shutil.move(tmp_path / "before", tmp_path / "after")
    trace = trace_step(run, 2, mixture=tmp_path / "after/m.json")
    assert rows_named(trace, three) == rows_of(delivered[1])


def test_steps_that_an_earlier_release_made_are_left_to_that_release(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES[0]) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    run = "runs/best-fit"
    for step in (4, 5):
        with pytest.raises(grainmix.GrainmixError, match=r"Run this command with grainmix 0\.2"):
            grainmix.trace(run, step, assume_unchanged=True)

    batches = restored("best-fit", iter(dataset("best-fit.json", seed=5)))
    sixth = take(batches, 3)[1]
    batches.save(f"{run}/8/data")
    pieces = trace_step(run, 6, verify=True)["pieces"]
    assert [token for piece in pieces for token in piece["ids"]] == tokens_of([sixth]).tolist()
    shutil.rmtree(f"{run}/5")
    for step, message in ((4, r"made by grainmix 0\.2"), (6, "begins at step 5")):
        with pytest.raises(grainmix.GrainmixError, match=message):
            grainmix.trace(run, step)


@pytest.mark.parametrize("key", ["=1+1", "@a,b", "-5", "+x"])
def test_a_key_in_a_csv_file_is_no_formula_and_excludes_its_record(tmp_path, key):
    records = [{"id": key, "text": [5, 5]}, {"id": "other", "text": [6, 6]}]
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    batches = iter(grainmix.Loader(file, global_batch_size=1, seq_len=2, shuffle=False))
    next(batches)
    batches.save(tmp_path / "run")
    for added in (1, 0):
        found = grainmix.trace(tmp_path / "run", 0, exclude_to=tmp_path / "x.csv", key="id")
        assert found["lists"][0]["added"] == added
    assert list(csv.reader((tmp_path / "x.csv").read_text().splitlines())) == [[f"'{key}"]]
    source = {"path": file, "exclude": {"records": tmp_path / "x.csv", "key": "id"}}
    assert [r.index for r in grainmix.mix({"a": {**source, "max_epochs": 1}})] == [1]


def test_token_files_are_replayed_on_their_lengths_and_ids_come_on_request(cli, tmp_path, save):
    data = Shards(tmp_path)
    data.add("a", 300, "bin", mean=30)
    data.write({"a": {}})
    batches = iter(data.loader(lanes=2))
    delivered, run = take(batches, 30), save(batches)
    whole = trace_step(run, range(28, 30), verify=True)["pieces"]
    rows = [row for batch in delivered[28:] for row in rows_of(batch)]
    assert [token for piece in whole for token in piece["ids"]] == [t for r in rows for t in r]
    # No id is 0, so every record whose tokens are read is a bad one.
    places = cli.json("trace", run, "--step", "28:30", "--vocab-size", 1, "--verify")["pieces"]
    assert places == [{key: piece[key] for key in piece if key != "ids"} for piece in whole]
    with pytest.raises(grainmix.GrainmixError, match="the vocabulary has 1 ids"):
        trace_step(run, 28, vocab_size=1)
