"""One pool, redrawn into sources at random, and checked against a ledger of token ids."""

import itertools
import os
import random
from collections import Counter

import pytest

import grainmix
from tests.change.shards import Shards, delivered, ids_of
from tests.support import on_hosts, resumed

FILES, RECORDS = 4, 40
CHANGES = (
    "files",
    "filters",
    "slices",
    "whole",
    "go_back",
    "reshuffle",
    "transform",
    "holding_out",
    "sample",
    "give_away",
    "park",
)


def unchanged(record):
    return record


def drawing(record, rng):
    return record


TRANSFORMS = {"unchanged": unchanged, "drawing": drawing}


class Redraws:
    """One run. Each arrangement divides the pool, so every token is due `epochs` times."""

    def __init__(self, folder, seed):
        self.rng = rng = random.Random(seed)
        self.data, self.state, self.made = Shards(folder), None, Counter()
        self.ending = rng.choice(["jsonl", "parquet", "array_record"])
        for _ in range(FILES):
            self.data.add("pool", RECORDS, self.ending, mean=rng.choice([6, 40]))
        self.epochs, self.times, self.held = rng.choice([1, 1, 2, 3]), Counter(), set()
        self.top = {"max_epochs": self.epochs, "unit": rng.choice(["records", "tokens"])}
        self.arrangements, self.holdout, self._fresh = [], 0, []
        self.whole()
        self._write()

    def stage(self):
        """A resume, perhaps after a change and on other lanes, and then changes while it runs."""
        rng = self.rng
        if self.state:
            self._change("resume")
        hosts, ways = rng.choice([1, 1, 2]), rng.choices(["update", "watch"], k=rng.randint(0, 2))
        steps = [rng.randint(1, 2 * self.epochs) for _ in range(len(ways) + 1)]
        options = {
            "lanes": rng.choice([None, None, 1, 2, 3, 6]),
            "global_batch_size": 12,
            "seq_len": rng.choice([5, 16]),
            "packing": rng.choice(["best_fit", "concat", "none"]),
            "balance_steps": rng.choice([1, 1, 1, 3]),
            "prefetch": rng.choice([0, 2]),
            "watch": 1 if "watch" in ways else None,
            "transforms": TRANSFORMS,
        }

        tokens = self._fresh = []  # of all hosts

        def host(index, agree):
            loader = self.data.loader(host_index=index, host_count=hosts, agree=agree, **options)
            with resumed(loader, self.state) if self.state else iter(loader) as batches:
                for way, count in zip([None, *ways], steps, strict=True):
                    agree("")
                    if way and index == 0:
                        self._change(way)
                    agree("")
                    if way == "update":
                        batches.update()
                    tokens.extend(delivered(itertools.islice(batches, count)))
                held = delivered(loader.validation()) if self._holds_out else []
                return batches.get_state(), held

        states, held = zip(*on_hosts(hosts, host), strict=True)
        self.state = grainmix.merge_states(states)
        self.times.update(tokens)
        self.held.update(*held)
        assert max(self.times.values()) <= self.epochs, "repeated"
        assert self.held.isdisjoint(self.times), "a held-out token was trained on"
        self._check_seen()

    def finish(self):
        self.top.pop("sample", None)
        self.sources = {name: keys | {"weight": 1} for name, keys in self.sources.items()}
        self._write()
        loader = self.data.loader(global_batch_size=12, seq_len=32, transforms=TRANSFORMS)
        with resumed(loader, self.state) as batches:
            self.times.update(delivered(batches))
            self.state = batches.get_state()
        assert self.held.isdisjoint(self.times)
        missed = [doc for doc in self.data.docs if self.times[doc.tokens[0]] == 0]
        assert len(missed) == self.holdout
        assert self.times == dict.fromkeys(
            set(ids_of(self.data.docs)) - set(ids_of(missed)), self.epochs
        )
        self._check_seen()
        assert grainmix.trace(self.state, self.state["step"] - 1, transforms=TRANSFORMS)["pieces"]

    def whole(self):
        self._arrange([{}])

    def files(self):
        numbers = self.rng.sample("0123", FILES)
        cuts = [0, *sorted(self.rng.sample(range(1, FILES), self.rng.randint(1, 2))), FILES]
        parts = ("".join(numbers[a:b]) for a, b in itertools.pairwise(cuts))
        self._arrange([{"path": f"pool/part-00[{part}].{self.ending}"} for part in parts])

    def filters(self):
        least = self.rng.randint(1, 4)
        self._arrange([{"filter": [["score", op, least]]} for op in ("<", ">=")])

    def slices(self):
        cut = self.rng.randint(20, FILES * RECORDS - 20)
        self._arrange([{"slice": f":{cut}"}, {"slice": f"{cut}:"}])

    def go_back(self):
        self.sources = self.rng.choice(self.arrangements)

    def reshuffle(self):
        self.top["reshuffle"] = self.top.get("reshuffle", 0) + 1

    def transform(self):
        self.top["transform"] = self.rng.choice([None, *TRANSFORMS])

    def sample(self):
        self.top["sample"] = self.rng.choice([None, "40%", "70%"])

    def give_away(self):
        """A source excludes a file in the edit that gives that file a source of its own."""
        name, keys = self.rng.choice(list(self.sources.items()))
        if "*" in keys["path"] and keys.keys().isdisjoint({"exclude", "slice", "holdout"}):
            file = f"part-00{self.rng.randrange(FILES)}.{self.ending}"
            self.sources = self.sources | {
                name: keys | {"exclude": {"files": [file]}},
                f"from {name}": keys | {"path": f"pool/{file}"},
            }

    def park(self):
        if len(self.sources) > 1 and all(keys["weight"] for keys in self.sources.values()):
            name = self.rng.choice(list(self.sources))
            self.sources = self.sources | {name: self.sources[name] | {"weight": 0}}

    def holding_out(self):
        """The filter passes all. With it, no later source is this one under a new name."""
        self.whole()
        read = {*self.times, *self._fresh}
        if not self.holdout and len(read) < len(ids_of(self.data.docs)) / 4:
            (keys,), self.holdout = self.sources.values(), 5
            self.sources = {"held": keys | {"holdout": 5, "filter": [["score", ">=", 0]]}}

    @property
    def _holds_out(self):
        return any("holdout" in keys for keys in self.sources.values())

    def _check_seen(self):
        places = [doc.place for doc in self.data.docs]
        found = grainmix.seen(self.state, None, places, transforms=TRANSFORMS)
        for doc, record in zip(self.data.docs, found, strict=True):
            times = [self.times[token] for token in doc.tokens]
            told = (record["times"], record["partly"], record["unsure"])
            assert told == (max(times), max(times) - min(times), 0), doc.place

    def _arrange(self, parts):
        """Names are often used again, for other records than they had."""
        rng, path = self.rng, {"path": f"pool/*.{self.ending}"}
        self.sources = {
            name: path
            | {"weight": rng.choice([1, 3]), "shuffle": rng.choice([True, True, "blocks", False])}
            | part
            for name, part in zip(rng.sample("abcd", len(parts)), parts, strict=True)
        }
        self.arrangements.append(self.sources)

    def _change(self, way):
        kind = self.rng.choice(CHANGES)
        getattr(self, kind)()
        self.made.update([kind, way])
        self._write()

    def _write(self):
        print(self.sources, self.top)  # shown if the test fails
        self.data.write(self.sources, **self.top)
        os.utime(self.data.file, (1e9, 1e9 + self.made.total()))


def run(folder, seed, stages):
    ledger = Redraws(folder, seed)
    for _ in range(stages):
        ledger.stage()
    ledger.finish()
    return ledger.made


@pytest.mark.parametrize("seed", range(4))
def test_no_token_is_lost_or_repeated_while_the_sources_are_redrawn(tmp_path, seed):
    assert run(tmp_path, seed, stages=5).total() >= 8


@pytest.mark.slow
def test_no_token_is_lost_or_repeated_through_hundreds_of_redraws(tmp_path):
    made = Counter()
    for seed in range(100, 130):
        print("seed", seed)
        made += run(tmp_path / str(seed), seed, stages=6)
    assert min(made[kind] for kind in (*CHANGES, "resume", "update", "watch")) >= 20
