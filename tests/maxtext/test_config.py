"""Job configs: MaxText's meanings, and files as people save them."""

import json
import subprocess
import sys

import pytest
import yaml

import grainmix
from grainmix.maxtext.config import load_config
from tests.support import ROOT, lengths, plain, resumed, take, tokens_of, write_array_record

JOB = """\
# a comment
grain_train_mixture_config_path: grain_mixture.json
tokenize_train_data: false
max_target_length: 32
per_device_batch_size: 4
grain_worker_count: 0
base_emb_dim: 2048
logical_axis_rules: [['embed', ['fsdp']]]
"""


@pytest.fixture
def job(corpus):
    corpus.add("a", lengths(40, seed=1)).add("b", lengths(400, seed=2)).write({"a": 1, "b": 1})
    (corpus.folder / "job.yml").write_text(JOB)
    return corpus.folder / "job.yml"


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ("", {}),
        ("use_truncation=true data_shuffle_seed=3", {"overflow": "truncate", "seed": 3}),
        ("use_truncation=true overflow=drop", {"overflow": "drop"}),
        ("packing=false enable_data_shuffling=False", {"packing": "none", "shuffle": False}),
        ("grain_packing_type=concat_then_split use_truncation=true", {"packing": "concat"}),
        ("max_segments_per_seq=2 lanes=2", {"max_segments_per_seq": 2, "lanes": 2}),
        ("gradient_accumulation_steps=3", {"global_batch_size": 12}),
        ("global_batch_size=6 provenance=true", {"global_batch_size": 6, "provenance": True}),
    ],
)
def test_keys_give_the_batches_of_the_loader_that_they_mean(job, corpus, overrides, options):
    train, evaluation = grainmix.loaders_from_config(job, *overrides.split())
    mixture = corpus.mixture({"a": 1, "b": 1}, max_epochs=1, stop="first_exhausted")
    options = {"global_batch_size": 4, "seq_len": 32, **options}
    assert plain(list(train)) == plain(list(grainmix.Loader(mixture, **options)))
    assert evaluation is None


def test_the_run_ends_when_a_source_has_done_its_epochs_unless_the_mixture_says(job, corpus):
    def records(*overrides):
        batches = iter(grainmix.loaders_from_config(job, *overrides)[0])
        take(batches, 300)
        return {name: stats["records"] for name, stats in batches.stats().items()}

    assert records("num_epoch=2") == {"a": 80, "b": pytest.approx(80, abs=4)}
    assert min(records("num_epoch=null").values()) > 400
    corpus.write({"a": {"weight": 1, "max_epochs": 3}, "b": 1}, stop="never_exhausted")
    assert records() == {"a": 120, "b": 400}


def test_the_column_and_the_epochs_hold_through_a_watched_edit_and_a_resume(tmp_path):
    for name, first in (("a", 100), ("b", 200)):
        records = ({"text": [1], "ids": [first + k]} for k in range(50))
        write_array_record(tmp_path / f"{name}.array_record", records)
    sources = {name: {"path": f"{name}.array_record", "weight": 1} for name in "ab"}
    (tmp_path / "grain_mixture.json").write_text(json.dumps({"a": sources["a"]}))
    (tmp_path / "job.yml").write_text(JOB + "train_data_columns: [ids]\nwatch: 2\npacking: false")
    batches = iter(grainmix.loaders_from_config(tmp_path / "job.yml")[0])
    delivered = take(batches, 3)
    assert batches.report.cause == "start"
    (tmp_path / "grain_mixture.json").write_text(json.dumps({"b": sources["b"]}))
    delivered += take(batches, 3)
    again = resumed(grainmix.loaders_from_config(tmp_path / "job.yml")[0], batches.get_state())
    assert not again.report.changed
    tokens = tokens_of(delivered + take(again, 100))
    assert set(tokens[:16] // 100) == {1}
    assert sorted(tokens[16:]) == list(range(200, 250))


def test_evaluation_is_one_unshuffled_pass_with_its_own_batch_and_column(job, tmp_path):
    texts = [f"text {k}" for k in range(9)]
    write_array_record(tmp_path / "held out.array_record", ({"q": t, "text": ""} for t in texts))
    overrides = "eval_data_columns=['q'] tokenizer_path=bytes add_bos=false packing=false"
    _, evaluation = grainmix.loaders_from_config(
        job,
        *overrides.split(),
        f"grain_eval_files={tmp_path}/held *",
        "eval_per_device_batch_size=2",
    )
    batches = list(evaluation)
    assert [batch["inputs"].shape for batch in batches] == [(2, 32)] * 5
    assert tokens_of(batches).tolist() == [i for text in texts for i in (*text.encode(), 257)]


def test_the_batch_counts_devices(job):
    config = load_config(job, "per_device_batch_size=0.25", "gradient_accumulation_steps=2")
    assert (config.batch_size(64), config.batch_size(64, evaluating=True)) == (32, 16)
    with pytest.raises(grainmix.GrainmixError, match=r"0\.25 makes 1\.5 rows on 6 devices"):
        config.batch_size(6)


def test_a_file_wins_over_its_base_and_an_override_over_both(job, tmp_path):
    (tmp_path / "models").mkdir()
    job.write_text("base_config: base.yml\nsteps: -1\n" + JOB)
    child = tmp_path / "models/large.yml"
    child.write_text("base_config: ../job.yml\nmax_target_length: 64\nlearning_rate: 1e-3\n")
    config = load_config(child, "per_device_batch_size=2", "learning_rate_schedule_steps=1_000")
    assert (config.max_target_length, config.batch_size(1), config.total_steps) == (64, 2, 1000)
    assert (config.get("learning_rate", 0), config.get("base_emb_dim", 0)) == (0.001, 2048)
    assert list(config.train_mixture().leaves) == ["a", "b"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_saved_another_way_reads_the_same(job, encoding):
    clean = load_config(job).options()
    job.write_bytes(f"---\n{JOB}# é\n".replace("\n", " \r\n").encode(encoding))
    assert load_config(job).options() == clean


def test_paths_take_the_home_folder_and_variables(job, monkeypatch):
    monkeypatch.setenv("HOME", str(job.parent))
    monkeypatch.setenv("NAME", "grain_mixture")
    config = load_config("~/job.yml", "grain_train_mixture_config_path=~/${NAME}.json")
    assert config.train_mixture().file == str(job.parent / "grain_mixture.json")


BOMB = "a0: &a0 {k: 0}\n" + "".join(
    f"a{k + 1}: &a{k + 1} {{<<: [{f'*a{k}, ' * 9}]}}\n" for k in range(12)
)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("max_target_length: 64", 'line 9: "max_target_length" is given twice, here and on line 4'),
        ("a: [1, 2\nb: 3", "line 10: .* from line 9"),
        ("\tsteps: 3", "line 9: found character"),
        ("a: \x07", "line 9: a control character"),
        ("day: 2026-13-45", 'line 9: "2026-13-45" is no timestamp'),
        ("a: !!python/name:os.getcwd", "line 9: could not determine a constructor"),
        ("a: " + "[" * 100, "line 9: nested over 40 deep"),
        ("a: &a [*a]", "line 9: over the limit"),
        (BOMB, "over the limit of 100,000 values"),
        ("#" * 2_000_000, "over the limit of 1 MB"),
        ("base_config: job.yml", "line 9: base_config goes in a circle"),
        ("base_config: gone.yml", r"line 9: base_config .*gone\.yml is missing"),
        ("lanes: 0", "line 9: lanes: found 0"),
        ("lanes: true", "line 9: lanes: found True"),
        ("steps: -1", "line 9: steps is -1"),
        ("grain_packing_type: bestfit", 'line 9: .*Did you mean "best_fit"'),
        ("train_data_columns: [chosen, rejected]", "line 9: train_data_columns: names 2 columns"),
        ("grain_train_file: a", 'line 9: .* grain_train_file. Did you mean "grain_train_files"'),
        ("num_epochs: 3", 'line 9: .*"num_epochs". Did you mean "num_epoch"'),
        ("pakcing: false", 'line 9: .*Did you mean "packing"'),
        ("Use-Truncation: true", 'line 9: .*Did you mean "use_truncation"'),
        ("grainmix.wach: 5", 'line 9: .*Did you mean "watch"'),
        ("dpo: {max_prompt_lenght: 5}", 'line 9: .*Did you mean "dpo.max_prompt_length"'),
        ("use_audio: true\ndataset_type: hf", "line 9: .* use_audio.*\n.*line 10: .* dataset_type"),
        ("training_objective: block_diffusion", "line 9: .* training_objective"),
        ("use_sft: true\ntrain_data_columns: [a, b]", r"line 10: .*With use_sft, name \[messages"),
        ("use_dpo: true", r"With use_dpo, name \[chosen"),
        ("grain_file_type: mmap\nreset_attention_mask: false", "line 10: .* reset_attention_mask"),
        ("dataset_type: olmo_grain", "olmo_index_path"),
        ("enable_rampup_batch_size: true", "line 9: a batch of 4 rows does not reach 4"),
        ("enable_rampup_batch_size: true\nglobal_batch_size: 8", "line 10: .* cannot be ramped"),
        ("grain_eval_files: a/*", "tokenize_eval_data is true and tokenizer_path is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_refused_with_its_file_and_line(job, more, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "maxtext", None)  # it would supply a tokenizer
    job.write_text(JOB + more)
    with pytest.raises(grainmix.GrainmixError, match=rf"job\.yml.*{message}"):
        grainmix.loaders_from_config(job)


@pytest.mark.parametrize("overrides", ["lanes", "lanes=two", "lanes=1 lanes=2", "lanes=[1}"])
def test_a_faulty_override_is_named(job, overrides):
    with pytest.raises(grainmix.GrainmixError, match='override "lanes'):
        load_config(job, *overrides.split())


def test_a_misspelt_data_key_is_refused_in_an_override_and_in_a_mapping(job):
    for config in ((job, "max_target_lenght=8"), ({"max_target_lenght": 8},)):
        with pytest.raises(grainmix.GrainmixError, match='Did you mean "max_target_length"'):
            grainmix.loaders_from_config(*config)


@pytest.mark.parametrize(
    ("base", "is_cut"), [("base.yml", False), ("team.yml", True)], ids=["MaxText's", "the user's"]
)
def test_only_the_users_own_use_truncation_cuts_documents(job, corpus, base, is_cut):
    (job.parent / base).write_text("use_truncation: true")
    job.write_text(f"base_config: {base}\n{JOB}")
    corpus.write({"a": 1})
    tokens = sorted(tokens_of(grainmix.loaders_from_config(job)[0]))
    kept = [ids[:32] if is_cut else ids for ids in corpus.records["a"]]
    assert max(map(len, corpus.records["a"])) > 32
    assert tokens == [token for ids in kept for token in ids]


def test_use_truncation_in_a_config_that_maxtext_has_filled_in_cuts_nothing(job, corpus):
    keys = yaml.safe_load(JOB) | {"grain_train_mixture_config_path": str(corpus.write({"a": 1}))}
    resolved = keys | {"use_truncation": True, "global_batch_size_to_train_on": 4}
    assert sorted(tokens_of(grainmix.loaders_from_config(resolved)[0])) == corpus.ids("a").tolist()
    asked, _ = grainmix.loaders_from_config(resolved, "use_truncation=true")
    assert len(tokens_of(asked)) < len(corpus.ids("a"))


@pytest.mark.parametrize(
    ("keys", "overrides", "fits"),
    [
        ("", [], False),
        ("vocab_size: 30_000_000", [], True),
        ("model_name: large", [], True),
        ("model_name: large", ["vocab_size=1000"], False),
        ("student_overrides: {model_name: large}", [], True),
        ("model_name: elsewhere", [], True),
        ("model_name: elsewhere\nvocab_size: 1000", [], False),
    ],
)
def test_ids_must_fit_the_vocabulary_of_the_config_or_its_model(job, keys, overrides, fits):
    (job.parent / "base.yml").write_text("vocab_size: 32_000")
    (job.parent / "models").mkdir()
    (job.parent / "models/large.yml").write_text("vocab_size: 30_000_000")
    job.write_text(f"base_config: base.yml\n{JOB}{keys}")
    if fits:
        assert tokens_of(grainmix.loaders_from_config(job, *overrides)[0]).min() > 32_000
    else:
        with pytest.raises(grainmix.GrainmixError, match="vocab"):
            list(grainmix.loaders_from_config(job, *overrides)[0])


def test_the_example_config_is_read_without_jax_or_grain():
    code = (
        "import sys; from grainmix.maxtext.config import load_config;"
        "print(load_config('configs/tpu_job.yml').watch, {'jax', 'grain'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"10 set()\n"
