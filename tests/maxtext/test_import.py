"""Going on from MaxText.

maxtext_runs.json holds three runs of real MaxText 0.2.7, by their number of workers: seed 7,
2 hosts, first-fit packing, 51 steps. Each has its `iter/` files, and for each source a digit for
each record, which is how often it was trained on.
"""

import json
from collections import Counter
from pathlib import Path

import grain
import orbax.checkpoint as ocp
import pytest

import grainmix
from tests.support import lengths, resumed, run_cli, shared, take, tokens_of, write_array_record

RUNS = json.loads(Path(__file__).with_name("maxtext_runs.json").read_text())
SIZES = {"web": 3000, "code": 2000, "math": 250}
BASES = {"web": 1_000_000, "code": 2_000_000, "math": 3_000_000}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each record is one token, which names it."""
    folder, entries = tmp_path_factory.mktemp("data"), {}
    for (name, size), weight in zip(SIZES.items(), (0.5, 0.3, 0.2), strict=True):
        records = ({"text": [BASES[name] + index]} for index in range(size))
        path = write_array_record(folder / f"{name}.array_record", records)
        entries[name] = {"path": path, "weight": weight}
    return entries


def write_iter(folder, states):
    folder.mkdir(parents=True)
    for host, state in enumerate(states):
        (folder / f"process_{host}-of-{len(states)}.json").write_text(json.dumps(state))
    return folder


def trained_on(workers):
    times = RUNS[str(workers)]["times_delivered"]
    return Counter({BASES[n] + i: int(digit) for n in times for i, digit in enumerate(times[n])})


def each(passes):
    return Counter({BASES[n] + i: passes[n] for n in passes for i in range(SIZES[n])})


def capped(sources, passes):
    return {name: {**entry, "max_epochs": passes[name]} for name, entry in sources.items()}


def rest_of_run(mixture, state, hosts=1, **options):
    """The tokens that all hosts deliver from `state` on."""
    options = {"global_batch_size": 12, "seq_len": 64, "host_count": hosts, **options}
    loaders = (grainmix.Loader(mixture, host_index=k, **options) for k in range(hosts))
    return Counter(tokens_of(b for loader in loaders for b in resumed(loader, state)).tolist())


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {"hosts": 2, "seed": 7}),
        (1, {"hosts": 1, "lanes": 3, "packing": "concat"}),
        (2, {"hosts": 3, "lanes": 6, "seed": 99}),
        (2, {"hosts": 4}),
    ],
)
def test_a_maxtext_run_goes_on_with_no_record_lost_or_repeated(tmp_path, sources, workers, options):
    folder = write_iter(tmp_path / "iter", RUNS[str(workers)]["iter"])
    state = grainmix.import_maxtext(folder, sources, seed=7)
    passes = {"web": 1, "code": 2, "math": 3}
    rest = rest_of_run(capped(sources, passes), state, **options)
    assert trained_on(workers) + rest == each(passes)


def test_maxtexts_own_files_go_on_through_a_second_checkpoint():
    run = shared("maxtext_run")
    mixture = grainmix.load_mixture(run / "grain_mixture.json")
    state = grainmix.import_maxtext(run / "workers2", mixture, seed=7)
    passes = {"web": 1, "code": 1, "math": 3}
    ending = grainmix.Mixture.parse(
        {"sources": capped(mixture.to_dict()["sources"], passes)}, mixture.file
    )
    seen = Counter(json.loads((run / "workers2/delivered_ids.json").read_text()))
    for lanes, steps in ((4, 5), (3, None)):
        loader = grainmix.Loader(ending, global_batch_size=12, seq_len=256, lanes=lanes)
        with resumed(loader, state) as batches:
            for batch in take(batches, steps):
                starts = (batch["inputs_position"] == 0) & (batch["inputs_segmentation"] > 0)
                seen.update(batch["inputs"][starts].tolist())
            state = batches.get_state()
    assert seen == each(passes)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("names", [["b", "a"], ["a"]])
def test_unpacked_text_from_grain_train_files_goes_on(tmp_path, names, shuffle):
    """Grain's own stages, in MaxText's order, make the state."""
    texts = {name: [f"{name}{k:03}" for k in range(300)] for name in names}
    paths = [
        write_array_record(tmp_path / f"{name}.array_record", ({"body": t} for t in texts[name]))
        for name in names
    ]
    seen, states = [], []
    for host in range(3):
        parts = [grain.MapDataset.source(texts[name]) for name in names]
        parts = [(part.shuffle(seed=5) if shuffle else part).repeat(2)[host::3] for part in parts]
        parts = [part.to_iter_dataset(grain.ReadOptions(0, 0)) for part in parts]
        stream = iter((grain.IterDataset.mix(parts, [3, 1]) if names[1:] else parts[0]).batch(4))
        seen += [text for batch in take(stream, 10) for text in batch.tolist()]
        states.append(stream.get_state())

    string = f"{paths[0]},3;{paths[1]},1" if names[1:] else paths[0]
    folder = write_iter(tmp_path / "iter", states)
    state = grainmix.import_maxtext(folder, string, seed=5, shuffle=shuffle)
    once = {**grainmix.load_mixture(string).to_dict(), "max_epochs": 1}
    options = {"tokenizer": "bytes", "add_bos": False, "add_eos": False, "shuffle": shuffle}
    loader = grainmix.Loader(once, global_batch_size=2, seq_len=4, **options)
    rest = bytes(tokens_of(resumed(loader, state)).tolist()).decode()
    seen += [rest[at : at + 4] for at in range(0, len(rest), 4)]
    assert sorted(seen) == sorted(text for name in names for text in texts[name])


def test_the_command_writes_a_checkpoint_that_orbax_restores(tmp_path, sources):
    folder = write_iter(tmp_path / "50/iter", RUNS["2"]["iter"])
    (tmp_path / "mix.json").write_text(json.dumps(sources))
    config = tmp_path / "job.yml"
    config.write_text(
        "grain_train_mixture_config_path: mix.json\ndata_shuffle_seed: 7\nnum_epoch: 10\n"
        "tokenize_train_data: false\ngrain_worker_count: 0\non_change: strict\n"
    )
    command = ("import-maxtext", folder, config, "--out", tmp_path / "data", "--json")
    summary = json.loads(run_cli(*command).stdout)
    assert (summary["step"], summary["lanes"]) == (51, 4)
    assert sum(s["records"] for s in summary["sources"].values()) == trained_on(2).total()
    assert "is in use" in run_cli(*command).stderr

    batches = iter(grainmix.loaders_from_config(config)[0])
    with ocp.Checkpointer(grainmix.MixtureCheckpointHandler()) as checkpointer:
        checkpointer.restore(tmp_path / "data", args=grainmix.MixtureRestore(batches))
    assert batches.step == 51
    assert not batches.report.changed
    passes = {"web": 1, "code": 1, "math": 3}
    rest = rest_of_run(capped(sources, passes), batches.get_state(), seed=7)
    assert trained_on(2) + rest == each(passes)


WHOLE = RUNS["0"]["iter"][0]
WORKERS = RUNS["2"]["iter"][0]
MIXER = WHOLE["parent"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({**WHOLE, "next_row": 3}, r"process_1-of-2\.json: .*next_row is 3"),
        ({**WHOLE, "parent": {"parent": MIXER, "next_index_in_buffer": 1}}, "partly delivered"),
        ({"parent_state": MIXER, "remainder_slices": {}}, "concat_then_split"),
        ({**WHOLE, "parent": {**MIXER, "stop": True}}, "had ended or failed"),
        ({**WHOLE, "counter": 416}, "416 packed rows"),
        (WORKERS, "has 2 workers"),
        ({**WORKERS, "exhausted": [0, 1]}, "run out of data"),
        ({**WORKERS, "iterators_in_use_indices": [0, 0]}, "not the state of MaxText"),
        ({**WHOLE, "parent": {**MIXER, "parents": {"web": {"next_index": 1}}}}, "has sources web,"),
        ({**WHOLE, "parent": {**MIXER, "parents": [{"next_index": 1}] * 3}}, "3 unnamed"),
        ({**WHOLE, "parent": {"next_index": -1}}, "not the state of MaxText"),
        ({"next_index": 3, "buffer": [1]}, 'has "buffer", "next_index"'),
        ([], "not the state of MaxText"),
    ],
)
def test_a_state_that_cannot_be_continued_exactly_is_refused(tmp_path, sources, second, message):
    folder = write_iter(tmp_path / "iter", [WHOLE, second])
    with pytest.raises(grainmix.GrainmixError, match=message):
        grainmix.import_maxtext(folder, sources, seed=7)


def test_a_folder_that_is_not_one_whole_checkpoint_is_refused(tmp_path, sources):
    def refused(message):
        with pytest.raises(grainmix.GrainmixError, match=message):
            grainmix.import_maxtext(tmp_path / "iter", sources, seed=7)

    refused("No such file")
    folder = write_iter(tmp_path / "iter", [])
    refused("holds no process_0-of-N")
    (folder / "process_0-of-2.json").write_text(json.dumps(WHOLE))
    refused(r"lacks process_1-of-2\.json")
    (folder / "process_1-of-2.json").write_text(json.dumps(WHOLE)[:40])
    refused(r"process_1-of-2\.json, line 1")
    (folder / "process_0-of-4.json").write_text("{}")
    refused("mixes files of 2, 4 hosts")


def test_sources_that_maxtext_cannot_have_read_in_whole_passes_are_refused(tmp_path, corpus):
    folder = write_iter(tmp_path / "iter", [{"next_index": 5}])
    sliced = corpus.add("a", lengths(20)).mixture({"a": {"slice": ":10"}})
    with pytest.raises(grainmix.GrainmixError, match="no slice"):
        grainmix.import_maxtext(folder, sliced, seed=0)

    size = 2**16 + 1
    ends = (grain.experimental.index_shuffle(k, size - 1, 0, 4) for k in (0, size - 1))
    assert len(set(ends)) == 1
    path = write_array_record(tmp_path / "odd.array_record", [b""] * size, "group_size:4096")
    with pytest.raises(grainmix.GrainmixError, match="65,537 records"):
        grainmix.import_maxtext(folder, path, seed=0)
