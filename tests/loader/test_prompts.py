"""Prompts for RL: records that stay owed, connected hosts, and sources of prompts alone."""

import json
import random
from collections import Counter

import pytest

import grainmix
from grainmix import GrainmixError, merge_states, mix
from tests.support import chat_tokenizer, on_hosts, plain, resumed, take


def numbers(epochs=1, **weights):
    sources = {
        name: {"data": [[k] * (1 + k % 7) for k in range(size)], "weight": weight}
        for (name, weight), size in zip(
            (weights or {"a": 3, "b": 1}).items(), (61, 37), strict=False
        )
    }
    return {"sources": sources, "max_epochs": epochs}


def everything(epochs):
    sizes = {"a": 61, "b": 37}
    return [(n, k, p + 1) for n, size in sizes.items() for k in range(size) for p in range(epochs)]


def ids_of(element):
    return [draw.id for draw in (element if isinstance(element, list) else [element])]


def test_what_was_not_acknowledged_comes_first_after_a_resume():
    stream = mix(numbers(), acknowledge=True)
    drawn = take(draws := iter(stream), 24)
    draws.acknowledge(draw.id for k, draw in enumerate(drawn) if k % 3)
    again = resumed(stream, draws.get_state())
    assert plain(take(again, 8)) == plain(drawn[::3])
    assert plain(list(again)) == plain(list(draws))
    assert again.stats() == draws.stats()


@pytest.mark.parametrize("seed", range(12))
def test_every_record_is_acknowledged_once_a_pass_through_resizes_and_edits(seed):
    rng, trained, state, owed = random.Random(seed), [], None, set()
    for is_last in (False, False, False, True):
        count, mixture = rng.randint(1, 4), numbers(2, a=rng.randint(1, 4), b=1)
        streams = [
            mix(mixture, acknowledge=True, host_index=k, host_count=count) for k in range(count)
        ]
        streams = [stream.batch_by_tokens(12) for stream in streams] if seed % 2 else streams
        hosts = [resumed(stream, state) if state else iter(stream) for stream in streams]
        steps = None if is_last else rng.randint(1, 6)
        drawn = [[i for one in take(host, steps) for i in ids_of(one)] for host in hosts]
        for ids in drawn:
            is_owed = [one in owed for one in ids]
            assert is_owed == sorted(is_owed, reverse=True)
        owed.update(one for ids in drawn for one in ids)
        for host, ids in zip(hosts, drawn, strict=True):
            done = [one for one in ids if is_last or rng.random() < 0.5]
            host.acknowledge(json.loads(json.dumps(done)))
            trained += done
        owed -= set(trained)
        state = merge_states(host.get_state() for host in hosts)
    assert sorted(trained) == sorted(everything(2))


def test_an_owed_record_waits_while_its_source_is_out_and_goes_if_it_is_excluded():
    mixture = numbers()
    drawn = take(draws := iter(mix(mixture, acknowledge=True)), 12)
    draws.update(numbers(a=1, b=0))
    solved = next(draw for draw in drawn if draw.source == "a")
    mixture["sources"]["a"]["exclude"] = {"records": [solved.index]}
    rest = [draw.id for draw in resumed(mix(mixture, acknowledge=True), draws.get_state())]
    assert sorted([*rest, solved.id]) == everything(1)


def test_an_owed_record_waits_through_a_resize_that_removes_its_source():
    take(draws := iter(mix(numbers(), acknowledge=True)), 12)
    streams = [
        mix(numbers(a=1, b=0), acknowledge=True, host_index=k, host_count=2) for k in range(2)
    ]
    hosts, trained = [resumed(stream, draws.get_state()) for stream in streams], []
    for host in hosts:
        host.acknowledge(ids := [draw.id for draw in take(host, 5)])
        trained += ids
    state = merge_states(host.get_state() for host in hosts)
    trained += [draw.id for draw in resumed(mix(numbers(), acknowledge=True), state)]
    assert sorted(trained) == everything(1)


def test_seen_does_not_count_an_owed_record(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{k}"}}\n' for k in range(9)))
    drawn = take(draws := iter(mix(str(tmp_path / "a.jsonl"), acknowledge=True)), 2)
    draws.acknowledge([drawn[1].id])
    draws.save(tmp_path / "run")
    found = grainmix.seen(tmp_path / "run", drawn[0].source, [f"a.jsonl:{d.index}" for d in drawn])
    assert [record["times"] for record in found] == [0, 1]


def test_what_cannot_be_kept_owed_is_refused():
    draw = next(draws := iter(mix(numbers(), acknowledge=True)))
    redrawn = numbers()
    redrawn["sources"][draw.source]["restart"] = 1
    with pytest.raises(GrainmixError, match="Acknowledge them first"):
        draws.update(redrawn)
    draws.acknowledge([draw.id])
    draws.update(redrawn)
    with pytest.raises(GrainmixError, match="not the id of a record that is owed"):
        draws.acknowledge([draw.id])
    with pytest.raises(GrainmixError, match=r"mix\(acknowledge=True\)"):
        iter(mix(numbers())).acknowledge([draw.id])


@pytest.mark.parametrize("budget", [None, 16])
@pytest.mark.parametrize("shuffle", [True, False])
def test_connected_hosts_end_at_the_same_step_with_every_record_once(budget, shuffle):
    def host(index, agree):
        stream = mix(numbers(2), host_index=index, host_count=4, agree=agree, shuffle=shuffle)
        steps = list(stream.batch_by_tokens(budget) if budget else stream)
        return steps if budget else [[one] * (not one.is_padding) for one in steps]

    hosts = on_hosts(4, host)
    assert len(set(map(len, hosts))) == 1
    assert all(all(steps[:-3]) for steps in hosts)
    found = Counter(record[:2] for steps in hosts for step in steps for record in step)
    assert found == Counter(one[:2] for one in everything(2))


def test_prompts_alone_are_templated_limited_and_keep_their_columns():
    rows = [{"q": "Add 1 and 2." + " Please." * 20 * k, "answer": 3, "label": 0} for k in range(2)]
    source = {
        "data": rows,
        "prompt": "q",
        "as_chat": True,
        "max_prompt_length": 50,
        "max_epochs": 1,
    }
    records = iter(mix({"sums": source}, tokenizer=chat_tokenizer()))
    ((_, _, value),) = records
    assert records.stats()["sums"]["dropped_records"] == 1
    ids = value.pop("prompt_ids").tolist()
    assert value == rows[0] | {"prompt": [{"role": "user", "content": "Add 1 and 2."}]}
    source |= {"data": [rows[0] | {"a": "3"}], "completion": "a", "max_prompt_length": None}
    source["allow_unused"] = ["label"]
    trained = next(iter(mix({"sums": source}, tokenizer=chat_tokenizer()))).value
    assert ids == trained.ids[: trained.loss.argmax()].tolist()


def test_a_text_prompt_gets_no_eos_and_needs_a_tokenizer_only_for_its_length():
    source = {"data": [{"q": "hi", "answer": "ho"}], "prompt": "q"}
    value = next(iter(mix({"a": source}, tokenizer="bytes"))).value
    assert value["prompt_ids"].tolist() == [256, *b"hi"]
    assert next(iter(mix({"a": source}))).value == {"q": "hi", "answer": "ho", "prompt": "hi"}
    with pytest.raises(GrainmixError, match="no tokenizer"):
        next(iter(mix({"a": source | {"max_prompt_length": 5}})))
    with pytest.raises(GrainmixError, match='only one of "prompt" and "completion"'):
        next(
            iter(grainmix.Loader({"a": source}, global_batch_size=1, seq_len=8, tokenizer="bytes"))
        )


def test_joined_pairs_are_cut_only_if_prompt_and_answer_are_too_long_together():
    def pair(prompt, answer):
        return {"p": [1] * prompt, "c": [2] * answer, "r": [3]}

    def sizes(data, **keys):
        source = {"data": data, "prompt": "p", "chosen": "c", "rejected": "r", "max_epochs": 1}
        shape = {"global_batch_size": 1, "seq_len": 8, "pair_layout": "joined", "shuffle": False}
        batches = grainmix.Loader({"a": source | keys}, **shape)
        return [(int(b["prompt_mask"].sum()), int(b["chosen_mask"].sum())) for b in batches]

    fitting, long = [pair(7, 1), pair(1, 7)], [pair(5, 6), pair(8, 1)]
    assert sizes(fitting) == [(7, 1), (1, 7)]
    assert sizes(fitting + long, overflow="truncate") == [(7, 1), (1, 7), (5, 3)]
    with pytest.raises(GrainmixError, match="8 tokens of prompt and answer together"):
        sizes(long)


def test_the_name_of_a_hub_dataset_gets_the_path_to_use():
    with pytest.raises(GrainmixError, match=r"hf://datasets/some-lab/chats_200k/\*\*/train"):
        next(iter(mix({"a": {"path": "some-lab/chats_200k"}})))
