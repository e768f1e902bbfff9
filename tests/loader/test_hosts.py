"""Lanes, on simulated hosts. Real processes are under tests/multihost."""

import json

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import lengths, on_hosts, plain, resumed, take, tokens_of


@pytest.fixture
def mixture(corpus):
    corpus.add("a", lengths(200, seed=1)).add("b", lengths(31, 50, seed=2))
    return corpus.mixture({"a": 2, "b": 1})


def loader(mixture, host=0, hosts=1, batch=12, **options):
    place = {"host_index": host, "host_count": hosts}
    return grainmix.Loader(mixture, global_batch_size=batch, seq_len=16, **place, **options)


def whole(iterators, steps):
    parts = zip(*(take(batches, steps) for batches in iterators), strict=True)
    return plain([{k: np.concatenate([p[k] for p in hosts]) for k in hosts[0]} for hosts in parts])


@pytest.mark.parametrize("lanes", [1, 3, 4, 12])
def test_global_batches_are_the_same_on_any_number_of_hosts(mixture, lanes):
    expected, state = plain(take(iter(loader(mixture, lanes=lanes)), 15)), None
    for at, count in enumerate([2, 3, 12, 1, 4]):

        def host(index, agree, count=count, state=state):
            own = loader(mixture, index, count, lanes=lanes, agree=agree)
            with resumed(own, state) if state else iter(own) as batches:
                return take(batches, 3), batches.get_state()

        parts, states = zip(*on_hosts(count, host), strict=True)
        assert whole(map(iter, parts), 3) == expected[3 * at : 3 * at + 3]
        state = grainmix.merge_states(states)


def test_unconnected_hosts_give_the_same_batches_until_a_lane_ends_a_pass(corpus):
    mixture = corpus.add("a", lengths(2000), files=2).mixture({"a": 1})
    hosts = [iter(loader(mixture, host, 3, lanes=4)) for host in range(3)]
    assert whole(hosts, 20) == plain(take(loader(mixture, lanes=4), 20))


@pytest.mark.parametrize(
    ("saved", "hosts", "batch", "expected"),
    [(2, 3, 12, 2), (3, 12, 12, 3), (2, 12, 12, 12), (12, 1, 12, 12), (3, 2, 8, 2)],
)
def test_unset_lanes_stay_as_saved_where_they_fit(mixture, saved, hosts, batch, expected):
    state = iter(loader(mixture, lanes=saved)).get_state()
    again = resumed(loader(mixture, 0, hosts, batch), state)
    assert again.get_state()["run"]["settings"]["lanes"] == expected


def test_all_hosts_end_at_the_same_step(corpus, mixture):
    finite = {**mixture, "max_epochs": 1}
    runs = on_hosts(4, lambda host, agree: list(loader(finite, host, 4, agree=agree)))
    assert len(set(map(len, runs))) == 1
    assert any(run[-1]["inputs_segmentation"].any() for run in runs)
    delivered = np.concatenate([tokens_of(run) for run in runs])
    assert np.array_equal(np.sort(delivered), corpus.ids("a", "b"))


def test_a_host_that_tries_a_step_again_does_not_talk_alone(corpus):
    file, heard = corpus.add("a", [4] * 50).write({"a": 1}), []
    failures = []

    def flaky(record):
        if failures:
            raise failures[0]
        return record

    def complete(mixture):
        return mixture.parse({"sources": {"a": {"path": "a", "transform": flaky}}}, mixture.file)

    def agree(message):
        heard.append(message)
        return [message]

    batches = iter(loader(file, watch=5, agree=agree, complete=complete))
    batches.get_state()
    failures.append(RuntimeError("once"))
    with pytest.raises(GrainmixError, match="once"):
        next(batches)
    failures.clear()
    talks = len(heard)
    next(batches)
    assert len(heard) == talks


def test_hosts_given_by_hand_are_warned_that_they_end_alone(mixture, caplog):
    next(iter(loader(mixture, 0, 2)))
    assert not caplog.text
    next(iter(loader({**mixture, "max_epochs": 1}, 0, 2)))
    assert "Pass agree=" in caplog.text


def test_hosts_that_ended_alone_at_different_steps_merge_and_go_on(corpus, mixture):
    hosts = [iter(loader({**mixture, "max_epochs": 1}, host, 4)) for host in range(4)]
    delivered = [batch for batches in hosts for batch in batches]
    assert len({batches.step for batches in hosts}) > 1
    state = grainmix.merge_states(batches.get_state() for batches in hosts)
    delivered += resumed(loader({**mixture, "max_epochs": 2}), state)
    assert np.array_equal(np.sort(tokens_of(delivered)), corpus.ids("a", "b").repeat(2))


def test_hosts_with_different_mixtures_are_all_refused(corpus, mixture):
    def host(index, agree):
        with pytest.raises(GrainmixError, match="host 0 is at step 0 of run") as caught:
            next(iter(loader(corpus.mixture({"a": 1 + index, "b": 1}), index, 2, agree=agree)))
        return str(caught.value)

    assert len(set(on_hosts(2, host))) == 1


def test_an_update_that_fails_on_one_host_changes_none(corpus, mixture):
    def host(index, agree):
        batches = iter(loader(mixture, index, 2, agree=agree))
        with pytest.raises(GrainmixError, match="matches no file"):
            batches.update({"a": {"path": corpus.pattern("nowhere" if index else "a")}})
        return batches

    assert whole(on_hosts(2, lambda k, agree: iter(take(host(k, agree), 4))), 4) == plain(
        take(iter(loader(mixture, lanes=2)), 4)
    )


def test_states_that_do_not_make_one_run_are_not_merged(corpus, mixture):
    def state(mixture, host, steps):
        batches = iter(loader(mixture, host, 2))
        take(batches, steps)
        return batches.get_state()

    first = state(mixture, 0, 1)
    for others, cause in [
        ([], "no state holds lanes 1"),
        ([state(mixture, 1, 2)], "at the same step"),
        ([state(corpus.mixture({"a": 1, "b": 1}), 1, 1)], "another run or mixture"),
    ]:
        with pytest.raises(GrainmixError, match=cause):
            grainmix.merge_states([first, *others])
    with pytest.raises(GrainmixError, match=r"this host needs 1\. Pass merge_states"):
        resumed(loader(mixture), first)


def test_dealing_again_and_again_does_not_bloat_the_state(mixture):
    state, sizes = None, []
    for lanes in [4, 12, 3, 6] * 10:
        dataset = loader(mixture, lanes=lanes)
        batches = resumed(dataset, state) if state else iter(dataset)
        next(batches)
        state = batches.get_state()
        sizes.append(len(json.dumps(state["lanes"])))
    assert sizes[-1] < 10 * sizes[3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hosts": 5}, "cannot be divided among 5 hosts"),
        ({"lanes": 5}, "5 lanes do not divide"),
        ({"host": 2, "hosts": 2}, "from 0 to 1"),
        ({"host": None}, "Give both"),
        ({"batch": 0}, "global_batch_size is 0"),
        ({"packing": "bestfit"}, 'Did you mean "best_fit"'),
        ({"packing": "first_fit"}, "best_fit"),
        ({"overflow": "cut"}, "overflow is"),
        ({"on_change": "never"}, "on_change is"),
        ({"workers": -1}, "workers is -1"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"shuffle": "false"}, "Give True or False"),
        ({"watch": 5}, "needs a mixture file"),
    ],
)
def test_arguments_are_checked_at_once(mixture, options, message):
    with pytest.raises(GrainmixError, match=message):
        loader(mixture, **options)


@pytest.mark.parametrize("call", ["update", "set_shares"])
def test_a_change_before_the_first_batch_fails_on_all_hosts_if_one_cannot_start(mixture, call):
    def host(index, agree):
        own = {"sources": {"a": "/no/such/file.jsonl"}} if index else mixture
        batches = iter(loader(own, index, 2, agree=agree))
        with pytest.raises(GrainmixError, match="matches no file"):
            getattr(batches, call)(mixture if call == "update" else None)

    on_hosts(2, host)


def test_a_host_whose_watch_raised_does_not_look_again_alone(corpus):
    file, heard, failures = corpus.add("a", [4] * 50).write({"a": 1}), [], []

    def complete(mixture):
        if failures:
            raise failures.pop()
        return mixture

    batches = iter(loader(file, watch=5, agree=lambda m: heard.append(m) or [m], complete=complete))
    failures.append(RuntimeError("once"))
    with pytest.raises(RuntimeError, match="once"):
        next(batches)
    heard.clear()
    next(batches)
    assert heard == []
