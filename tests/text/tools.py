"""A tokenizer with one token for each letter, small chat templates, and records to give them."""

import functools
import itertools
import json

import grainmix
from grainmix.text.tokenizers.huggingface import HuggingFaceTokenizer

SPECIAL = ["<s>", "</s>", "<user>", "<assistant>", "<system>", "<tool>", "<end>", "<stop>"]
PIECES = SPECIAL + [chr(code) for code in range(10, 127)]
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
SPEC = {
    "version": "1.0",
    "added_tokens": [
        {"id": n, "content": token, "special": True, **FLAGS} for n, token in enumerate(SPECIAL)
    ],
    **dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor")),
    "decoder": {"type": "Fuse"},
    "model": {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(PIECES)}, "merges": []},
}

PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}" + PROMPT
TOOLS = (
    "{% if tools %}<system>{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<{{ m.role }}>"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<end>{% endfor %}"
) + PROMPT


@functools.cache
def letters(template=TOOLS):
    return HuggingFaceTokenizer(json.dumps(SPEC), {"chat_template": template})


def save_letters(folder, template=TOOLS):
    (folder / "tokenizer.json").write_text(json.dumps(SPEC))
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


def spelled(ids):
    return "".join(PIECES[number] for number in ids)


def marked(tokens):
    """A record's text, with brackets around the tokens that carry loss."""
    loss = [True] * len(tokens) if tokens.loss is None else tokens.loss
    runs = itertools.groupby(zip(tokens.ids, loss, strict=True), lambda pair: pair[1])
    texts = ((spelled(number for number, _ in run), on) for on, run in runs)
    return "".join(f"⟦{text}⟧" if on else text for text, on in texts)


def read_all(entry, template=TOOLS, **options):
    options.setdefault("tokenizer", letters(template))
    blend = grainmix.blend({"s": entry}, shuffle=False, **options)
    return [record.value for record in blend.read(range(len(blend)))]


def read(record, template=TOOLS, **keys):
    """One record as marked text. A list is a chat."""
    record = {"messages": record} if isinstance(record, list) else record
    named = {} if keys.keys() & {"prompt", "field", "chosen"} else {"messages": "messages"}
    return marked(read_all({"data": [record], **named, **keys}, template)[0])


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def result(content):
    return {"role": "tool", "content": content}


def call(name="tide", arguments=None):
    arguments = {"port": "Oban"} if arguments is None else arguments
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calls(*made, content=""):
    return answer(content, tool_calls=list(made or [call()]))
