"""Prompts and answers in the forms that datasets store, and a source's own chat template."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import write_array_record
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


STORED = {
    "field": ({"m": json.dumps(CHAT)}, {"field": "m"}),
    "only-field": ({"m": json.dumps(CHAT, indent=1)}, {}),
    "usual-name": ({"id": "7", "conversations": json.dumps(CHAT)}, {}),
    "list": ({"id": "7", "messages": CHAT}, {}),
    "each-turn": ({"messages": list(map(json.dumps, CHAT))}, {}),
    "both": ({"p": json.dumps(CHAT[:1]), "c": json.dumps(CHAT[1:])}, NAMED),
    "prompt": ({"p": json.dumps(CHAT[:1]), "c": "b"}, NAMED),
    "completion": ({"p": "a", "c": json.dumps(CHAT[1])}, NAMED),
    "restated": ({"p": "a", "c": json.dumps(CHAT)}, NAMED),
}


@pytest.mark.parametrize("form", ["jsonl", "parquet", "converted", "example"])
@pytest.mark.parametrize(("record", "keys"), STORED.values(), ids=STORED)
def test_messages_stored_as_json_text_are_a_chat(tmp_path, record, keys, form):
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist([record]), path := tmp_path / "a.parquet")
    elif form == "converted":
        path = grainmix.convert(path, tmp_path / "out", workers=1).entry["path"]
    elif form == "example":
        texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in record.items()}
        path = write_array_record(tmp_path / "a.array_record", [texts])
    assert marked(read_all({"path": path, **keys})[0]) == TEXT


@pytest.mark.parametrize(
    "completion", ['[{"from": "Oban", "to": "Mull"}]', '{"role": "user"}', json.dumps(CHAT)]
)
def test_an_answer_in_json_that_is_no_reply_stays_text(completion):
    assert read({"p": "Write", "c": completion}, **NAMED) == f"<s>Write⟦{completion}</s>⟧"


def test_json_text_stays_text_if_the_source_says_so():
    text = json.dumps(CHAT)
    assert read({"m": text}, field="m", as_chat=False) == f"⟦<s>{text}</s>⟧"
    assert read({"p": text, "c": "b"}, **NAMED, as_chat=False) == f"<s>{text}⟦b</s>⟧"


def test_a_chat_after_a_first_record_of_text_is_not_trained_on_as_json():
    data = [{"messages": "Hi"}, {"messages": json.dumps(CHAT)}]
    with pytest.raises(GrainmixError, match=r'record 1: .*"messages": "messages"'):
        read_all({"data": data}, on_bad_record="skip")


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
