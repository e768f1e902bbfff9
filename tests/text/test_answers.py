"""Prompts and answers in the forms that datasets store, and a source's own chat template."""

import json

import pytest

import grainmix
from grainmix import GrainmixError
from tests.text.texts import write_jsonl
from tests.text.tools import PLAIN, answer, call, calls, letters, marked, read, read_all, user

NAMED = {"prompt": "p", "completion": "c"}
SYSTEM = {"role": "system", "content": "S"}
CHAT = [user("a"), answer("b")]
TEXT = "<user>a<end><assistant>⟦b<end>⟧"


@pytest.mark.parametrize(
    ("record", "before"),
    [
        ({"p": "a", "c": CHAT}, ""),
        ({"p": CHAT[:1], "c": CHAT}, ""),
        ({"p": [], "c": CHAT}, ""),
        ({"p": "a", "c": [SYSTEM, *CHAT]}, "<system>S<end>"),
        ({"p": [SYSTEM, user("a")], "c": CHAT}, "<system>S<end>"),
        ({"p": "a", "c": CHAT, "history": [["x", "y"]]}, "<user>x<end><assistant>y<end>"),
        ({"p": [*CHAT * 2, user("a")], "c": CHAT * 3}, "<user>a<end><assistant>b<end>" * 2),
    ],
)
def test_a_prompt_that_the_completion_restates_comes_once_and_without_loss(record, before, caplog):
    assert read(record, **NAMED) == before + TEXT
    assert not caplog.records


def test_a_pair_that_restates_its_prompt_keeps_the_history():
    record = {"p": "a", "c": CHAT, "r": [user("a"), answer("z")], "history": [["x", "y"]]}
    text = read(record, prompt="p", chosen="c", rejected="r")
    assert text == "<user>x<end><assistant>y<end><user>a<end><assistant>⟦b<end>z<end>⟧"


def test_an_empty_completion_beside_messages_has_nothing_to_learn():
    with pytest.raises(GrainmixError, match="no turn of role"):
        read({"p": CHAT, "c": []}, **NAMED)


def test_media_inside_a_message_make_the_record_bad():
    with pytest.raises(GrainmixError, match='it has "images"'):
        read([user("a", images=["1.jpg"]), answer("b")])
    assert read([user("a", images=[]), answer("b", audio=None)]) == TEXT


@pytest.mark.parametrize(("older", "made"), [("tide", ["tide"]), ("moon", ["tide", "moon"])])
def test_a_function_call_beside_tool_calls_counts_unless_it_repeats_one(older, made):
    turn = calls() | {"function_call": {"name": older, "arguments": '{"port": "Oban"}'}}
    assert read([user("?"), turn]) == read([user("?"), calls(*map(call, made))])


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("field", ["p", "c"])
def test_messages_stored_as_json_text_draw_a_warning(field, as_chat, caplog):
    read({"p": "a", "c": '[{"from": "Oban", "to": "Mull"}]'}, **NAMED, as_chat=as_chat)
    assert not caplog.records
    read({"p": "a", "c": "b", field: json.dumps(CHAT, indent=1)}, **NAMED, as_chat=as_chat)
    assert "messages stored as JSON text" in caplog.text


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"p": "a", "c": '{"name": "Ann", "role": "pilot"}'}, NAMED),
        ({"p": "a", "c": '[{"from": "Oban", "to": "Mull"}]'}, NAMED),
        ({"p": [], "c": CHAT}, NAMED),
        ({"m": CHAT, "kto_tag": False}, {"messages": "m"}),
        ({"m": CHAT, "kto_tag": True, "label": False}, {"messages": "m"}),
        ({"m": CHAT, "system": [{"type": "text", "text": "S"}]}, {"messages": "m"}),
        ({"m": CHAT, "system": '[{"rule": 1}]'}, {"messages": "m"}),
    ],
)
def test_a_record_means_the_same_after_convert(tmp_path, record, keys, caplog):
    def outcome(entry):
        caplog.clear()
        try:
            return marked(read_all(entry)[0]), caplog.messages
        except GrainmixError as error:
            return str(error).rpartition(": ")[2]

    path = write_jsonl(tmp_path / "a.jsonl", [record])
    converted = grainmix.convert(path, tmp_path / "out", **keys).entry
    assert outcome(converted) == outcome({"path": path, **keys})


def source_with(tmp_path, template, file):
    if file:
        (tmp_path / file).write_text(template if file == "a.jinja" else json.dumps(template))
    given = str(tmp_path / file) if file else template
    return {"data": [{"m": CHAT}], "messages": "m", "chat_template": given}


@pytest.mark.parametrize(
    ("template", "file"),
    [
        ("!" + PLAIN, None),
        ("!" + PLAIN, "a.jinja"),
        ({"chat_template": "!" + PLAIN}, "tokenizer_config.json"),
        ({"chat_template": [{"name": "default", "template": "!" + PLAIN}]}, "a.json"),
    ],
)
def test_a_sources_template_is_text_a_file_or_a_config(tmp_path, template, file):
    assert marked(read_all(source_with(tmp_path, template, file))[0]) == "!" + TEXT


@pytest.mark.parametrize(
    ("template", "file", "cause"),
    [
        ("chatml", None, "neither Jinja nor a readable file"),
        ("{% for %}", None, r"not valid \(line 1"),
        ("\n{{ a", "a.jinja", r"a\.jinja: .*not valid \(line 2"),
        ("Answer kindly.", "a.jinja", "holds no template"),
        ({"eos_token": "</s>"}, "tokenizer_config.json", "holds no template"),
        ({"chat_template": [PLAIN]}, "a.json", "holds no template"),
        ({"chat_template": {"default": PLAIN, "tool_use": "{% if"}}, "a.json", "not valid"),
    ],
)
def test_a_faulty_template_is_refused_before_any_record_is_read(tmp_path, template, file, cause):
    mixture = {"s": source_with(tmp_path, template, file)}
    with pytest.raises(GrainmixError, match=f'source "s": "chat_template": .*{cause}'):
        grainmix.blend(mixture, tokenizer=letters(), on_bad_record="skip")
