import json
from collections import Counter

import grain
import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError, Tokens
from tests.support import assert_resumes, lengths, plain, resumed, take


@pytest.fixture
def data(corpus):
    return corpus.add("a", lengths(300), files=2).add("b", lengths(200, mean=40, seed=1))


def batched(data, weights=None, budget=256, options=None, **more):
    mixture = data.mixture(weights or {"a": 2, "b": 1}, max_epochs=1)
    return grainmix.mix(mixture, **(options or {})).batch_by_tokens(budget, **more)


def answers(count=300):
    """Records with long prompts and short answers."""
    sizes = zip(lengths(count, mean=30), lengths(count, mean=5, seed=1), strict=True)
    records = [Tokens(np.arange(p + c, dtype=np.int32), np.arange(p + c) >= p) for p, c in sizes]
    return grainmix.mix({"qa": {"data": records, "max_epochs": 1}})


def places(batches):
    return Counter((record.source, record.index) for batch in batches for record in batch)


def everything(data, *names):
    return Counter((name, index) for name in names for index in range(len(data.records[name])))


def waiting(iterator):
    """The source and position of each record in the buffer."""
    (lane,) = iterator.get_state()["lanes"]
    return [
        (name, span[0]) for name, cursor in lane["cursors"].items() for span in cursor["pieces"]
    ]


def test_every_record_comes_once_and_whole_within_the_budget(data):
    batches = list(batched(data, budget=400))
    assert places(batches) == everything(data, "a", "b")
    assert max(sum(len(record.value) for record in batch) for batch in batches) == 400
    for source, index, value in (record for batch in batches for record in batch):
        assert np.array_equal(value, data.records[source][index])


def test_batch_ends_only_when_no_waiting_record_fits(data):
    with iter(batched(data, options={"shuffle": False})) as iterator:
        for batch in iterator:
            room = 256 - sum(len(record.value) for record in batch)
            assert all(len(data.records[name][at]) > room for name, at in waiting(iterator))
            assert waiting(iterator) or iterator.stats()["b"]["exhausted"]


def test_budget_of_loss_tokens_leaves_prompts_out():
    batches = list(answers().batch_by_tokens(40, count="loss"))
    losses = [sum(record.value.loss_tokens for record in batch) for batch in batches]
    assert max(losses) == np.median(losses) == 40
    assert places(batches) == Counter(("qa", index) for index in range(300))


def test_second_cap_bounds_all_tokens():
    batches = list(answers().batch_by_tokens(40, count="loss", max_total_tokens=250))
    assert max(sum(record.value.loss_tokens for record in batch) for batch in batches) == 40
    assert max(sum(len(record.value) for record in batch) for batch in batches) == 250
    assert places(batches) == Counter(("qa", index) for index in range(300))


def test_records_without_loss_still_end_a_batch():
    silent = {"a": {"data": [Tokens(np.arange(3, dtype=np.int32), np.zeros(3, bool))]}}
    assert len(next(iter(grainmix.mix(silent).batch_by_tokens(10, count="loss")))) == 10


def test_record_over_the_budget_comes_alone_with_a_warning(data, caplog):
    batches = list(batched(data, budget=100))
    over = [batch for batch in batches if sum(len(record.value) for record in batch) > 100]
    assert {len(batch) for batch in over} == {1}
    assert places(batches) == everything(data, "a", "b")
    assert caplog.text.count('source "a": record') == caplog.text.count('source "b": record') == 1


def test_record_over_the_budget_can_be_dropped_and_is_counted(data, caplog):
    with iter(batched(data, budget=100, overflow="drop")) as iterator:
        delivered, stats = places(iterator), iterator.stats()
    for name, records in data.records.items():
        long = {index for index, record in enumerate(records) if len(record) > 100}
        assert {i for source, i in delivered if source == name} == set(range(len(records))) - long
        assert stats[name]["dropped_records"] == len(long) > 0
        assert stats[name]["dropped_tokens"] == sum(len(records[index]) for index in long)
    assert "too long was dropped" in caplog.text


def test_source_of_which_few_records_fit_is_not_taken_for_one_that_gives_nothing():
    mixture = {"a": {"data": [[1]] + [[2] * 9] * 99}}
    batch = next(iter(grainmix.mix(mixture).batch_by_tokens(4, overflow="drop")))
    assert [record.value for record in batch] == [[1]] * 4
    with pytest.raises(GrainmixError, match="can give nothing"):
        next(iter(grainmix.mix({"a": {"data": [[2] * 9]}}).batch_by_tokens(4, overflow="drop")))


def test_record_that_a_transform_filters_out_is_in_no_batch():
    source = {"data": ["keep", "omit"], "transform": lambda t: t if t == "keep" else None}
    stream = grainmix.mix({"a": {**source, "max_epochs": 3}}, tokenizer="bytes")
    with iter(stream.batch_by_tokens(100)) as iterator:
        assert places(iterator) == {("a", 0): 3}
        assert iterator.stats()["a"]["dropped_records"] == 3


def test_any_value_is_batched_by_its_length_function():
    mixture = {"a": {"data": [{"patches": n} for n in (4, 3, 2, 1)], "max_epochs": 1}}
    stream = grainmix.mix(mixture, shuffle=False, length=lambda value: value["patches"])
    batches = stream.batch_by_tokens(5)
    assert [[record.value["patches"] for record in batch] for batch in batches] == [[4, 1], [3, 2]]
    with pytest.raises(GrainmixError, match="length="):
        next(iter(grainmix.mix(mixture).batch_by_tokens(5)))
    with pytest.raises(GrainmixError, match="which of them carry loss"):
        next(iter(stream.batch_by_tokens(5, count="loss")))


@pytest.mark.parametrize("overflow", ["alone", "drop"])
@pytest.mark.parametrize("unit", ["records", "tokens"])
def test_resumes_exactly_at_every_step_through_the_end(corpus, unit, overflow):
    corpus.add("a", lengths(60, mean=8)).add("b", [*lengths(40, mean=8, seed=1), 99])
    mixture = corpus.mixture({"a": 2, "b": 1}, unit=unit, max_epochs=1)
    assert_resumes(grainmix.mix(mixture).batch_by_tokens(64, overflow=overflow), 16)


def test_budget_of_loss_tokens_resumes_exactly():
    assert_resumes(answers().batch_by_tokens(40, count="loss", max_total_tokens=250), 8)


def test_state_dict_resumes_with_another_number_of_workers(data):
    with iter(batched(data, options={"workers": 2})) as before, iter(batched(data)) as after:
        head = take(before, 5)
        after.load_state_dict(json.loads(json.dumps(before.state_dict())))
        rest = plain(list(after))
        assert plain(list(before)) == rest
    assert plain(head) + rest == plain(list(batched(data)))


@pytest.mark.slow
def test_resumes_exactly_under_mp_prefetch(data):
    dataset = batched(data).mp_prefetch(grain.MultiprocessingOptions(num_workers=2))
    iterator = iter(dataset)
    head = take(iterator, 7)
    state, rest = iterator.get_state(), list(iterator)
    iterator.close()
    assert places(head + rest) == everything(data, "a", "b")
    again = resumed(dataset, state)
    assert plain(list(again)) == plain(rest)
    again.close()


def test_changes_of_mixture_and_budget_lose_nothing_from_the_buffer(data):
    stages = [
        batched(data),
        batched(data, {"a": 1, "b": 9}),
        batched(data, {"a": 1}),
        batched(data, budget=64),
        batched(data, budget=300, count="loss", max_total_tokens=200),
    ]
    batches, state = [], iter(stages[0]).state_dict()
    for stage in stages:
        with resumed(stage, state) as iterator:
            batches += take(iterator, 4)
            assert len(waiting(iterator)) > 30
            state = iterator.state_dict()
    assert {record.source for batch in batches[8:12] for record in batch} == {"a"}
    rest = list(resumed(grainmix.mix(data.mixture({"a": 1, "b": 1}, max_epochs=1)), state))
    assert places([*batches, rest]) == everything(data, "a", "b")


def test_update_gives_the_batches_of_a_resume_with_the_new_mixture(data):
    with iter(batched(data)) as iterator:
        take(iterator, 5)
        again = resumed(batched(data, {"b": 1}), iterator.state_dict())
        iterator.update(data.mixture({"b": 1}, max_epochs=1))
        assert plain(take(iterator, 10)) == plain(take(again, 10))


def test_change_of_hosts_loses_nothing_from_their_buffers(data):
    hosts = [iter(batched(data, options={"host_index": h, "host_count": 2})) for h in range(2)]
    batches = [batch for host in hosts for batch in take(host, 3)]
    state = grainmix.merge_states([host.state_dict() for host in hosts])
    for index in range(3):
        batches += resumed(batched(data, options={"host_index": index, "host_count": 3}), state)
    assert places(batches) == everything(data, "a", "b")
