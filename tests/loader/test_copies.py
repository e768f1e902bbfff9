"""Every rank, worker and thread gets its own data, or is refused."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import grainmix
from grainmix import GrainmixError

NUMBERS = {"numbers": {"data": [[k] for k in range(4000)], "max_epochs": 1}}
DATASETS = [
    lambda **hosts: grainmix.Loader(NUMBERS, global_batch_size=2, seq_len=4, **hosts),
    lambda **hosts: grainmix.mix(NUMBERS, **hosts),
]


def set_variables(monkeypatch, text):
    for pair in text.split():
        monkeypatch.setenv(*pair.split("="))


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize(
    "launcher",
    [
        "WORLD_SIZE=2 RANK=1",
        "SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0",
        "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1",
        "PMI_SIZE=2 PMI_RANK=1",
    ],
)
def test_a_launchers_copies_are_refused_until_hosts_are_given(dataset, launcher, monkeypatch):
    set_variables(monkeypatch, launcher)
    with iter(dataset()) as batches:
        assert batches.stats()["numbers"]["records"] == 0
        for _ in range(2):
            with pytest.raises(GrainmixError, match=r"host_index=int\(os.environ.*host_count=2"):
                next(batches)
    assert next(iter(dataset(host_index=1, host_count=2)))
    assert next(iter(dataset(host_index=0, host_count=1)))


@pytest.mark.parametrize(
    "job",
    [
        "SLURM_NTASKS=8 SLURM_PROCID=0",
        "SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0",
        "WORLD_SIZE=8",
        "WORLD_SIZE=1 RANK=0",
    ],
)
def test_one_process_in_a_batch_job_runs(job, monkeypatch):
    set_variables(monkeypatch, job)
    assert next(iter(DATASETS[0]()))["inputs_segmentation"].any()


def first_in_worker(dataset):
    info = SimpleNamespace(id=1, num_workers=2)
    sys.modules["torch.utils.data"] = SimpleNamespace(get_worker_info=lambda: info)
    own = next(iter(grainmix.mix(NUMBERS, host_index=1, host_count=2)))
    with pytest.raises(GrainmixError, match="one of 2 PyTorch workers"):
        next(iter(dataset))
    return own.source


def test_workers_that_inherit_one_place_are_refused():
    """tests/torch does the same with PyTorch's own workers."""
    dataset = grainmix.mix(NUMBERS, host_index=0, host_count=2)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(first_in_worker, [dataset]) == "numbers"


def test_threads_that_share_an_iterator_get_each_record_once():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)

    def roll_out(thread):
        indices = []
        for record in records:
            indices.append(record.index)
            if len(indices) % 200 == thread:
                records.set_shares({"numbers": 1})
                records.snapshot()
        return indices

    try:
        with iter(grainmix.mix(NUMBERS)) as records, ThreadPoolExecutor(4) as threads:
            indices = [index for some in threads.map(roll_out, range(4)) for index in some]
    finally:
        sys.setswitchinterval(interval)
    assert sorted(indices) == list(range(4000))
