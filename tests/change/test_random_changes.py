"""Random changes to data, selection, order and topology, checked against a ledger of token ids."""

import itertools
import random
from collections import Counter, defaultdict

import pytest

import grainmix
from grainmix.state import codec
from tests.change.shards import BARE, WRITERS, Shards, delivered, ids_of
from tests.support import on_hosts, resumed

FILTERS = [
    ([], lambda score: True),
    ([["score", ">=", 1]], lambda score: score >= 1),
    ([["score", "not in", [0, 2]]], lambda score: score not in (0, 2)),
    ([[["score", ">", 2]], [["score", "==", 1]]], lambda score: score > 2 or score == 1),
]
CHANGES = (
    *("add_file", "add_file", "lose_file", "edit_list", "edit_list"),
    *("edit_filter", "reweigh", "raise_cap", "reorder"),
)


class Ledger:
    """One run. It knows the data and the edits, and asks the loader only for each token's pass."""

    def __init__(self, folder, seed):
        self.rng = rng = random.Random(seed)
        self.data, self.state, self.made = Shards(folder), None, Counter()
        self.sources, self.listed, self.passes = {}, defaultdict(set), {}
        self.seen, self.ever_out, self.due_from = {}, set(), {}
        self.filter_edits = Counter()
        self.unit = rng.choice(["records", "tokens"])
        for name, ending in zip("abc", rng.sample(sorted(WRITERS), 3), strict=True):
            for _ in range(rng.randint(1, 3)):
                self.data.add(name, rng.randint(15, 60), ending, mean=rng.choice([4, 25]))
            key = {"key": "id"} if ending not in BARE and rng.random() < 0.5 else {}
            self.sources[name] = {
                "weight": 1,
                "max_epochs": rng.choice([1, 1, 2, None]),
                "exclude": {"files": [], "records": self.data.list([], f"{name}.txt"), **key},
                **rng.choice(
                    [{}, {"shuffle": "blocks"}, {"shuffle": "blocks"}, {"shuffle": False}]
                ),
            }
            self.passes[name] = FILTERS[0][1]
        self._write()

    def stage(self):
        """A resume, perhaps after changes and on other lanes, and then changes while it runs."""
        rng = self.rng
        if self.state:
            self._change("resume")
        hosts, lanes = rng.choice([1, 1, 2, 3]), rng.choice([None, None, 1, 2, 3, 4, 6])
        ways = rng.choices(["update", "watch"], k=rng.randint(0, 2))
        steps = [rng.randint(1, 3) for _ in range(len(ways) + 1)]
        options = {
            "lanes": lanes,
            "global_batch_size": 12,
            "seq_len": rng.choice([5, 16]),
            "packing": rng.choice(["best_fit", "concat", "none"]),
            "prefetch": rng.choice([0, 2]),
            "watch": 1 if "watch" in ways else None,
        }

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
                    self._take(batches, count)
                return batches.get_state()

        before, self.state = self.state, grainmix.merge_states(on_hosts(hosts, host))
        counts = {codec.load(state).run.settings.lanes for state in (before, self.state) if state}
        self.made["redeal"] += len(counts) > 1

    def finish(self):
        """Reads every source to the end of a pass, and then through one more."""
        last = {name: self._furthest_pass(name) for name in self.sources}
        for name, keys in self.sources.items():
            keys |= {"weight": 2, "max_epochs": last[name]}
        self._write()
        with resumed(self.data.loader(global_batch_size=12, seq_len=64), self.state) as batches:
            self._take(batches, None)
            for doc in (doc for key, doc in self._docs.items() if key not in self.ever_out):
                numbers = range(self.due_from.get(doc.id, 1), last[doc.source] + 1)
                missing = {(t, n) for t in doc.tokens for n in numbers} - self.seen.keys()
                assert not missing, f"lost of {doc}: {sorted(missing)}"
            for name, stats in batches.stats().items():
                # A record that is left out after it was cut into pieces may be counted twice.
                may_count_twice = any(key[0] == name for key in self.ever_out)
                assert last[name] <= stats["passes"] <= last[name] + 0.5 * may_count_twice, name
                assert stats["dropped_records"] == 0, name
            for keys in self.sources.values():
                keys["max_epochs"] += 1
            self._write()
            batches.update()
            assert delivered(batches) == ids_of(doc for doc in self.data.docs if self._is_in(doc))

    def add_file(self, name, keys):
        """Whichever pass the file joins, its records are due in every pass from the cap on."""
        self.made["add_file"] += 1
        for doc in self.data.add(name, self.rng.randint(1, 40), mean=self.rng.choice([4, 25])):
            is_sure = keys["max_epochs"] and keys["weight"]
            self.due_from[doc.id] = keys["max_epochs"] if is_sure else None

    def lose_file(self, name, keys):
        left = [f for f in self.data.files(name) if f not in keys["exclude"]["files"]]
        file = self.rng.choice(left)
        others = set(left) & set(self._earlier_files[name]) - {file}
        if sum(doc.file in others for doc in self.data.of(name)) < 15:
            self.add_file(name, keys)
            return
        keys["exclude"]["files"].append(file)
        self.data.lose(name, file, damaged=self.rng.random() < 0.5)
        self.made["lose_file"] += 1

    def edit_list(self, name, keys):
        listed, docs = self.listed[name], [doc for doc in self.data.of(name) if doc.score != 4]
        listed -= set(self.rng.sample(sorted(listed), len(listed) // 3))
        by_key = "key" in keys["exclude"]
        listed |= {doc.id if by_key else doc.place for doc in self.rng.sample(docs, 5)}
        self.data.list(sorted(listed), f"{name}.txt")
        self.made["edit_list"] += 1

    def edit_filter(self, name, keys):
        if self.data.endings[name] in BARE:
            self.edit_list(name, keys)
            return
        others = [pair for pair in FILTERS if pair[1] is not self.passes[name]]
        keys["filter"], self.passes[name] = self.rng.choice(others)
        self.made["edit_filter"] += 1
        self.filter_edits[name] += 1

    def reweigh(self, name, keys):
        is_last = not any(other["weight"] for other in self.sources.values() if other is not keys)
        keys["weight"] = self.rng.choice(
            [w for w in (0, 0.1, 1, 3)[is_last:] if w != keys["weight"]]
        )
        self.made["reweigh"] += 1

    def raise_cap(self, name, keys):
        if not keys["max_epochs"]:
            self.reweigh(name, keys)
            return
        keys["max_epochs"] += 1
        self.made["raise_cap"] += 1

    def reorder(self, name, keys):
        if keys.get("shuffle") is False:
            self.reweigh(name, keys)
            return
        keys["shuffle"] = True if keys.get("shuffle") == "blocks" else "blocks"
        self.made["reorder"] += 1

    def _change(self, way):
        self._earlier_files = {name: self.data.files(name) for name in self.sources}
        for kind in self.rng.choices(CHANGES, k=self.rng.randint(1, 2)):
            name = self.rng.choice(sorted(self.sources))
            getattr(self, kind)(name, self.sources[name])
            self.made[way] += 1
        self._write()

    def _write(self):
        self.data.write(self.sources, unit=self.unit, new_files="adopt")
        self._docs = {doc[:3]: doc for doc in self.data.docs}
        self.ever_out |= {key for key, doc in self._docs.items() if not self._is_in(doc)}

    def _is_in(self, doc):
        is_lost = doc.file in self.sources[doc.source]["exclude"]["files"]
        is_listed = not self.listed[doc.source].isdisjoint([doc.id, doc.place])
        return not is_lost and not is_listed and self.passes[doc.source](doc.score)

    def _take(self, batches, count):
        for batch in itertools.islice(batches, count):
            found = []
            for origin in batches.origins():
                doc = self._docs[
                    origin.source, origin.file.rpartition("/")[2], origin.index_in_file
                ]
                assert self._is_in(doc), f"delivered though it is left out: {doc}"
                stop = origin.stop + (origin.stop + 1 == len(doc.tokens))  # only as a target
                for token in doc.tokens[origin.first : stop]:
                    self._note(token, origin.pass_number, doc)
                    found.append(token)
            assert sorted(found) == delivered([batch])

    def _note(self, token, number, doc):
        """A new filter goes by counts, so an early delivery stands for the pass before."""
        view = self.filter_edits[doc.source]
        if number > 1 and self.seen.get((token, number), view) < view:
            assert (token, number - 1) not in self.seen, f"repeated of {doc}"
            self.seen[token, number - 1] = self.seen.pop((token, number))
        assert (token, number) not in self.seen, f"repeated of {doc}"
        self.seen[token, number] = view

    def _furthest_pass(self, name):
        """The last pass that any lane has drawn from. New files are due in that pass at least."""
        run, lanes = codec.load(self.state)
        furthest = max(lane.cursors[name].next for lane in lanes.values())
        last = max(run.sources[name].order.passes.place(furthest)[0] + 1, 1)
        last = max(last, run.sources[name].lineage.ceiling)
        for doc in self.data.of(name):
            if doc.id in self.due_from:
                passes = [n for n in range(1, last + 1) if (doc.tokens[0], n) in self.seen]
                self.due_from[doc.id] = min([self.due_from[doc.id] or last, last, *passes])
        return last


def run(folder, seed, stages):
    """Returns how many changes of each kind were made, and in which way."""
    ledger = Ledger(folder, seed)
    for _ in range(stages):
        ledger.stage()
    ledger.finish()
    return ledger.made


@pytest.mark.parametrize("seed", range(3))
def test_no_token_is_lost_or_repeated_while_the_data_changes(tmp_path, seed):
    assert run(tmp_path, seed, stages=5).total() > 10


@pytest.mark.slow
def test_no_token_is_lost_or_repeated_through_a_thousand_changes(tmp_path):
    made, kinds = Counter(), {*CHANGES, "redeal"}
    for seed in itertools.count(100):
        print("seed", seed)
        made += run(tmp_path / str(seed), seed, stages=8)
        if sum(made[kind] for kind in kinds) >= 1000:
            break
    print(dict(sorted(made.items())))
    assert min(made[kind] for kind in (*kinds, "resume", "update", "watch")) >= 30
