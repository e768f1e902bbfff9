"""Programs that `torchrun` starts for the tests, and the model that they share."""

import datetime
import json
import os
import signal

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh

import grainmix.torch
from tests.support import take
from tests.torch.launch import ledger_of, note, run_job

VOCABULARY = 64


def tiny_config(kind=transformers.LlamaConfig, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return kind(vocab_size=VOCABULARY, **sizes | heads | options)


class NotingLlama(transformers.LlamaForCausalLM):
    """Notes the tokens that reach the model, and folds their unique ids into its vocabulary."""

    note = staticmethod(lambda training, tokens, targets: None)

    def forward(self, input_ids=None, labels=None, **kwargs):
        targets = kwargs.get("shift_labels", input_ids)
        self.note(self.training, input_ids[input_ids > 0].tolist(), targets[targets > 0].tolist())
        labels = folded(labels)
        kwargs["shift_labels"] = folded(kwargs.get("shift_labels"))
        return super().forward(input_ids=folded(input_ids), labels=labels, **kwargs)


class FoldingTrainer(grainmix.torch.Trainer):
    """Evaluation takes its targets from the batch, so those are folded here."""

    def prediction_step(self, model, inputs, *args, **options):
        if "shift_labels" in inputs:
            targets = inputs["shift_labels"]
            self.model.note(False, [], targets[targets > 0].tolist())
            inputs["shift_labels"] = folded(inputs["shift_labels"])
        return super().prediction_step(model, inputs, *args, **options)


def folded(ids):
    return None if ids is None else torch.where(ids < 0, ids, ids % VOCABULARY)


class Wrapped(torch.utils.data.IterableDataset):
    """What a user writes to give a loader to PyTorch's own DataLoader."""

    def __init__(self, file, plain):
        self.file, self.plain = file, plain

    def __iter__(self):
        kind = grainmix.Loader if self.plain else grainmix.torch.DataLoader
        return iter(kind(self.file, global_batch_size=2, seq_len=32))


def make_trainer(folder, trainer_options=(), **options):
    transformers.set_seed(0)
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    defaults = {"max_steps": 6, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    args = transformers.TrainingArguments(str(folder / "run"), **quiet | defaults | options)
    given = {"mixture": folder / "grain_mixture.json", "seq_len": 32} | dict(trainer_options)
    given["loader_options"] = {"vocab_size": 1 << 30} | given.get("loader_options", {})  # folded
    return FoldingTrainer(NotingLlama(tiny_config()), args, **given)


def train(folder, kill_at=None, resume=False, **options):
    trainer = make_trainer(folder, ddp_backend="gloo", **options)

    def noting(training, tokens, targets):
        step = trainer.state.global_step
        note(folder, step=step, training=training, tokens=tokens, targets=targets)
        if trainer.state.global_step == kill_at and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.model.note = noting
    trainer.train(resume_from_checkpoint=resume)


def loop(folder, steps, load=None, save=None, mesh=None, part=None, edit=None, **options):
    """A plain loop, with `torch.distributed.checkpoint`."""
    dist.init_process_group("gloo")
    file = folder / "grain_mixture.json"
    if mesh:
        group = init_device_mesh("cpu", tuple(mesh), mesh_dim_names=("dp", "tp"))
        options |= {"group": group[part] if part else group, "data_dims": "dp"}
    loader = grainmix.torch.DataLoader(file, global_batch_size=6, seq_len=32, **options)
    state = {"model": torch.nn.Linear(2, 2), "data": loader}
    if load:
        dcp.load(state, checkpoint_id=folder / load)
    for step in range(steps):
        if edit and step == 2 and dist.get_rank() == 0:
            file.write_text(json.dumps(edit))
        for batch in take(loader, 1):
            note(
                folder,
                rows=batch["input_ids"].tolist(),
                changed=loader.report.step,
                **ledger_of(batch["input_ids"], batch["shift_labels"]),
            )
    if save:
        dcp.save(state, checkpoint_id=folder / save)
    loader.close()
    dist.destroy_process_group()


def among_groups(folder):
    """Ranks 0 and 1 read together, rank 0 is in one more group, and rank 2 never comes."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))
    readers, _, rank = dist.new_group([0, 1]), dist.new_group([0, 2]), dist.get_rank()
    file, shape = folder / "grain_mixture.json", {"global_batch_size": 2, "seq_len": 32}
    if rank < 2:
        loader = grainmix.torch.DataLoader(file, **shape, group=readers)
        note(folder, rows=next(loader)["input_ids"].tolist())
        note(folder, seconds=loader.ranks.group.options._timeout.seconds)
    loader = grainmix.torch.DataLoader(file, **shape, data_rank=rank % 2, data_size=2)
    note(folder, rows=next(loader)["input_ids"].tolist())
    records = grainmix.torch.RecordLoader(file, max_tokens=200)
    note(folder, steps=[[record[:2] for record in step] for step in records])
    dist.destroy_process_group()


if __name__ == "__main__":
    run_job(globals())
