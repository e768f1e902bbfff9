"""torchtitan's own `main`, with what it needs of a GPU replaced so that it runs on CPU."""

import os
import signal
import sys
import types
from collections import defaultdict
from unittest import mock

import torch

from tests.support import chat_tokenizer
from tests.torch.launch import ledger_of, note, run_job


def config():
    """What a user writes, as `--module tests.torch.titan_jobs --config config` names it."""
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    from grainmix.torch import TitanLoader

    made = llama3_debugmodel()
    del made.model_spec.model.layers[1:]
    made.dataloader = TitanLoader.Config()
    made.validator.dataloader = TitanLoader.Config()
    made.activation_checkpoint = None
    return made


def run_on_cpu():
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", mock.MagicMock()
    utils.get_local_device = lambda: torch.device("cpu")
    utils.device_module.get_device_name.return_value = "cpu"
    utils.device_module.get_device_properties.return_value = types.SimpleNamespace(total_memory=1)
    utils.device_module.memory_stats.return_value = defaultdict(int)
    from torch.distributed.fsdp import FSDPModule
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import FlexAttention
    from torchtitan.models.common.decoder import Decoder

    def within_documents(self, positions):
        documents = (positions == 0).cumsum(1)
        return (documents[:, :, None] == documents[:, None]).tril()[:, None]

    def attend(self, q_BLNH, k_BLNH, v_BLNH, *, attention_masks, scale=None, **_):
        heads = (one.transpose(1, 2) for one in (q_BLNH, k_BLNH, v_BLNH))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*heads, attention_masks, scale=scale, enable_gqa=True).transpose(1, 2)

    Decoder.get_attention_masks, FlexAttention.forward = within_documents, attend
    FSDPModule.set_gradient_divide_factor = lambda self, _: self.set_force_sum_reduction_for_comms(
        True
    )  # gloo has no other reduction
    distributed.set_pg_timeouts = lambda **_: None


def train(folder, flags, kill_at=None):
    run_on_cpu()
    from torchtitan import train, trainer
    from torchtitan.components.validate import Validator

    def noting(kind, training):
        process = kind.post_dataloading_process

        def noted(self, inputs, labels, *others):
            step = self.step if training else None
            note(folder, step=step, **ledger_of(inputs["input"], labels))
            if training:
                assert self.dataloader.loader.step == self.step
                if step == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
            return process(self, inputs, labels, *others)

        kind.post_dataloading_process = noted

    noting(trainer.Trainer, True), noting(Validator, False)
    sys.argv[1:] = f"""--module tests.torch.titan_jobs --config config --dump_folder {folder}/run
        --hf_assets_path {chat_tokenizer()} --dataloader.dataset_path {folder}/mixture.json
        --training.seq_len 16 --training.steps 100 --training.disable_cuda_graphs
        --training.mixed_precision_param float32 --parallelism.spmd_backend partial_dtensor
        --checkpoint.enable --checkpoint.interval 4 --validator.enable {flags}""".split()
    train.main()


if __name__ == "__main__":
    run_job(globals())
