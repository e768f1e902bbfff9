"""A stream that can save its place is resumed exactly, and changed without loss."""

import grain
import numpy as np
import pytest

import grainmix
from tests.support import assert_resumes, ledgered, on_hosts, plain, resumed, take, tokens_of

RECORDS = [list(range(40 * k, 40 * k + 1 + k % 37)) for k in range(300)]
OTHER = [[100_000 + k] for k in range(500)]


class Part:
    def __init__(self, lane, lanes):
        self._at, self._lanes = lane, lanes

    def __iter__(self):
        return self

    def __next__(self):
        if self._at >= len(RECORDS):
            raise StopIteration
        self._at += self._lanes
        return RECORDS[self._at - self._lanes]

    def state_dict(self):
        return {"at": self._at}

    def load_state_dict(self, state):
        self._at = state["at"]


def hugging_face():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"ids": RECORDS}).to_iterable_dataset(num_shards=4)


def from_grain():
    return grain.MapDataset.source(RECORDS).to_iter_dataset(grain.ReadOptions(0, 0))


@pytest.fixture(params=[lambda: Part, from_grain, hugging_face], ids=["function", "grain", "hf"])
def stream(request):
    return request.param()


def loader(stream, weights=(1, 1), epochs=None, **options):
    sources = {
        "stream": {"data": stream, "weight": weights[0]},
        "other": {"data": OTHER, "weight": weights[1]},
    }
    mixture = {"sources": sources, **({"max_epochs": epochs} if epochs else {})}
    return grainmix.Loader(
        mixture, **{"global_batch_size": 8, "seq_len": 32, "lanes": 2, **options}
    )


def test_a_resume_is_exact_also_across_the_end_of_a_pass(stream):
    assert_resumes(loader(stream, global_batch_size=64, prefetch=0), 6)


def test_reweighting_removing_and_adding_back_loses_and_repeats_nothing(stream):
    ledgered(RECORDS)
    delivered, state = [], None
    for weights, steps in ((1, 1), 5), ((3, 1), 9), ((0, 1), 1), ((1, 2), None):
        dataset = loader(stream, weights, epochs=2)
        with resumed(dataset, state) if state else iter(dataset) as batches:
            delivered += take(batches, steps)
            state = batches.get_state()
    assert sorted(tokens_of(delivered)) == sorted(np.concatenate(2 * [*RECORDS, *OTHER]))
    assert batches.stats()["stream"]["passes"] == 2


def test_a_pass_does_not_count_while_its_records_are_held_for_packing():
    with iter(loader(Part, weights=(1, 0), epochs=2)) as batches:
        for _ in batches:
            stats = batches.stats()["stream"]
            assert stats["passes"] * len(RECORDS) <= stats["records"]
        assert batches.stats()["stream"]["passes"] == 2


def test_batches_are_the_same_on_two_hosts():
    def host(index, agree):
        return list(loader(Part, epochs=1, host_index=index, host_count=2, agree=agree))

    joined = [
        np.concatenate([b["inputs"] for b in step]) for step in zip(*on_hosts(2, host), strict=True)
    ]
    assert plain(joined) == plain([batch["inputs"] for batch in loader(Part, epochs=1)])


def test_mix_delivers_a_streams_records_in_its_order():
    records = grainmix.mix({"sources": {"s": {"data": Part, "weight": 1}}, "max_epochs": 1})
    assert [(record.index, record.value) for record in records] == list(enumerate(RECORDS))


def test_other_lanes_are_refused_with_the_reason():
    batches = iter(loader(Part))
    next(batches)
    with pytest.raises(grainmix.GrainmixError, match=r'"stream" is a stream.*Use lanes=2'):
        resumed(loader(Part, lanes=4), batches.get_state())


def test_a_stream_that_changed_since_the_save_is_refused(monkeypatch):
    batches = iter(loader(Part, lanes=1))
    take(batches, 14)
    state = batches.get_state()
    monkeypatch.setitem(globals(), "RECORDS", [*RECORDS[:9], *RECORDS[10:]])
    with pytest.raises(grainmix.GrainmixError, match="no longer gives the saved record"):
        next(resumed(loader(Part, lanes=1), state))


def test_a_shuffle_buffer_that_is_not_saved_is_refused_at_the_start():
    with pytest.raises(grainmix.GrainmixError, match="shuffle buffer"):
        next(iter(loader(hugging_face().shuffle(seed=0, buffer_size=50))))


@pytest.mark.parametrize(
    "keys", [{}, {"weight": 1, "slice": ":9"}, {"weight": 1, "max_epochs": 1.5}]
)
def test_keys_that_need_a_size_are_refused(keys):
    with pytest.raises(grainmix.GrainmixError, match="a size that a stream does not tell"):
        grainmix.load_mixture({"s": {"data": Part, **keys}})
