"""torchtitan and Megatron, on CPU. scripts/test_pretrainers.sh runs these."""

import itertools
import json
import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("torchtitan")
pytest.importorskip("megatron.core")

import grainmix.torch  # noqa: E402
from tests.formats import writers  # noqa: E402
from tests.support import lengths, take  # noqa: E402
from tests.torch import megatron_jobs, titan_jobs  # noqa: E402
from tests.torch.launch import assert_each_once, torchrun  # noqa: E402


@pytest.fixture
def ids(tmp_path):
    """Three Megatron files, whose ids are unique and below 2,048."""
    found = {}
    for k, name in enumerate("abc"):
        sizes = lengths(60, mean=9, seed=k)
        found[name] = np.split(1 + 680 * k + np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        writers.megatron(tmp_path / name, [part.tolist() for part in found[name]])
    return found


@pytest.fixture
def alone(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def write(folder, holdout=0, **weights):
    sources = {name: {"path": name, "weight": weight} for name, weight in weights.items()}
    mixture = {"sources": sources, "max_epochs": 1, "holdout": holdout}
    (folder / "mixture.json").write_text(json.dumps(mixture))


def flat(ids):
    return np.concatenate([*itertools.chain(*ids.values())]).tolist()


def test_torchtitan_trains_on_every_token_once_through_a_kill_an_edit_and_a_resize(tmp_path, ids):
    write(tmp_path, holdout=2, a=3, b=1)
    flags = "--training.local_batch_size 1 --training.global_batch_size 4"
    code, output, killed = torchrun(2, titan_jobs.train, tmp_path, flags=flags, kill_at=7)
    assert code != 0
    assert max(line["step"] or 0 for rank in killed for line in rank) == 7, output[-6000:]

    write(tmp_path, holdout=2, a=1, b=2, c=2)
    flags = "--training.local_batch_size 2 --training.global_batch_size 6"
    flags += " --parallelism.tensor_parallel_degree 2"
    code, output, resumed = torchrun(2, titan_jobs.train, tmp_path, flags=flags)
    assert code == 0, output[-6000:]
    assert resumed[0] == resumed[1]
    assert resumed[0][0]["step"] == 5

    lines = [line for rank in killed for line in rank if (line["step"] or 9) <= 4] + resumed[0]
    held_out = {k for line in lines if not line["step"] for k in line["tokens"] + line["targets"]}
    assert [sum(part[0] in held_out for part in ids[name]) for name in "abc"] == [2] * 3
    assert_each_once([line for line in lines if line["step"]], set(flat(ids)) - held_out)


def test_megatron_saves_on_some_ranks_and_resumes_on_others_with_an_edit(tmp_path, ids):
    write(tmp_path, a=3, b=1)
    code, output, first = torchrun(4, megatron_jobs.train, tmp_path, steps=3, tensor_size=2)
    assert code == 0, output[-6000:]
    assert [line["tokens"] for line in first[0]] == [line["tokens"] for line in first[1]]
    write(tmp_path, a=1, b=2, c=2)
    options = {"steps": 99, "tensor_size": 1, "iteration": 3, "global_batch_size": 6}
    code, output, rest = torchrun(3, megatron_jobs.train, tmp_path, **options)
    assert code == 0, output[-6000:]
    lines = [line for line in itertools.chain(*first, *rest) if line["is_first"]]
    assert_each_once(lines, flat(ids))
    assert all(math.isfinite(line["loss"]) for line in lines)


def test_a_blend_and_its_split_give_training_and_validation_their_own_documents(
    tmp_path, ids, alone
):
    blend = ["1", str(tmp_path / "a"), "3", str(tmp_path / "b")]
    args = megatron_jobs.arguments(tmp_path, data_path=blend, split="90,10,0", eval_iters=2)
    train, valid, test = grainmix.torch.megatron_datasets(args, alone)
    trained, checked = (
        torch.cat([batch["tokens"] for batch in take(batches, 200)]) for batches in (train, valid)
    )
    assert (trained < 681).sum() / (trained > 680).sum() == pytest.approx(1 / 3, abs=0.04)
    for found, part in (trained, slice(54)), (checked, slice(54, None)):
        firsts = {record[0] for name in "ab" for record in ids[name]} & set(found.ravel().tolist())
        assert firsts == {record[0] for name in "ab" for record in ids[name][part]}
    assert test is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dataloader_type": "single"}, "Add --dataloader-type external"),
        ({"rampup_batch_size": [1, 1, 9]}, "--rampup-batch-size does not work"),
        ({"iteration": 5}, "holds no state of the data"),
        ({"global_batch_size": 7}, "Use a multiple of 2"),
    ],
)
def test_a_job_that_would_get_wrong_data_is_refused(tmp_path, ids, alone, given, message):
    write(tmp_path, a=1)
    with pytest.raises(grainmix.GrainmixError, match=message):
        grainmix.torch.megatron_datasets(megatron_jobs.arguments(tmp_path, **given), alone)


def test_bridge_gets_one_row_whose_documents_context_parallelism_can_divide(tmp_path, ids, alone):
    write(tmp_path, a=1)
    shape = {"global_batch_size": 4, "micro_batch_size": 2, "seq_len": 16}
    options = {"group": alone, "context_parallel_size": 2, "for_bridge": True, **shape}
    loader, again = (
        grainmix.torch.MegatronLoader(tmp_path / "mixture.json", **options) for _ in range(2)
    )
    take(loader, 2)
    again.restore_state(loader.save_state())
    batch = next(again)
    assert torch.equal(batch["tokens"], next(loader)["tokens"])
    bounds = batch["cu_seqlens_q_padded"]
    assert (batch["tokens"].shape, bounds[-1], (bounds % 4).any()) == ((1, 32), 32, False)
    assert bounds[:-1].tolist() == (batch["position_ids"][0] == 0).nonzero().ravel().tolist()
