"""Runs whose records the first release rendered otherwise. Each record holds its number as #N#.

To record their states, run this file with that release on the path, in place of this package.
"""

import json
import re
import tempfile
from pathlib import Path

import grainmix

STATES = Path(__file__).with_name("released.json")
COUNT, STEPS = 90, 2
SPECIAL = ["<s>", "</s>", "<end>"]
PIECES = SPECIAL + [chr(code) for code in range(10, 127)]
TEMPLATE = (
    "{% for m in messages if m.role in ['user', 'assistant', 'tool'] %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<end>{% endfor %}"
)


def chat(number, *between):
    turns = [("human", f"#{number}#"), *between, ("gpt", "a" * (number % 7))]
    return {"m": [{"from": role, "value": value} for role, value in turns]}


def with_escapes(number):
    call = {"function": {"name": "f", "arguments": '{"a":        "b"}'}}
    return {"m": [*chat(number)["m"], {"role": "assistant", "tool_calls": [call]}]}


def padded(number):
    ids = [PIECES.index(letter) for letter in f"#{number}#"]
    return {"input_ids": [*ids, 2, 2, 2], "attention_mask": [1] * len(ids) + [0] * 3}


def filler(number):
    return "".join(chr(65 + (number + k) % 26) for k in range(number * 7 % 50))


CALL = ("function_call", '{"name": "f", "arguments": {}}')
CHATS = {"messages": "m"}
CUT = {"seq_len": 64, "overflow": "truncate"}
RUNS = {
    "longer": (lambda n: chat(n, CALL, ("observation", "3")), CHATS, {"seq_len": 128}),
    "too-long": (lambda n: chat(n, CALL, ("observation", "3" * n)), CHATS, CUT),
    "shorter": (with_escapes, CHATS, {"seq_len": 256}),
    "bad": (lambda n: chat(n, *[("judge", "b")] * (n % 2)), CHATS, {"seq_len": 64}),
    "padded": (padded, {"field": "input_ids"}, {"seq_len": 32}),
    "whole-text": (lambda n: f"<s>#{n}#{filler(n)}</s>", {}, {"seq_len": 64}),
    "split-text": (lambda n: f"<s>#{n}#{filler(n)}</s>", {}, {"seq_len": 16}),
    "concat": (lambda n: f"<s>#{n}#{filler(n)}", {}, {"seq_len": 16, "packing": "concat"}),
    "budget": (lambda n: chat(n, CALL, ("observation", "3")), CHATS, None),
}


def save_tokenizer(folder):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": t, "special": True, **flags} for n, t in enumerate(SPECIAL)]
    model = {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(PIECES)}, "merges": []}
    spec = {"version": "1.0", "added_tokens": added, "model": model}
    Path(folder, "tokenizer.json").write_text(json.dumps(spec))
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def dataset(name, tokenizer):
    make, keys, shape = RUNS[name]
    mixture = {"s": {"data": list(map(make, range(COUNT))), "max_epochs": 1, **keys}}
    options = {"tokenizer": tokenizer, "on_bad_record": "skip"}
    if shape is None:
        return grainmix.mix(mixture, **options).batch_by_tokens(128)
    return grainmix.Loader(mixture, global_batch_size=2, **shape, **options)


def text_of(batch):
    """The text of a batch's tokens, without the special ones."""
    if isinstance(batch, list):
        ids = [number for record in batch for number in record.value.ids]
    else:
        ids = batch["inputs"][batch["inputs_segmentation"] > 0]
    return re.sub("|".join(SPECIAL), "", "".join(PIECES[number] for number in ids))


if __name__ == "__main__":
    recorded = {}
    with tempfile.TemporaryDirectory() as scratch:
        for run in RUNS:
            with iter(dataset(run, save_tokenizer(scratch))) as batches:
                text = "".join(text_of(next(batches)) for _ in range(STEPS))
                state = json.dumps(batches.get_state()).replace(scratch, "tokenizer")
                recorded[run] = {"text": text, "state": json.loads(state)}
    STATES.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
