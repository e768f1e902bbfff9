"""TRL's trainers on a tiny model with a real chat tokenizer, in this process or under torchrun."""

import json
import os
import signal

import transformers
import trl

import grainmix.torch
from tests.support import chat_tokenizer
from tests.torch.launch import note, run_job

QUIET = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": False}
QUIET["gradient_checkpointing"] = False


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(chat_tokenizer())


def model():
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=49152, num_attention_heads=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def grpo(folder, kill_at=None, resume=False, solve_at=None, **options):
    """Notes the prompts that are rewarded at each step. At `solve_at`, every fifth is dropped."""

    def reward(completions, number, trainer_state, **_):
        note(folder, step=trainer_state.global_step, numbers=number)
        if trainer_state.global_step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return [float(len(completion[0]["content"])) for completion in completions]

    class DropSolved(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == solve_at:
                solved = {"key": "number", "records": list(range(0, 41, 5))}
                trainer.loader.update(
                    trainer.loader.mixture.with_keys({"sums": {"exclude": solved}})
                )

    sizes = {"num_generations": 2, "max_completion_length": 3, "per_device_train_batch_size": 2}
    options = QUIET | sizes | {"num_train_epochs": 1, "save_steps": 2} | options
    sums = {"path": str(folder / "sums.jsonl"), "prompt": "question", "as_chat": True}
    trainer = grainmix.torch.GRPOTrainer(
        model(),
        reward,
        trl.GRPOConfig(str(folder / "run"), ddp_backend="gloo", **options),
        mixture={"sums": sums | {"max_prompt_length": 60}},
        processing_class=tokenizer(),
        callbacks=[DropSolved()],
    )
    trainer.train(resume_from_checkpoint=resume)


def write_sums(folder):
    """41 prompts, and a 42nd that is too long."""
    questions = [*(f"{k} + 1?" for k in range(41)), "Add. " * 60]
    lines = (json.dumps({"question": text, "number": k}) for k, text in enumerate(questions))
    (folder / "sums.jsonl").write_text("\n".join(lines))


if __name__ == "__main__":
    run_job(globals())
