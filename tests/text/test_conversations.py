"""Nothing in a conversation is dropped or changed in silence."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from tests.text.texts import text_of, write_jsonl
from tests.text.tools import (
    PLAIN,
    PROMPT,
    TOOLS,
    answer,
    call,
    calls,
    letters,
    marked,
    read,
    read_all,
    result,
    save_letters,
    user,
)

TIDE = {"name": "tide", "parameters": {}}
FLAT = {"name": "tide", "arguments": {"port": "Oban"}}
TEXT = {"name": "tide", "arguments": '{"port":"Oban"}'}
SYSTEM = {"role": "system", "content": "Be brief."}
USUAL = [SYSTEM, user("Tide?"), calls(), result("3 m"), answer("High.")]
EXPECTED = (
    '<system>[{"type": "function", "function": {"name": "tide", "parameters": {}}}]<end>'
    '<system>Be brief.<end><user>Tide?<end><assistant>⟦tide{"port": "Oban"}<end>⟧'
    "<tool>3 m<end><assistant>⟦High.<end>⟧"
)


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def with_call(turn, **fields):
    return {"messages": [*USUAL[:2], turn, *USUAL[3:]], "tools": [TIDE], **fields}


def in_parts(key):
    turns = [m | {"content": [{"type": "text", key: c} for c in m["content"]]} for m in USUAL]
    return {"messages": turns, "tools": [TIDE]}


SPELLINGS = {
    "trl": {"messages": USUAL, "tools": [{"type": "function", "function": TIDE}]},
    "openai": with_call(answer(None, tool_calls=[{"id": "a", "function": TEXT}])),
    "flat": with_call(calls(FLAT)),
    "responses": with_call(calls(), tools=[{"type": "function", **TIDE}]),
    "functions": {
        "messages": [
            SYSTEM | {"role": "developer"},
            USUAL[1],
            answer(None, function_call=TEXT),
            {"role": "function", "name": "tide", "content": "3 m"},
            answer(None, refusal="High."),
        ],
        "functions": [TIDE],
    },
    "sharegpt": {
        "messages": sharegpt(
            ("human", "Tide?"),
            ("function_call", json.dumps(FLAT)),
            ("observation", "3 m"),
            ("gpt", "High."),
        ),
        "system": "Be brief.",
        "tools": json.dumps([TIDE]),
    },
    "tagged": with_call(*sharegpt(("function_call", f"<tool_call>{json.dumps(FLAT)}</tool_call>"))),
    "parts": in_parts("text"),
    "valued-parts": in_parts("value"),
    "torchtune": in_parts("content"),
    "swift": {
        "messages": [
            *USUAL[:2],
            answer(""),
            {"role": "tool_call", "content": json.dumps(FLAT)},
            {"role": "tool_response", "content": "3 m"},
            USUAL[4],
        ],
        "tools": json.dumps([TIDE]),
    },
    "json-turns": {"messages": list(map(json.dumps, USUAL)), "tools": [TIDE]},
    "call-part": with_call(answer([{"type": "tool_call", "value": json.dumps(FLAT)}])),
    "json-text": {"messages": json.dumps(USUAL), "tools": [json.dumps(TIDE)]},
}


@pytest.mark.parametrize("record", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_a_conversation_trains_the_same(record, caplog):
    assert read(record) == EXPECTED
    assert not caplog.records


def test_sharegpt_keeps_parallel_calls_and_the_thought_before_them():
    value = "<think>Hm.</think>\n" + json.dumps([FLAT, {"name": "moon", "arguments": {}}])
    chat = sharegpt(("human", "?"), ("function_call", value))
    assert read(chat).endswith('⟦<think>Hm.</think>tide{"port": "Oban"}moon{}<end>⟧')


def test_a_result_that_is_not_text_is_shown_as_json():
    assert '<tool>[{"m": 3}]<end>' in read([user("?"), calls(), result([{"m": 3}]), answer("!")])


def test_a_null_argument_in_json_is_kept():
    assert '{"port": null}' in read([user("?"), calls(call("tide", {"port": None}))])


@pytest.mark.parametrize("through_convert", [False, True])
def test_a_record_trains_the_same_from_parquet_as_from_jsonl(tmp_path, through_convert):
    def record(name, key, value, **more):
        tool = {"name": name, "parameters": {"properties": {key: {"enum": [1, 2]}}}}
        chat = [user("Go."), calls(call(name, {key: value}))]
        return {"m": chat, "tools": [tool], "system": None, "chat_template_kwargs": None} | more

    records = [
        record("tide", "ports", [1, 2], chat_template_kwargs={"a": "A"}),
        record("moon", "day", {"n": 1}, system="Hi.", chat_template_kwargs={"b": "B"}),
    ]
    template = "{{ a | default('-') }}{{ b | default('-') }}" + TOOLS
    pq.write_table(pa.Table.from_pylist(records), path := tmp_path / "a.parquet")
    entry = {"path": path, "messages": "m"}
    if through_convert:
        entry = grainmix.convert(path, tmp_path / "out", messages="m").entry
    jsonl = {"path": write_jsonl(tmp_path / "a.jsonl", records), "messages": "m"}
    found, expected = (list(map(marked, read_all(e, template))) for e in (entry, jsonl))
    assert found == expected
    assert found[1].startswith("-B<system>[")
    assert "<system>Hi.<end>" in found[1]


def dialect(content="m.content", shown="c.function.name ~ c.function.arguments | tojson"):
    return (
        f"{{% for m in messages %}}<{{{{ m.role }}}}>{{{{ {content} }}}}"
        f"{{% for c in m.tool_calls %}}{{{{ {shown} }}}}{{% endfor %}}<end>{{% endfor %}}{PROMPT}"
    )


@pytest.mark.parametrize(
    "template",
    [
        dialect("m.content | map(attribute='text') | join"),
        dialect(shown="c.function.name + c.function.arguments"),
        dialect(shown="c.function.name ~ c.function.arguments"),
        dialect(shown="c.name ~ c.arguments | tojson"),
        dialect("m.content or ''").replace(
            "in m.tool_calls", "in m.tool_calls if m.content is none"
        ),
    ],
    ids=["parts", "joins-text", "prints-text", "flat", "null-content"],
)
def test_a_template_gets_messages_in_the_form_that_it_reads(template):
    assert read([user("?"), calls()], template) == read([user("?"), calls()])


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (PLAIN, [user("tide"), calls()], 'leaves out the call of "tide" in message 1'),
        (
            TOOLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
            [user("?"), calls(call(), call())],
            "leaves out the call",
        ),
        (dialect(shown="c.function.name"), [user("?"), calls()], "the arguments of the call"),
        (
            dialect("'' if m.tool_calls else m.content"),
            [user("Look."), calls(content="Look.")],
            "the text beside the call in message 1",
        ),
        (TOOLS, [{"role": "judge", "content": "a"}, user("a"), answer("a")], '0, of role "judge"'),
        (
            PLAIN.replace("in messages", "in messages[-2:]"),
            [user("a"), answer("b")] * 2,
            "message 0",
        ),
        (TOOLS, [user([{"type": "image_url", "image_url": {}}]), answer("a")], '"image_url"'),
        (TOOLS, {"messages": [user("<image>"), answer("a")], "images": ["1.jpg"]}, '"images"'),
        (TOOLS, {"messages": [user("a"), answer("b")], "kto_tag": False}, "undesirable"),
        (TOOLS, [user("?"), calls(call("tide", '{"port": '))], 'call of "tide" holds the text'),
        (TOOLS, [user("?"), calls({"arguments": {}})], 'Give the call a "name"'),
        (TOOLS, sharegpt(("human", "?"), ("function_call", "tide()")), "a tool call holds"),
        (TOOLS, [user("a"), answer("b", weight=0.5)], "loss is on or off"),
        (TOOLS, [user("a"), answer("b", weight=0)], "no turn of role"),
    ],
)
def test_a_record_that_cannot_be_shown_whole_is_bad_with_the_reason(template, record, cause):
    with pytest.raises(GrainmixError, match=cause):
        read(record, template)
    record = {"messages": record} if isinstance(record, list) else record
    source = {"data": [record], "messages": "messages"}
    assert (
        grainmix.blend({"s": source}, tokenizer=letters(template), on_bad_record="skip")[0] is None
    )


THINKS = answer("b", reasoning_content="Hm.")


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_the_template_under_the_name_that_it_reads(key):
    for template in (TOOLS, TOOLS.replace("reasoning_content", "thinking")):
        assert read([user("a"), answer("b", **{key: "Hm."})], template).endswith("⟦(Hm.)b<end>⟧")


def test_a_records_template_variables_override_those_of_its_source():
    record = {"messages": [user("a"), answer("b")], "chat_template_kwargs": {"y": 3}}
    text = read(record, "{{ x }}{{ y }}" + PLAIN, chat_template_kwargs={"x": 1, "y": 2})
    assert text.startswith("13<user>")


def test_a_chat_with_tools_takes_the_tokenizers_template_for_tools(tmp_path):
    tokenizer = save_letters(tmp_path, PLAIN)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(TOOLS)
    (tokens,) = read_all({"data": [SPELLINGS["trl"]], "messages": "messages"}, tokenizer=tokenizer)
    assert marked(tokens) == EXPECTED


def test_the_tokenizer_of_bytes_shows_tools_and_calls():
    entry = {"data": [SPELLINGS["sharegpt"]], "messages": "messages"}
    (tokens,) = read_all(entry, tokenizer="bytes")
    assert text_of(tokens.ids[tokens.loss]) == json.dumps(FLAT) + "$High.$"
    assert text_of(tokens.ids).startswith('^tools: [{"type"')


def mutated(chance, value):
    odd = [None, "", "a", "{", "[]", 0, 1.5, True, [], {}, [[]], [None], {"a": {}}, [1], b"\xff"]
    if chance.random() < 0.04:
        return chance.choice(odd)
    if isinstance(value, dict):
        return {k: mutated(chance, v) for k, v in value.items() if chance.random() > 0.02}
    return [mutated(chance, item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    "keys",
    [
        {"messages": "messages"},
        {"prompt": "messages", "completion": "c"},
        {"prompt": ["system", "r"], "completion": "r", "as_chat": True},
        {"prompt": "messages", "chosen": "c", "rejected": "r"},
        {"chosen": "messages", "rejected": "c"},
    ],
)
def test_a_damaged_record_is_read_or_can_be_skipped(keys):
    chance, deep = random.Random(0), []
    more = {"c": [THINKS], "r": "No.", "system": "S", "history": [["a", "b"]]}
    more["chat_template_kwargs"] = {"a": 1}
    data = [mutated(chance, record | more) for record in [*SPELLINGS.values()] * 30]
    for _ in range(2000):
        deep = [deep]
    data.insert(1, SPELLINGS["trl"] | more | {"tools": deep})
    unused = ["system", "history", "a", "r", "tools", "reasoning"]
    source = {"data": data, "allow_unused": unused, **keys}
    blend = grainmix.blend({"s": source}, tokenizer=letters(), on_bad_record="skip")
    assert 0 < blend.read(range(len(data))).count(None) < len(data)
