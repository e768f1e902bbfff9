"""From the first step, batches follow the weights, draw on many documents and finish each pass."""

import gzip
import json
from collections import Counter

import numpy as np
import pytest

from grainmix import GrainmixError, Loader
from tests.support import assert_resumes, ledgered, on_hosts, plain, resumed, take, tokens_of

WEIGHTS = {"web": 0.55, "code": 0.2, "books": 0.25}


def documents(count, mu, sigma, first):
    lengths = np.random.default_rng(first).lognormal(mu, sigma, count).astype(int) + 1
    tokens = np.arange(first, first + lengths.sum(), dtype=np.int32)
    return np.split(tokens, lengths.cumsum()[:-1])


@pytest.fixture(scope="module")
def data():
    """For rows of 256 tokens, these are as web pages, code and books are for rows of 8,192."""
    shapes = {"web": (60_000, 2.8, 1.0), "code": (8_000, 3.7, 1.6), "books": (800, 7.3, 0.8)}
    return {name: documents(*s, 1 + k * 10**7) for k, (name, s) in enumerate(shapes.items())}


def loader(data, lanes, rows=1, seq_len=256, mixture=(), **options):
    sources = {name: {"data": data[name], "weight": WEIGHTS[name]} for name in data}
    shape = {"global_batch_size": lanes * rows, "seq_len": seq_len, "lanes": lanes}
    return Loader({"unit": "tokens", "sources": sources, **dict(mixture)}, **shape | options)


def share_error(batches, weights=WEIGHTS):
    counts = np.bincount(tokens_of(batches) // 10**7, minlength=3)
    return abs(counts / counts.sum() - list(weights.values())).max()


def test_shares_hold_from_the_first_step_and_from_the_first_after_a_change(data):
    with iter(loader(data, 64)) as batches:
        first = take(batches, 10)
        batches.set_shares(shares := {"web": 0.2, "code": 0.2, "books": 0.6})
        after = take(batches, 10)
    assert share_error(first) < 0.02
    assert share_error(after, shares) < 0.02
    assert np.mean([batch["inputs_segmentation"] > 0 for batch in first + after]) > 0.99


def test_what_is_owed_is_carried_through_changes_of_length_and_lanes(data):
    delivered, state = [], None
    for leg in range(24):
        dataset = loader(data, (4, 2)[leg % 2], (2, 4)[leg % 2], 256 + leg)
        with resumed(dataset, state) if state else iter(dataset) as batches:
            delivered += take(batches, 5)
            state = batches.get_state()
    assert share_error(delivered) < 0.01


def books_of(batches):
    next(batches)
    return [piece.index for piece in batches.origins() if piece.source == "books"]


def test_the_book_rows_of_a_batch_come_from_many_books(data):
    with iter(loader(data, 1, 64)) as batches:
        steps = [books_of(batches) for _ in range(20)]
    pieces = sum(map(len, steps))
    assert sum(len(set(step)) for step in steps) > 0.9 * pieces
    again = sum(book in before for before, step in zip(steps, steps[1:]) for book in step)  # noqa: B905, RUF007
    assert again < 0.25 * pieces


def test_the_stored_order_gives_each_long_document_in_one_run():
    books = ledgered(documents(6, 5, 0.1, 1))
    mixture = {"books": {"data": books, "max_epochs": 1}}
    batches = Loader(mixture, global_batch_size=4, seq_len=16, shuffle=False, packing="concat")
    assert tokens_of(batches).tolist() == np.concatenate(books).tolist()


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_a_last_token_that_has_been_a_target_takes_no_piece(packing):
    rows = np.arange(1, 1 + 20 * 9).reshape(20, 9)
    mixture = {"rows": {"data": list(rows), "max_epochs": 1}}
    delivered = list(
        batches := iter(Loader(mixture, global_batch_size=1, seq_len=8, packing=packing))
    )
    assert sorted(batch["targets"][0].tolist() for batch in delivered) == rows[:, 1:].tolist()
    assert (batches.stats()["rows"]["tokens"], batches.stats()["rows"]["records"]) == (180, 20)


def reads(tmp_path, files, lanes, records, **keys):
    """How often each record was delivered, by its first token, once `records` of them were."""
    for number, rows in enumerate(files):
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / f"{number:03}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    source = {"path": str(tmp_path), "field": "ids", **keys}
    counts = Counter()
    with iter(Loader({"a": source}, global_batch_size=lanes, seq_len=64, lanes=lanes)) as batches:
        while counts.total() < records:
            next(batches)
            counts.update(piece.index for piece in batches.origins() if not piece.first)
    return counts


def test_no_record_gets_ahead_though_each_lane_has_a_slice_of_its_own(tmp_path):
    rows = [{"ids": [1] * (4 if k < 500 else 64)} for k in range(1000)]
    counts = reads(tmp_path, [rows], 8, 4000)
    assert len(counts) == 1000
    assert max(counts.values()) - min(counts.values()) <= 2


@pytest.mark.parametrize(
    ("files", "lanes", "is_kept", "keys"),
    [
        (1, 2, lambda k: k < 1600, {}),
        (1, 2, lambda k: k % 2 == 0, {"shuffle": False}),
        (32, 8, lambda k: k // 100 % 4 == 0, {}),
    ],
)
def test_an_epochs_worth_has_nearly_all_that_a_filter_keeps(tmp_path, files, lanes, is_kept, keys):
    rows = [{"ids": [1] * 16, "kept": is_kept(k)} for k in range(3200)]
    kept = sum(row["kept"] for row in rows)
    keys = {"filter": [["kept", "==", True]], **keys}
    assert len(reads(tmp_path, np.array_split(rows, files), lanes, kept, **keys)) > 0.95 * kept


def test_a_source_that_gives_no_lane_anything_is_refused():
    source = {"data": [[1]] * 50, "transform": lambda _: None, "shuffle": False}
    with pytest.raises(GrainmixError, match="can give nothing"):
        next(iter(Loader({"a": source}, global_batch_size=2, seq_len=4, lanes=2)))


def test_skipping_bad_records_does_not_swallow_a_whole_source():
    sources = {"good": {"data": [[1]], "weight": 1}, "bad": {"data": [[0.5]] * 9, "weight": 1}}
    with pytest.raises(GrainmixError, match=r'source "bad".*All 9 records'):
        next(iter(Loader(sources, global_batch_size=1, seq_len=4, on_bad_record="skip")))


def costs(batches, lanes):
    """By step, lane and row: the attention over each token's own document, and a constant part."""
    rows = [256 + batch["inputs_position"].sum(1) / 208 for batch in batches]
    return np.array(rows).reshape(len(batches), lanes, -1)


def slowest(cost):
    return (cost.sum(2).max(1) / cost.sum(2).mean(1)).mean()


def test_a_lanes_rows_come_costliest_first(data):
    cost = costs(take(loader(data, 16, 4), 8), 16)
    assert (np.diff(cost, axis=2) <= 1).all()
    assert slowest(cost) < 1.15


def test_balance_steps_puts_the_costly_rows_of_all_lanes_in_the_same_steps(data):
    usual, balanced = (take(loader(data, 16, balance_steps=k), 32) for k in (None, 16))
    assert slowest(costs(balanced, 16)) < 1.12 < 1.25 < slowest(costs(usual, 16))
    assert share_error(balanced) < 0.02


@pytest.fixture
def little(data):
    return {name: ledgered(records[: len(records) // 100]) for name, records in data.items()}


def test_balanced_batches_resume_exactly_and_are_the_same_on_any_hosts(little):
    options = {"balance_steps": 4, "prefetch": 0}
    assert_resumes(loader(little, 2, 2, **options), 11)

    def host(index, agree):
        return take(loader(little, 4, host_index=index, host_count=2, agree=agree, **options), 60)

    joined = [
        np.vstack([b["inputs"] for b in step]) for step in zip(*on_hosts(2, host), strict=True)
    ]
    assert plain(joined) == plain([b["inputs"] for b in take(loader(little, 4, **options), 60)])


@pytest.mark.parametrize("unit", ["tokens", "records"])
def test_changes_within_a_balanced_stretch_lose_and_repeat_nothing(little, unit):
    mixture, delivered, state = {"max_epochs": 1, "unit": unit}, [], None
    legs = [(4, 1, 256, 8), (4, 1, 200, 8), (2, 2, 200, 5), (2, 3, 200, 5), (2, 3, 200, None)]
    for *shape, steps in [*legs, (3, 1, 256, 16)]:
        dataset = loader(little, *shape, mixture, balance_steps=steps)
        batches = resumed(dataset, state) if state else iter(dataset)
        delivered += take(batches, 3)
        state = batches.get_state()
    delivered += batches
    everything = np.concatenate([record for records in little.values() for record in records])
    assert np.array_equal(np.sort(tokens_of(delivered)), everything)
    assert sum(source["tokens"] for source in batches.stats().values()) == len(everything)
