"""Compares ids and loss masks with Transformers and TRL, over the chat templates that TRL ships.

    pip install torch transformers trl
    python scripts/compare_templates.py [--only PATTERN] [--verbose]

It prints how each comparison came out, and exits with 1 if a difference has no known reason.
The manual explains the reasons.
"""

import argparse
import copy
import datetime
import functools
import itertools
import json
import logging
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import transformers
import trl

import grainmix
from grainmix.text.pairs import PARTS
from grainmix.text.tokenizers.load import load_tokenizer

VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = {p.stem: p.read_text() for p in sorted(Path(trl.__path__[0]).glob("chat_t*/*.jinja"))}
SPECIAL = re.compile(r"<[|｜][^\s<>]+>|<[^\s<>]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>")
ENDS = ("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "</s>")
MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
THINKING = re.compile(r"</?think>|<assistant>|<\|channel>thought|Let me see\.|\s")
AFTER_STOP = "they train on tokens after the stop token"
UNEXPLAINED = "UNEXPLAINED"


def turn(role: str, content: str = "", **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def call(number: int, port: str) -> dict[str, Any]:
    function = {"name": "tide", "arguments": {"port": port}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number: int, content: str) -> dict[str, Any]:
    return turn("tool", content, name="tide", tool_call_id=f"call0000{number}")


PORT = {"port": {"type": "string", "description": "Where."}}
SCHEMA = {"type": "object", "properties": PORT, "required": ["port"]}
TIDE = {"name": "tide", "description": "The height of the tide.", "parameters": SCHEMA}
TOOLS = {"tools": [{"type": "function", "function": TIDE}]}
ONE = [turn("user", "What is 2+2?"), turn("assistant", "It is 4.")]
TWO = [turn("user", "Und auf Deutsch? 数据"), turn("assistant", "Vier.\n\nNaïve, nicht?")]
ASK = [turn("user", "Tide in Oban?"), turn("assistant", tool_calls=[call(1, "Oban")])]
TOLD = [result(1, "3 metres"), turn("assistant", "Three metres.")]
BOTH = [turn("assistant", tool_calls=[call(1, "Oban"), call(2, "Leith")]), result(1, "3 metres")]
CHATS: dict[str, dict[str, Any]] = {
    "one turn": {"messages": ONE},
    "system": {"messages": [turn("system", "Be brief."), *ONE]},
    "three turns": {"messages": [*ONE, *TWO, turn("user", "yes"), turn("assistant", "yes")]},
    "no thinking": {"messages": ONE + TWO, "chat_template_kwargs": {"enable_thinking": False}},
    "reasoning": {
        "messages": [
            m | {"reasoning_content": "Let me see."} if m["role"] == "assistant" else m
            for m in ONE + TWO
        ]
    },
    "ends in a call": {"messages": ASK, **TOOLS},
    "call": {"messages": ASK + TOLD + ONE, **TOOLS},
    "two calls": {"messages": [ASK[0], *BOTH, result(2, "5 metres"), TOLD[1]], **TOOLS},
}


@functools.cache
def tokenizers(eos: str) -> tuple[Any, Any]:
    """One real vocabulary with the special tokens of all templates, for them and for us."""
    theirs = transformers.AutoTokenizer.from_pretrained(VOCABULARY)
    special = sorted({token for text in TEMPLATES.values() for token in SPECIAL.findall(text)})
    theirs.add_special_tokens(
        {"bos_token": "<s>", "eos_token": eos, "additional_special_tokens": special}
    )
    theirs.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return theirs, load_tokenizer(theirs)


class Comparison:
    """One template, as grainmix and as the other libraries apply it."""

    def __init__(self, template: str) -> None:
        self.template = template
        self.theirs, self.ours = tokenizers(next((t for t in ENDS if t in template), ENDS[-1]))
        self.theirs.chat_template = template

    def read(self, record: dict[str, Any], template: str | None = None, **keys: str) -> Any:
        """Our tokens for a record, or the reason why it is bad."""
        source: dict[str, Any] = {
            "data": [record],
            "chat_template": template or self.template,
            **keys,
        }
        source["allow_unused"] = ["tools", "reasoning"]
        try:
            return grainmix.blend({"s": source}, tokenizer=self.ours)[0].value
        except grainmix.GrainmixError as error:
            return str(error)

    def apply(self, record: dict[str, Any], **options: bool) -> Any:
        """What Transformers makes of a chat, or None if the template raises."""
        try:
            return self.theirs.apply_chat_template(
                copy.deepcopy(record["messages"]),
                tools=record.get("tools"),
                return_assistant_tokens_mask=bool(MARK.search(self.template)),
                **record.get("chat_template_kwargs", {}),
                **options,
            )
        except Exception:
            return None

    def trained(self, ids: Any, loss: Any) -> list[str]:
        runs = itertools.groupby(zip(ids, loss, strict=True), lambda pair: bool(pair[1]))
        return [self.theirs.decode([i for i, _ in run]) for on, run in runs if on]

    def is_whole(self, record: dict[str, Any], ids: Any) -> bool:
        """Whether every turn and call is in the text, and no argument is a Python dict."""
        text = self.theirs.decode(ids)
        calls = [c for message in record["messages"] for c in message.get("tool_calls", ())]
        answers = text.replace(ASK[0]["content"], "")
        return (
            all(message["content"] in text for message in record["messages"])
            and all(c["function"]["arguments"]["port"] in answers for c in calls)
            and "{'port': '" not in text
        )

    def ids(self, record: dict[str, Any], theirs: Any, ours: Any) -> str:
        if not isinstance(ours, str) and not self.is_whole(record, ours.ids):
            return UNEXPLAINED
        if theirs is None:
            return "both refuse" if isinstance(ours, str) else "only grainmix renders it"
        is_whole = self.is_whole(record, theirs["input_ids"])
        if isinstance(ours, str):
            return UNEXPLAINED if is_whole else "they drop a turn or a call; we refuse"
        if ours.ids.tolist() == theirs["input_ids"]:
            return "equal"
        if not is_whole:
            return "they drop or garble a turn or a call; we show it"
        if ours.ids[:-1].tolist() == theirs["input_ids"] and ours.loss[-1]:
            return "we add the missing stop token"
        return UNEXPLAINED

    def masks(self, theirs: list[str], ours: list[str]) -> str:
        if ours == theirs:
            return "equal"
        if ours == [text.rstrip() for text in theirs]:
            return "they train on whitespace after the stop token"
        if ours == [text.removesuffix(self.theirs.eos_token).rstrip() for text in theirs]:
            return AFTER_STOP
        return UNEXPLAINED

    def chats(self) -> Iterator[tuple[str, str, str, Any]]:
        unmarked = MARK.sub(lambda m: m[1] + ("endif" if m[2] else "if 1") + m[3], self.template)
        for name, record in CHATS.items():
            theirs, ours = self.apply(record), self.read(record, messages="messages")
            outcome = self.ids(record, theirs, ours)
            texts = [theirs and self.theirs.decode(theirs["input_ids"])]
            texts.append(ours if isinstance(ours, str) else self.theirs.decode(ours.ids))
            yield "ids", name, outcome, texts
            if outcome == "equal" and "assistant_masks" in theirs:
                marked = self.trained(theirs["input_ids"], theirs["assistant_masks"])
                found = self.trained(ours.ids, ours.loss)
                yield "masks, by marks", name, self.masks(marked, found), [marked, found]
                ours = self.read(record, unmarked, messages="messages")
                found = [ours] if isinstance(ours, str) else self.trained(ours.ids, ours.loss)
                outcome = self.masks(marked, found)
                if outcome == UNEXPLAINED and not isinstance(ours, str):
                    outcome = self.starts(record, marked, ours)
                yield "masks, marks removed", name, outcome, [marked, found]

    def starts(self, record: dict[str, Any], marked: list[str], ours: Any) -> str:
        """Explains turns that end where the marks do and start elsewhere."""
        messages, found = record["messages"], self.trained(ours.ids, ours.loss)
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        firsts = [k for k in range(1, len(ours)) if ours.loss[k] and not ours.loss[k - 1]]
        if not len(turns) == len(marked) == len(found):
            return UNEXPLAINED
        outcome = "we start at the end of the generation prompt; the marks do not"
        for at, first, *texts in zip(turns, firsts, marked, found, strict=True):
            short, long = sorted((text.strip() for text in texts), key=len)
            prompt = self.apply(record | {"messages": messages[:at]}, add_generation_prompt=True)
            ends = [self.theirs.decode(ids) for ids in (prompt["input_ids"], ours.ids[:first])]
            if not long.endswith(short):
                return UNEXPLAINED
            if short != long and not ends[1].rstrip().endswith(ends[0].rstrip()[-12:]):
                if THINKING.sub("", long.removesuffix(short)):
                    return UNEXPLAINED
                outcome = "the turn lacks the prompt's reasoning block, and we differ inside it"
        return outcome

    def trainers(self, folder: str) -> Iterator[tuple[str, str, str, Any]]:
        """A prompt with a completion, and a preference pair, as TRL's trainers prepare them."""
        record = {"prompt": [*ONE, TWO[0]], "completion": TWO[1:]}
        whole = {"messages": ONE + TWO}
        if self.ids(whole, self.apply(whole), self.read(whole, messages="messages")) != "equal":
            return
        row = self.prepared(trl.SFTTrainer, trl.SFTConfig, record, folder)
        ours = self.read(record, prompt="prompt", completion="completion")
        texts = [self.trained(row["input_ids"], [label != -100 for label in row["labels"]])]
        texts.append(self.trained(ours.ids, ours.loss))
        is_same = ours.ids.tolist() == row["input_ids"]
        yield "SFTTrainer", "", self.answers(*texts) if is_same else UNEXPLAINED, texts

        record = {"chosen": ONE + TWO, "rejected": [*ONE, TWO[0], turn("assistant", "Vier nie.")]}
        row = self.prepared(trl.DPOTrainer, trl.DPOConfig, record, folder)
        ours = self.read(record, chosen="chosen", rejected="rejected")
        texts = [[self.theirs.decode(row[f"{part}_ids"]) for part in PARTS]]
        texts.append([self.theirs.decode(getattr(ours, part)) for part in PARTS])
        ids = [*ours.prompt, *ours.chosen]
        is_same = ids == (row["prompt_ids"] + row["chosen_ids"])[: len(ids)]
        outcome = self.answers(texts[0][1:], texts[1][1:]) if is_same else UNEXPLAINED
        yield "DPOTrainer", "", outcome, texts

    def answers(self, theirs: list[str], ours: list[str]) -> str:
        """TRL takes all that follows the tokens of the prompt, whatever the template marks."""
        if (outcome := self.masks(theirs, ours)) != UNEXPLAINED:
            return outcome
        marks = self.apply({"messages": ONE + TWO})
        if "assistant_masks" in marks:
            last = self.trained(marks["input_ids"], marks["assistant_masks"])[-1]
            return "we follow the template's marks" if ours[0] == last else UNEXPLAINED
        for their, our in zip(theirs, ours, strict=True):
            before, found, _ = their.partition(our)
            if not found or before.strip() or not SPECIAL.findall(our)[-1:]:
                return UNEXPLAINED
        if theirs[0].startswith(ours[0]):
            return AFTER_STOP
        return "they train on the whitespace that ends the header"

    def prepared(self, trainer: Any, config: Any, record: dict[str, Any], folder: str) -> Any:
        arguments = config(folder, use_cpu=True, bf16=False, report_to=[], max_steps=1)
        data = datasets.Dataset.from_list([record]).to_iterable_dataset()
        extra = {"ref_model": model(1)} if trainer is trl.DPOTrainer else {}
        made = trainer(
            model(0), args=arguments, train_dataset=data, processing_class=self.theirs, **extra
        )
        return next(iter(made.train_dataset))


@functools.cache
def model(number: int) -> Any:
    """The trainers want one, though nothing is trained."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern in the names of templates")
    parser.add_argument("--verbose", action="store_true", help="print every difference")
    parser.add_argument("--no-trainers", action="store_true", help="compare only chats")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    names = [name for name in TEMPLATES if re.search(options.only, name)]
    counts = Counter[tuple[str, str]]()
    clock = mock.Mock(now=lambda: datetime.datetime(2025, 1, 1))  # the date that grainmix gives
    today = mock.patch("transformers.utils.chat_template_utils.datetime", clock)
    with tempfile.TemporaryDirectory() as folder, today:
        for name in names:
            comparison = Comparison(TEMPLATES[name])
            trainers = () if options.no_trainers else comparison.trainers(folder)
            for what, chat, outcome, texts in itertools.chain(comparison.chats(), trainers):
                counts[what, outcome] += 1
                if outcome == UNEXPLAINED or (options.verbose and outcome != "equal"):
                    print(json.dumps([name, what, chat, outcome, *texts], ensure_ascii=False))
    print(f"{len(names)} templates; TRL {trl.__version__}, Transformers {transformers.__version__}")
    for (what, outcome), count in sorted(counts.items()):
        print(f"{what:22}{count:6,}  {outcome}")
    return int(any(outcome == UNEXPLAINED for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
