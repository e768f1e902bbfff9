"""MaxText's keys for file types, fine-tuning and ramp-up, and where its files are looked for."""

import enum
import json
import sys

import numpy as np
import pytest

import grainmix
from grainmix.maxtext.config import load_config
from tests.formats import writers
from tests.support import lengths, plain, take, tokens_of

BASE = {"max_target_length": 32, "per_device_batch_size": 2, "grain_worker_count": 0}
BASE |= {"grain_worker_count_eval": 0, "tokenizer_path": "bytes"}
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaders(**keys):
    return grainmix.loaders_from_config(BASE | keys)


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def sorted_tokens(batches, **options):
    return sorted(tokens_of(batches, **options).tolist())


def test_a_resolved_config_reads_as_its_file_does(corpus):
    kind = enum.Enum("DatasetType", {"GRAIN": "grain"})
    file = corpus.add("a", lengths(20)).write({"a": 1})
    keys = BASE | {"grain_train_mixture_config_path": str(file), "tokenize_train_data": False}
    (corpus.folder / "job.yml").write_text(json.dumps(keys))
    resolved = keys | {"dataset_type": kind.GRAIN, "train_data_columns": ("text",), "hf_path": None}
    resolved |= {"global_batch_size_to_train_on": 2, "max_target_lengths": 1}  # MaxText has checked
    from_file, from_mapping = (
        grainmix.loaders_from_config(config, "grainmix.lanes=2")[0]
        for config in ("job.yml", resolved)
    )
    assert plain(list(from_mapping)) == plain(list(from_file))


def test_megatron_weights_count_tokens_and_rows_are_full(tmp_path):
    writers.megatron(tmp_path / "short", writers.documents(300, first=1, mean=4))
    writers.megatron(tmp_path / "long", writers.documents(100, first=10_000, mean=40))
    train, _ = loaders(
        grain_file_type="mmap", grain_train_files="short,1;long,3", tokenizer_path=""
    )
    batches = iter(train)
    assert len(tokens_of(take(batches, 40), truncated=True)) == 40 * 2 * 32
    short, long = (batches.stats()[name]["tokens"] for name in ("short", "long"))
    assert short / (short + long) == pytest.approx(0.25, abs=0.03)


def test_a_megatron_split_gives_training_and_evaluation_different_documents(tmp_path):
    documents = writers.documents(30)
    writers.megatron(tmp_path / "a", documents[:10])
    writers.megatron(tmp_path / "b", documents[10:])
    files = dict.fromkeys(("grain_train_files", "grain_eval_files"), "indices|a:b")
    train, evaluation = loaders(grain_file_type="mmap_npy", mmap_npy_split="80,10,10", **files)
    assert sorted_tokens(evaluation, eos=writers.EOS) == sorted(np.concatenate(documents[24:27]))
    # As in MaxText, num_epoch does not end it.
    trained = tokens_of(take(iter(train), 30), truncated=True)
    assert (len(trained), set(trained)) == (30 * 64, set(np.concatenate(documents[:24])))
    with pytest.raises(grainmix.GrainmixError, match="no documents to evaluation"):
        loaders(grain_file_type="mmap_npy", mmap_npy_split="100", **files)


def test_an_olmo_index_gives_a_source_for_each_label_weighted_by_tokens(tmp_path):
    files = []
    for name, label, first, count in (
        ("a", "web", 10, 60),
        ("b", "web", 2000, 60),
        ("c", "code", 9000, 40),
    ):
        ids = np.concatenate([[*ids, 1] for ids in writers.documents(count, first)])
        ids.astype("uint32").tofile(tmp_path / f"{name}.npy")
        files.append({"path": f"/elsewhere/{name}.npy", "label": label, "n_tokens": len(ids)})
    (tmp_path / "index.json").write_text(json.dumps({"dtype": "uint32", "files": files}))
    keys = {"dataset_type": "olmo_grain", "olmo_index_path": "index.json", "separator": 1}
    keys |= {"olmo_path_remap_from": "/elsewhere", "olmo_path_remap_to": str(tmp_path)}
    assert not loaders(**keys, olmo_apply_ngram_filter=False)[0].mixture.mask_repeats
    batches = iter(loaders(**keys)[0])
    assert all(source.mask_repeats for source in batches.mixture.leaves.values())
    take(batches, 500)
    passes = {name: stats["passes"] for name, stats in batches.stats().items()}
    assert passes == pytest.approx({"web": passes["code"], "code": passes["web"]}, rel=0.05)
    (tmp_path / "index.json").write_text("{}")
    with pytest.raises(grainmix.GrainmixError, match=r"index\.json is not an OLMo index"):
        loaders(**keys, olmo_apply_ngram_filter=False)


def test_olmo_rows_without_packing_are_full_and_one_segment(tmp_path):
    np.tile(np.array([5, 6, 7, 1], np.uint32), 100).tofile(tmp_path / "a.npy")
    files = [{"path": str(tmp_path / "a.npy"), "label": "web", "n_tokens": 400}]
    (tmp_path / "index.json").write_text(json.dumps({"dtype": "uint32", "files": files}))
    keys = {"dataset_type": "olmo_grain", "olmo_index_path": "index.json", "separator": 1}
    batch = next(iter(loaders(**keys, packing=False)[0]))
    assert (batch["inputs_segmentation"] == 1).all()
    assert (batch["inputs_position"] == np.arange(32)).all()
    assert (batch["targets_segmentation"] == (batch["inputs"] != 1)).all()


def test_a_file_that_an_olmo_index_lists_again_is_read_as_often(tmp_path):
    files = []
    for name, first, times in (("a", 10, 1), ("b", 5000, 3)):
        ids = np.concatenate([[*ids, 1] for ids in writers.documents(60, first)])
        ids.astype("uint32").tofile(tmp_path / f"{name}.npy")
        files += [{"path": f"{name}.npy", "label": "web", "n_tokens": len(ids)}] * times
    (tmp_path / "index.json").write_text(json.dumps({"dtype": "uint32", "files": files}))
    keys = {"dataset_type": "olmo_grain", "olmo_index_path": "index.json", "separator": 1}
    tokens = tokens_of(take(iter(loaders(**keys, olmo_apply_ngram_filter=False)[0]), 500))
    assert np.mean(tokens[tokens > 1] >= 5000) == pytest.approx(0.75, abs=0.02)


def test_tfrecord_files_are_found_by_the_keys_of_tfds(tmp_path):
    for split, text in (("train", "ab"), ("validation", "cd")):
        written = writers.tfrecord(tmp_path / split, [{"text": text}])
        (folder := tmp_path / "c4/en/3.1.0").mkdir(parents=True, exist_ok=True)
        type(folder)(written).rename(folder / f"c4-{split}.tfrecord-00000-of-00001")
    train, evaluation = loaders(
        grain_file_type="tfrecord", dataset_path=str(tmp_path), eval_interval=9
    )
    assert (sorted_tokens(train), sorted_tokens(evaluation)) == (
        [*b"ab", 256, 257],
        [*b"cd", 256, 257],
    )


def test_named_parquet_files_win_over_a_hub_path(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"body": ["ab"]}), tmp_path / "a.parquet")
    keys = {"grain_file_type": "parquet", "hf_path": "someone/data", "train_data_columns": ["body"]}
    assert sorted_tokens(loaders(**keys, grain_train_files="*.parquet")[0]) == [*b"ab", 256, 257]
    (source,) = load_config(keys).train_mixture().leaves.values()
    assert source.path == ("hf://datasets/someone/data/**/*train*.parquet",)


def scored_text(loader):
    (batch,) = loader
    ids = batch["targets"][batch["targets_segmentation"] > 0]
    return bytes(ids[ids < 256].tolist()).decode()


@pytest.mark.parametrize(
    "columns", [["messages"], ["completion", "prompt"], ["question", "answer"]]
)
def test_sft_makes_a_chat_of_its_columns_and_scores_what_the_config_says(tmp_path, columns):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    record = {"messages": turns, "prompt": "Q", "completion": "A", "question": "Q", "answer": "A"}
    write_lines(tmp_path / "chats.jsonl", [{column: record[column] for column in columns}])
    (tmp_path / "template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    keys = {"use_sft": True, "train_data_columns": columns, "grain_train_files": "chats.jsonl"}
    keys["allow_unused"] = ["eos_token"]  # the template has none
    answers, _ = loaders(**keys, chat_template=TEMPLATE, sft_train_on_completion_only=True)
    everything, _ = loaders(**keys, chat_template_path="template.json")
    assert scored_text(answers) == "A;"
    assert scored_text(everything).endswith("ser:Q;assistant:A;")


def test_what_a_source_says_wins_over_the_sft_keys(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"p": "Q", "c": "A"}])
    source = {"path": "a.jsonl", "prompt": "p", "completion": "c", "train_on": "answers"}
    (tmp_path / "m.json").write_text(json.dumps({"a": source}))
    assert scored_text(loaders(use_sft=True, grain_train_mixture_config_path="m.json")[0]) == "A"


@pytest.mark.parametrize(
    "record",
    [{"p": [5, 6, 7], "c": [8], "r": [9, 4]}, {"c": [5, 6, 7, 8], "r": [5, 6, 7, 9, 4]}],
)
def test_dpo_gives_maxtexts_arrays(tmp_path, record):
    write_lines(tmp_path / "pairs.jsonl", [record])
    keys = {"use_dpo": True, "train_data_columns": list(record), "tokenize_train_data": False}
    shape = {"dpo": {"max_prompt_length": 4}, "max_target_length": 7, "per_device_batch_size": 1}
    (batch,) = loaders(**keys, **shape, grain_train_files="pairs.jsonl")[0]
    assert plain(batch) == {
        **{"prompt_ids": [[0, 5, 6, 7]], "chosen_ids": [[8, 0, 0]], "rejected_ids": [[9, 4, 0]]},
        **{"prompt_mask": [[0, 1, 1, 1]], "chosen_mask": [[1, 0, 0]], "rejected_mask": [[1, 1, 0]]},
    }


@pytest.mark.parametrize(
    "entry",
    [{"step": 3}, {"step": 1, "ramp": 4}, {"tokens": 200}],
    ids=["at a stage", "over a stage", "in tokens"],
)
def test_a_ramp_up_joins_the_mixtures_own_schedule(corpus, entry):
    corpus.add("a", lengths(200)).add("b", lengths(200))
    file = corpus.write({"a": 1, "b": 0}, schedule=[entry | {"weights": {"a": 0, "b": 1}}])
    keys = {"grain_train_mixture_config_path": str(file), "tokenize_train_data": False}
    ramp = {
        "per_device_batch_size_start": 2,
        "per_device_batch_size": 6,
        "global_rampup_samples": 10,
    }
    batches = take(iter(loaders(**keys, **ramp, enable_rampup_batch_size=True)[0]), 12)
    assert [len(batch["inputs"]) for batch in batches] == [2] * 3 + [4] * 2 + [6] * 7
    assert [list(corpus.tokens_by_source([batches[k]])) for k in (0, -1)] == [["a"], ["b"]]


def test_evaluation_can_use_the_holdout(corpus):
    file = corpus.add("a", lengths(30)).write({"a": 1}, holdout=4)
    keys = {"tokenize_train_data": False, "use_truncation": False, "eval_per_device_batch_size": 1}
    train, held = loaders(
        **keys, grain_train_mixture_config_path=str(file), grain_eval_files="holdout"
    )
    assert {batch["inputs"].shape for batch in held} == {(1, 32)}
    assert sorted_tokens([*train, *held]) == corpus.ids("a").tolist()


@pytest.mark.parametrize("job", ["maxtext/configs/post_train/job.yml", "elsewhere/job.yml"])
@pytest.mark.parametrize(
    "name", ["t.model", "assets/t.model", "src/maxtext/assets/tokenizers/t.model"]
)
def test_base_configs_and_tokenizers_are_found_from_maxtexts_folders(
    tmp_path, monkeypatch, job, name
):
    files = {
        "maxtext/configs/base.yml": "dataset_type: synthetic\nmax_target_length: 16",
        "maxtext/configs/post_train/parent.yml": f"base_config: base.yml\ntokenizer_path: {name}",
        "maxtext/assets/tokenizers/t.model": "",
        job: "base_config: post_train/parent.yml",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setitem(sys.modules, "maxtext", None)
    if job.startswith("elsewhere"):
        with pytest.raises(grainmix.GrainmixError, match="set MAXTEXT_CONFIGS_DIR"):
            load_config(job)
        monkeypatch.setenv("MAXTEXT_CONFIGS_DIR", str(tmp_path / "maxtext/configs"))
    config = load_config(job)
    assert config.max_target_length == 16
    assert config.tokenizer == str(tmp_path / "maxtext/assets/tokenizers/t.model")
    assert load_config(job, "tokenizer_path=someone/t.model").tokenizer == "someone/t.model"
