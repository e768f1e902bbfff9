"""megatron-core's `GPTModel` on CPU, fed and saved as Megatron-LM's training loop does it."""

import contextlib
import types
from unittest import mock

import torch
import torch.distributed as dist

import grainmix.torch
from tests.torch.launch import ledger_of, note, run_job


def arguments(folder, **given):
    """Megatron-LM's arguments that bear on data."""
    flags = {"dataloader_type": "external", "dataloader_inter_document_masking": True}
    flags |= {"create_attention_mask_in_dataloader": False, "context_parallel_size": 1}
    sizes = {"micro_batch_size": 2, "global_batch_size": 8, "seq_length": 16, "eval_iters": 0}
    run = {"save": str(folder / "run"), "load": str(folder / "run"), "iteration": 0, "seed": 1234}
    data = {"data_path": [str(folder / "mixture.json")], "split": "100,0,0"}
    return types.SimpleNamespace(**flags | sizes | run | data | given)


def gpt(tensor_size):
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    torch.cuda.current_device = lambda: "cpu"
    tensor_parallel.get_cuda_rng_tracker = lambda: mock.Mock(fork=contextlib.nullcontext)
    torch.manual_seed(0)
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    config = TransformerConfig(
        **sizes, use_cpu_initialization=True, tensor_model_parallel_size=tensor_size
    )
    return GPTModel(config, get_gpt_layer_local_spec(), vocab_size=2048, max_sequence_length=16)


def train(folder, steps, tensor_size, **given):
    from megatron.core import parallel_state as mpu

    dist.init_process_group("gloo")
    mpu.initialize_model_parallel(tensor_size)
    model, args, group = gpt(tensor_size), arguments(folder, **given), mpu.get_data_parallel_group()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches, _, _ = grainmix.torch.megatron_datasets(args, group)
    is_first = mpu.get_tensor_model_parallel_rank() == 0
    for batch in batches:
        ends = batch["cu_seqlens"][:, None, 1:].long()
        documents = (torch.arange(16)[:, None] >= ends).sum(2)
        hidden = ~(documents[:, :, None] == documents[:, None]).tril()[:, None]
        losses = model(batch["tokens"], batch["position_ids"], hidden, labels=batch["labels"])
        (loss := (losses * batch["loss_mask"]).mean()).backward()
        scored = batch["labels"] * batch["loss_mask"].long()
        note(folder, is_first=is_first, loss=loss.item(), **ledger_of(batch["tokens"], scored))
        if batch.ends_step:
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad, group=group)
            optimizer.step(), optimizer.zero_grad()
            if batches.step == steps:
                break
    if is_first and (state := batches.save_state()) is not None:
        place = folder / args.dataloader_save / f"iter_{batches.step:07}" / "mp_rank_00"
        place.mkdir(parents=True)
        file = place / f"train_dataloader_dprank{group.rank():03}.pt"
        torch.save({"dataloader_state_dict": state}, file)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_job(globals())
