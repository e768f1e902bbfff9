"""Random chains of changes, checked against a plain ledger of token ids."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grainmix
from tests.support import Corpus, lengths, on_hosts, resumed, take, tokens_of

NAMES = "abcd"
OVERFLOWS = st.sampled_from(["split", "truncate", "drop"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    corpus = Corpus(tmp_path_factory.mktemp("ledger"))
    for seed, (name, count, mean) in enumerate(
        zip(NAMES, (90, 40, 17, 3), (5, 30, 60, 9), strict=True)
    ):
        corpus.add(name, lengths(count, mean, seed), files=2)
    return corpus


@st.composite
def stages(draw):
    hosts, lanes = draw(st.sampled_from([1, 2, 3])), draw(st.sampled_from([None, 1, 2, 3, 4, 6]))
    weights = st.dictionaries(st.sampled_from(NAMES), st.sampled_from([0, 0.01, 1, 1, 3]))
    some = weights.filter(lambda w: any(w.values()))
    return {
        "mixture": (draw(some), draw(st.sampled_from(["records", "tokens"]))),
        "update": draw(st.none() | some),
        "hosts": hosts,
        "steps": draw(st.integers(0, 3)),
        "options": {
            "lanes": lanes,
            "global_batch_size": draw(st.sampled_from([12, 24] if lanes else [6, 12])),
            "seq_len": draw(st.sampled_from([3, 8, 20])),
            "packing": draw(st.sampled_from(["best_fit", "concat", "none"])),
            "max_segments_per_seq": draw(st.sampled_from([None, 2])),
        },
    }


def counted(batches, data, mixture, options):
    """The token after a truncation is a target too, and `stats()` counts it as truncated."""
    rules = {
        n: keys.get("overflow") or options["overflow"] for n, keys in mixture["sources"].items()
    }
    records = (one for n, rule in rules.items() if rule == "truncate" for one in data.records[n])
    cut = {int(token) for one in records if len(one) > options["seq_len"] for token in one}
    inputs, with_last = tokens_of(batches, truncated=True).tolist(), tokens_of(batches).tolist()
    return [t for t in inputs if t in cut] + [t for t in with_last if t not in cut]


def run_chain(data, chain, epochs, overflows):
    """Each overflow is the loader's, and that of some sources. Returns a ledger and stats."""
    state, ledger = None, Counter()
    for stage, overflow in zip(chain, overflows, strict=False):
        weights, unit = stage["mixture"]
        mixture = data.mixture(weights, unit=unit, max_epochs=epochs)
        options = {**stage["options"], "overflow": overflow[0], "prefetch": 0}
        for entry in list(mixture["sources"].values())[::2]:
            entry["overflow"] = overflow[1]

        def host(index, agree, stage=stage, mixture=mixture, state=state, options=options):
            place = {"host_index": index, "host_count": stage["hosts"], "agree": agree}
            loader = grainmix.Loader(mixture, **place, **options)
            batches = resumed(loader, state) if state else iter(loader)
            delivered = counted(take(batches, stage["steps"]), data, mixture, options)
            if stage["update"]:
                edited = {**mixture, "sources": data.mixture(stage["update"])["sources"]}
                batches.update(edited)
                delivered += counted(take(batches, 1), data, edited, options)
            return delivered, batches.get_state()

        tokens, states = zip(*on_hosts(stage["hosts"], host), strict=True)
        ledger.update(itertools.chain(*tokens))
        state = grainmix.merge_states(states)
    # No stage has these weights. With the mixture of the last, its update() would stay in force.
    everything = data.mixture(dict.fromkeys(NAMES, 2), max_epochs=epochs)
    batches = resumed(grainmix.Loader(everything, global_batch_size=12, seq_len=64), state)
    ledger.update(tokens_of(batches).tolist())
    return ledger, batches.stats()


@settings(max_examples=60)
@given(st.lists(stages(), min_size=1, max_size=5), st.sampled_from([1, 2]))
def test_no_chain_of_changes_loses_or_repeats_a_token(data, chain, epochs):
    ledger, stats = run_chain(data, chain, epochs, [("split", None)] * 5)
    assert ledger == dict.fromkeys(data.ids(*NAMES).tolist(), epochs)
    for name in NAMES:
        counts = (stats[name]["records"], stats[name]["tokens"], stats[name]["passes"])
        assert counts == (epochs * len(data.records[name]), epochs * len(data.ids(name)), epochs)


@settings(max_examples=40)
@given(
    st.lists(stages(), min_size=1, max_size=4),
    st.lists(st.tuples(OVERFLOWS, st.none() | OVERFLOWS), min_size=4, max_size=4),
)
@pytest.mark.slow
def test_every_token_is_delivered_once_or_counted_as_given_up(data, chain, overflows):
    ledger, stats = run_chain(data, chain, 1, overflows)
    assert set(ledger.values()) == {1}
    for name in NAMES:
        missing = len(set(data.ids(name).tolist()) - ledger.keys())
        assert missing == stats[name]["truncated_tokens"] + stats[name]["dropped_tokens"]
        assert stats[name]["records"] + stats[name]["dropped_records"] == len(data.records[name])
