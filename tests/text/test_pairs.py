"""Preference pairs are never separated, and resume as other records do."""

import json

import jax
import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import assert_resumes, lengths, plain, resumed, take
from tests.text.tools import PLAIN, answer, letters, read_all, spelled, user

KEYS = {"chosen": "c", "rejected": "r"}
WITH_PROMPT = {"prompt": "p", **KEYS}
ASKED = [user("a"), answer("b"), user("q")]
AS_TEXT = ("<s>Is it ", "so?</s>", "not?</s>")
AS_CHAT = ("<user>q<end><assistant>", "yes<end>", "yet<end>")
AS_LONG_CHAT = ("<user>a<end><assistant>b<end>" + AS_CHAT[0], *AS_CHAT[1:])


def both(before):
    return {"c": [*before, answer("yes")], "r": [*before, answer("yet")]}


@pytest.mark.parametrize(
    ("record", "keys", "expected"),
    [
        ({"p": "Is it ", "c": "so?", "r": "not?"}, {}, AS_TEXT),
        ({"c": "Is it so?", "r": "Is it not?"}, {}, AS_TEXT),
        ({"p": "q", "c": "yes", "r": "yet"}, {}, ("<s>q", "yes</s>", "yet</s>")),
        ({"p": "q", "c": "yes", "r": "yet"}, {"as_chat": True}, AS_CHAT),
        ({"p": ASKED, **both([])}, {}, AS_LONG_CHAT),
        (both(ASKED), {}, AS_LONG_CHAT),
        ({"p": "q", **both([user("q")])}, {}, AS_CHAT),
        ({"p": "q", **both([])}, {}, AS_CHAT),
        ({"p": ASKED, **both(ASKED)}, {}, AS_LONG_CHAT),
        ({"p": ASKED, "c": "yes", "r": "yet"}, {}, AS_LONG_CHAT),
        (
            {
                "p": [{"from": "human", "value": "q"}],
                "c": {"from": "gpt", "value": "yes"},
                "r": {"from": "gpt", "value": "yet"},
            },
            {},
            AS_CHAT,
        ),
    ],
)
def test_every_form_of_a_pair_gives_a_prompt_and_two_answers(record, keys, expected):
    entry = {"data": [record], **(WITH_PROMPT if "p" in record else KEYS), **keys}
    (pair,) = read_all(entry, PLAIN)
    assert tuple(map(spelled, (pair.prompt, pair.chosen, pair.rejected))) == expected
    assert pair.loss_tokens == len(pair.chosen) + len(pair.rejected)


def test_a_pair_with_one_bad_answer_is_skipped_whole():
    data = [{"p": "a", "c": "b", "r": None}, {"p": "c", "c": "d", "r": "e"}]
    mixture = {"s": {"data": data, "max_epochs": 1, **WITH_PROMPT}}
    (record,) = grainmix.mix(mixture, tokenizer=letters(), on_bad_record="skip")
    assert spelled(record.value.ids) == "<s>cd</s>e</s>"


def test_the_padding_of_a_blend_is_a_pair_without_loss():
    source = {"data": [{"p": [1], "c": [2], "r": [3, 4]}], **WITH_PROMPT}
    padding = grainmix.blend({"s": source}).padded_to(2)[1].value
    assert (padding.rejected.tolist(), padding.loss_tokens) == ([3, 4], 0)


def numbered(count, first):
    """Pairs of uneven lengths, in which no id occurs twice."""
    sizes = lengths(3 * count, mean=4, seed=first)
    parts = np.split(np.arange(first, first + sum(sizes)), np.cumsum(sizes)[:-1])
    return [dict(zip("pcr", plain(parts[k : k + 3]), strict=True)) for k in range(0, 3 * count, 3)]


DATA = {"a": numbered(30, 1000), "b": numbered(20, 2000)}


def loader(weights=(2, 1), **options):
    sources = {
        name: {"data": DATA[name], "weight": weight, **WITH_PROMPT}
        for name, weight in zip(DATA, weights, strict=True)
    }
    options = {"global_batch_size": 4, "seq_len": 10, "max_prompt_length": 4} | options
    options.setdefault("overflow", "truncate")
    return grainmix.Loader({"sources": sources, "max_epochs": 1}, **options)


def pairs_of(batches):
    names = ("prompt", "chosen", "rejected")
    found = [
        [batch[f"{name}_ids"][row][batch[f"{name}_mask"][row] > 0].tolist() for name in names]
        for batch in batches
        for row in range(len(batch["prompt_ids"]))
    ]
    return sorted(pair for pair in found if pair[0])


def expected(prompt=4, answer=6):
    records = DATA["a"] + DATA["b"]
    return sorted([r["p"][-prompt:], r["c"][:answer], r["r"][:answer]] for r in records)


def test_a_loader_gives_the_arrays_of_maxtexts_dpo():
    data = [{"p": [1, 2], "c": [3], "r": [4, 9]}, {"p": [1, 2, 3, 4], "c": [5, 6, 7, 8], "r": [9]}]
    mixture = {"s": {"data": data, "max_epochs": 1, "overflow": "truncate", **WITH_PROMPT}}
    (batch,) = grainmix.Loader(mixture, global_batch_size=3, seq_len=6, shuffle=False, pad_id=9)
    assert plain(batch) == {
        "prompt_ids": [[9, 1, 2], [2, 3, 4], [9, 9, 9]],
        "prompt_mask": [[0, 1, 1], [1, 1, 1], [0, 0, 0]],
        "chosen_ids": [[3, 9, 9], [5, 6, 7], [9, 9, 9]],
        "chosen_mask": [[1, 0, 0], [1, 1, 1], [0, 0, 0]],
        "rejected_ids": [[4, 9, 9], [9, 9, 9], [9, 9, 9]],
        "rejected_mask": [[1, 1, 0], [1, 0, 0], [0, 0, 0]],
    }
    assert {array.dtype for array in batch.values()} == {np.dtype(np.int32)}


@pytest.mark.parametrize("overflow", ["truncate", "drop"])
def test_long_pairs_are_truncated_or_dropped_and_counted(overflow):
    with iter(loader(overflow=overflow)) as batches:
        found, stats = pairs_of(batches), batches.stats()
    whole = expected(99, 99)
    fitting = [pair for pair in expected() if pair in whole]
    assert found == (fitting if overflow == "drop" else expected())
    total = {key: stats["a"][key] + stats["b"][key] for key in stats["a"] if "_" in key}
    fate = "dropped" if overflow == "drop" else "truncated"
    sizes = [sum(len(part) for pair in pairs for part in pair) for pairs in (whole, found)]
    assert total[f"{fate}_records"] == len(whole) - len(fitting) > 0
    assert total[f"{fate}_tokens"] == sizes[0] - sizes[1]


def test_pairs_resume_exactly():
    assert_resumes(loader(lanes=2), 14)


def test_each_pair_comes_once_through_a_change_of_weights_hosts_and_batch():
    with iter(loader(lanes=2)) as batches:
        seen, state = take(batches, 3), batches.get_state()
    for host in range(3):
        changed = loader((1, 5), global_batch_size=6, host_index=host, host_count=3)
        with resumed(changed, state) as batches:
            seen += batches
    assert pairs_of(seen) == expected()


def test_a_sharded_batch_has_the_same_pairs():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    sharded, local = (take(loader(sharding=s, provenance=True), 2) for s in (sharding, None))
    assert plain(sharded) == plain(local)
    assert local[0]["source_ids"].shape == (4, 1)


def test_trace_replays_a_run_of_pairs(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, DATA["a"])))
    mixture = {"a": {"path": tmp_path / "a.jsonl", "weight": 1, **WITH_PROMPT}}
    with iter(
        grainmix.Loader(mixture, global_batch_size=2, seq_len=9, overflow="truncate")
    ) as batches:
        last = take(batches, 3)[-1]
        (folder := tmp_path / "run/3/data").mkdir(parents=True)
        batches.snapshot().write(folder)
    traced = grainmix.trace(tmp_path / "run", step=2)
    found = sorted(DATA["a"][piece["index"]]["c"][0] for piece in traced["pieces"])
    assert found == sorted(last["chosen_ids"][:, 0])


def test_pairs_are_refused_where_they_would_be_trained_on_as_text(tmp_path):
    pairs = {"data": DATA["a"], "weight": 1, **WITH_PROMPT}
    text = {"data": [[1, 2]], "weight": 1}
    shape = {"global_batch_size": 1, "seq_len": 8}
    with pytest.raises(GrainmixError, match='source "t": preference pairs have arrays of their'):
        next(iter(grainmix.Loader({"p": pairs, "t": text}, **shape)))
    with iter(grainmix.Loader({"t": text}, **shape)) as batches:
        next(batches)
        with pytest.raises(GrainmixError, match='source "p": preference pairs'):
            batches.update({"p": pairs, "t": text})
    with pytest.raises(GrainmixError, match="cannot be packed"):
        grainmix.pack({"p": pairs}, tmp_path, seq_len=8)
    with pytest.raises(GrainmixError, match="no room for an answer"):
        loader(max_prompt_length=10)
