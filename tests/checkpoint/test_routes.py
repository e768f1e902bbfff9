"""A save writes, and a change under a buffering stage is refused, however they are asked for."""

import grain
import pytest
from grain.experimental import (
    RebatchIterDataset,
    ThreadPrefetchIterDataset,
    WindowShuffleIterDataset,
)

import grainmix
from grainmix import GrainmixError
from tests.support import on_hosts, plain, resumed, take


def mixture(weight=1):
    a, b = ([[k, k] for k in range(first, first + 200)] for first in (0, 200))
    sources = {"a": {"data": a, "weight": weight}, "b": {"data": b, "weight": 1}}
    return {"max_epochs": 1, "sources": sources}


def loader(weight=1, **hosts):
    return grainmix.Loader(mixture(weight), global_batch_size=4, seq_len=2, **hosts)


def shuffled(dataset):
    return WindowShuffleIterDataset(dataset, window_size=20, seed=0)


def test_save_writes_a_folder_that_restore_reads(tmp_path):
    batches = iter(loader())
    take(batches, 3)
    batches.save(tmp_path / "new" / "3")
    again = iter(loader())
    again.restore(tmp_path / "new" / "3")
    assert plain(list(again)) == plain(list(batches))


def test_save_keeps_a_checkpoint_that_is_there(tmp_path):
    batches = iter(loader())
    batches.save(str(tmp_path))
    next(batches)
    with pytest.raises(GrainmixError, match="holds a checkpoint already"):
        batches.save(str(tmp_path))
    batches.restore(tmp_path)
    assert batches.step == 0


def test_hosts_save_one_checkpoint_together(tmp_path):
    def host(index, agree):
        batches = iter(loader(host_index=index, host_count=2, agree=agree))
        take(batches, 3)
        batches.save(tmp_path)
        return next(batches)["inputs"].tolist()

    first, second = on_hosts(2, host)
    alone = iter(loader())
    alone.restore(tmp_path)
    assert next(alone)["inputs"].tolist() == first + second


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda weight: shuffled(grainmix.mix(mixture(weight))),
        lambda weight: shuffled(loader(weight).map(dict)),
        lambda weight: RebatchIterDataset(loader(weight), 3),
        lambda weight: ThreadPrefetchIterDataset(shuffled(loader(weight)), prefetch_buffer_size=2),
        lambda weight: shuffled(ThreadPrefetchIterDataset(loader(weight), prefetch_buffer_size=2)),
    ],
)
def test_set_state_under_a_buffering_stage_resumes_only_unchanged(pipeline):
    elements = iter(pipeline(1))
    take(elements, 25)
    state = elements.get_state()
    with pytest.raises(GrainmixError, match="held records"):
        next(resumed(pipeline(5), state))
    assert plain(list(resumed(pipeline(1), state))) == plain(list(elements))


def test_set_state_under_stages_that_hold_nothing_applies_a_change():
    def pipeline(weight):
        return grainmix.mix(mixture(weight)).map(lambda record: record.value[0]).batch(4)

    elements = iter(pipeline(1))
    before = take(elements, 25)
    both = before + list(resumed(pipeline(5), elements.get_state()))
    assert sorted(number for batch in both for number in batch) == list(range(400))


def test_set_state_refuses_a_change_in_workers_that_cannot_see_later_stages():
    def pipeline(weight):
        options = grain.MultiprocessingOptions(num_workers=1)
        return shuffled(grainmix.mix(mixture(weight)).mp_prefetch(options))

    elements = iter(pipeline(1))
    take(elements, 25)
    state = elements.get_state()
    elements.close()
    with pytest.raises(Exception, match="MixtureRestore"):
        next(resumed(pipeline(5), state))
