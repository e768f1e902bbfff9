"""`seen` against a ledger of the batches, through random edits, redraws, skips and re-deals."""

import itertools
import random
from collections import Counter, defaultdict

import pytest

import grainmix
from tests.change.shards import Shards
from tests.support import resumed, tokens_of

ARRANGEMENTS = [
    {"a": {}},
    {"low": {"filter": [["score", "<", 2]]}, "high": {"filter": [["score", ">=", 2]]}},
    {"low": {"filter": [["score", "<", 4]]}, "high": {"filter": [["score", ">=", 4]]}},
    {"first": {"path": "a/part-000.jsonl"}, "rest": {"path": "a/part-00[12].jsonl"}},
    {"a": {"filter": [["score", ">", 0]]}},
    {"a": {}, "again": {"filter": [["score", "==", 3]]}},
]


class Run:
    """A run that notes the steps of every token, from the batches alone."""

    def __init__(self, folder, seed):
        self.rng, self.data = random.Random(seed), Shards(folder)
        for _ in range(3):
            self.data.add("a", 14, mean=self.rng.choice([4, 14]))
        self.data.add("b", 40, "bin", mean=10)
        self.own = {"shuffle": self.rng.choice([True, True, "blocks", False])}
        self.b = {"holdout": self.rng.choice([0, 4]), "max_epochs": self.rng.choice([2, None])}
        self.arrangement, self.listed, self.state = ARRANGEMENTS[0], [], None
        self.steps, self.skipped, self.folder = defaultdict(list), Counter(), folder / "run"
        self._write()

    def stage(self):
        rng = self.rng
        options = {"lanes": rng.choice([1, 2, 4, 4]), "global_batch_size": 4, "prefetch": 0}
        self.loader = loader = self.data.loader(**options, seq_len=rng.choice([6, 16]))
        with resumed(loader, self.state) if self.state else iter(loader) as batches:
            for _ in range(3):
                for batch in itertools.islice(batches, rng.randint(1, 5)):
                    for token in tokens_of([batch]).tolist():
                        self.steps[token].append(batches.step - 1)
                if rng.random() < 0.5:
                    batches.save(self.folder / str(batches.step))
                rng.choice([self.skip, self.exclude, self.redraw, self.redraw, id])(batches)
            self.state = batches.get_state()
            if not (self.folder / str(batches.step)).exists():
                batches.save(self.folder / str(batches.step))

    def skip(self, batches):
        with resumed(self.loader, batches.get_state()) as twin:
            self.skipped.update(tokens_of([next(twin)]).tolist())
        batches.skip(1)

    def exclude(self, batches):
        self.listed += [doc.place for doc in self.rng.sample(self.data.of("b"), 3)]
        self._write()
        batches.update()

    def redraw(self, batches):
        self.arrangement = self.rng.choice(ARRANGEMENTS)
        self._write()
        batches.update()

    def expected(self, doc):
        trained = [len(self.steps[token]) for token in doc.tokens]
        drawn = [len(self.steps[token]) + self.skipped[token] for token in doc.tokens]
        return {
            "record": doc.place,
            "times": max(trained),
            "partly": max(trained) - min(trained),
            "skipped": max(drawn) - max(trained),
            "unsure": 0,
        }

    def _write(self):
        sources = {
            name: {"path": "a/*.jsonl", "weight": 1, **self.own, **keys}
            for name, keys in self.arrangement.items()
        }
        exclude = {"records": self.data.list(self.listed)}
        self.data.write({**sources, "b": {"weight": 1, "exclude": exclude, **self.b}})


def check(folder, seed):
    run = Run(folder, seed)
    for _ in range(3):
        run.stage()
    docs = run.data.docs
    places, expected = [doc.place for doc in docs], list(map(run.expected, docs))
    assert grainmix.seen(run.folder, None, places) == expected
    assert grainmix.seen(run.state, None, places) == expected
    for some in (docs, *([doc] for doc in run.rng.sample(docs, 2))):
        found = grainmix.seen(run.folder, None, [doc.place for doc in some], steps=True)
        for doc, record in zip(some, found, strict=True):
            steps = sorted({step for token in doc.tokens for step in run.steps[token]})
            assert record == run.expected(doc) | {"steps": steps, "between": []}
    quick = grainmix.seen(run.folder, None, places, replay=False)
    for exact, record in zip(expected, quick, strict=True):
        assert 0 <= exact["times"] - record["times"] <= record["unsure"]


@pytest.mark.parametrize("seed", range(3))
def test_seen_agrees_with_what_was_delivered(tmp_path, seed):
    check(tmp_path, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 30))
def test_seen_agrees_with_many_more_runs(tmp_path, seed):
    check(tmp_path, seed)
