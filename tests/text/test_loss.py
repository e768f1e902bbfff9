"""Loss falls on what the model would generate, with the token that stops it, and nowhere else."""

import json

import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.text.chat.template import ChatTemplate
from tests.support import resumed
from tests.text.texts import write_jsonl
from tests.text.tools import (
    PLAIN,
    PROMPT,
    TOOLS,
    answer,
    calls,
    letters,
    marked,
    read,
    read_all,
    result,
    user,
)

CHAT = [user("a"), answer("b"), user("c"), answer("d")]
MARKED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}\n  {% generation %}\n"
    "<assistant>{{ m.content }}<end>\n  {%- endgeneration %}\n"
    "{% else %}<{{ m.role }}>{{ m.content }}<end>{% endif %}{% endfor %}"
) + PROMPT


def each(turn, before="", after=PROMPT):
    return f"{before}{{% for m in messages %}}{turn}{{% endfor %}}{after}"


TEMPLATES = {
    "next-role-stops": (
        each("<{{ m.role }}>{{ m.content }}"),
        "<user>a<assistant>⟦b<user>⟧c<assistant>⟦d<user>⟧",
    ),
    "channel-header": (
        each(
            "<{{ m.role }}>{{ 'final:' if m.role == 'assistant' }}{{ m.content }}"
            "{{ '<stop>' if loop.last and m.role == 'assistant' else '<end>' }}"
        ),
        "<user>a<end><assistant>⟦final:b<end>⟧<user>c<end><assistant>⟦final:d<stop>⟧",
    ),
    "always-prompts": (
        each("<{{ m.role }}>{{ m.content }}<end>", after="<assistant>says<stop>"),
        "<user>a<end><assistant>⟦b<end>⟧<user>c<end><assistant>⟦d<end>⟧<assistant>says<stop>",
    ),
    "ends-with-eos": (
        PLAIN + "{{ '\\n' ~ eos_token if not add_generation_prompt }}",
        "<user>a<end><assistant>⟦b<end>⟧<user>c<end><assistant>⟦d<end>⟧\n</s>",
    ),
    "two-closers": (
        each("<{{ m.role }}>{{ m.content }}<end><stop> "),
        "<user>a<end><stop> <assistant>⟦b<end><stop>⟧ "
        "<user>c<end><stop> <assistant>⟦d<end><stop>⟧ ",
    ),
    "prompt-opens-a-thought": (
        each("<{{ m.role }}>{{ m.content }}<end>", after=PROMPT.replace(">", "><think>")),
        "<user>a<end><assistant>⟦b<end>⟧<user>c<end><assistant>⟦d<end>⟧",
    ),
    "changes-the-last-question": (
        each("<{{ m.role }}>{{ m.content }}{{ ' Go!' if loop.last and m.role == 'user' }}<end>"),
        "<user>a<end><assistant>⟦b<end>⟧<user>c<end><assistant>⟦d<end>⟧",
    ),
    "moves-the-tools": (
        each("{{ 'TOOLS' if loop.revindex < 3 and m.role == 'user' }}<{{ m.role }}>").replace(
            "}}>{% end", "}}>{{ m.content }}<end>{% end"
        ),
        "<user>a<end><assistant>⟦b<end>⟧TOOLS<user>c<end><assistant>⟦d<end>⟧",
    ),
    "counts-letters": (
        each("<{{ m.role }}>{{ m.content }}{{ m.content | length }}<end>"),
        "<user>a1<end><assistant>⟦b1<end>⟧<user>c1<end><assistant>⟦d1<end>⟧",
    ),
    "marks": (MARKED, "<user>a<end>⟦<assistant>b<end>⟧<user>c<end>⟦<assistant>d<end>⟧"),
}


@pytest.mark.parametrize(("template", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_turns_are_found_under_a_template_that(template, expected, caplog):
    assert read(CHAT, template) == expected
    assert not caplog.records


def test_a_system_message_that_changes_the_generation_prompt_is_heeded():
    header = "<assistant>{{ '()' if messages[0].content == 'quick' }}"
    template = each(
        f"{{% if m.role == 'assistant' %}}{header}{{% else %}}<{{{{ m.role }}}}>{{% endif %}}"
        "{{ m.content }}<end>",
        before="{{ raise_exception('no system') if messages[0].role != 'system' }}",
        after=PROMPT.replace("<assistant>", header),
    )
    text = read({"messages": CHAT, "system": "quick"}, template)
    assert text.endswith("<assistant>()⟦b<end>⟧<user>c<end><assistant>()⟦d<end>⟧")


def test_a_template_may_read_the_keys_of_sharegpt():
    template = each("<{{ 'user' if m.from == 'human' else 'assistant' }}>{{ m.value }}<end>")
    chat = [{"from": ("human", "gpt")[k % 2], "value": m["content"]} for k, m in enumerate(CHAT)]
    assert read(chat, template) == read(CHAT)


def test_a_call_is_stopped_by_the_token_that_opens_its_result():
    template = TOOLS.replace("{% endfor %}<end>", "{% endfor %}")
    called = '<user>a<assistant>⟦tide{"port": "Oban"}<tool>⟧'
    assert read([user("a"), calls()], template) == called
    assert read([user("a"), calls(), result("3"), answer("b")], template).startswith(called + "3<")


def test_a_template_that_wants_roles_in_turn_takes_a_chat_with_calls():
    strict = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}"
        "{% endfor %}"
    )
    chat = [user("a"), calls(), result("1"), calls(), result("2"), answer("b"), *CHAT]
    assert read(chat, strict + TOOLS) == read(chat)


@pytest.mark.parametrize(
    "text", ["", " ", "assistant", "<user>", " a\n", "a</think>", "<b>", "a<end>", "zq7x9t0x7qz"]
)
def test_an_answer_is_found_whatever_it_says(text):
    chat = [user(text), answer(text)] * 2
    assert read(chat) == f"<user>{text}<end><assistant>⟦{text}<end>⟧" * 2


def test_a_chat_may_open_with_an_answer_and_have_two_in_a_row():
    assert read([answer("a"), answer("b")]) == "<assistant>⟦a<end>⟧<assistant>⟦b<end>⟧"


@pytest.mark.parametrize("template", [PLAIN, MARKED], ids=["plain", "marks"])
@pytest.mark.parametrize(
    ("first", "keys"),
    [
        ({"weight": 0}, {}),
        ({"loss_weight": 0.0}, {}),
        ({"loss": False}, {}),
        ({"train": False}, {}),
        ({"step_loss_mask": 0}, {}),
        ({"masked": True}, {}),
        ({"loss_scale": 0.0}, {}),
        ({"weight": 1, "trainable": False}, {}),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]}, {}),
        ({}, {"train_on": "last_answer"}),
    ],
)
def test_a_turn_can_be_shown_without_loss(template, first, keys):
    text = read([user("a"), answer("b", **first), *CHAT[2:]], template, **keys)
    assert text.startswith("<user>a<end><assistant>b<end><user>c<end>")
    assert text.endswith("d<end>⟧")


def part(text, kind="text", **flags):
    return {"type": kind, "text": text, **flags}


def offsets(*spans):
    return [{"begin_offset": a, "end_offset": b, "train": on} for a, b, on in spans]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (answer([part("no ", train=False), part("yes")]), "no ⟦yes<end>⟧"),
        (answer([part("a"), part(" a", weight=0), part(" a", weight=1)]), "⟦a⟧ a⟦ a<end>⟧"),
        (answer([part("a"), part("<b>", loss=False)]), "⟦a⟧<b>⟦<end>⟧"),
        (answer([part("<end>", train=False), part("a")]), "<end>⟦a<end>⟧"),
        (answer([part("Hm", "reasoning", train=False), part("a")]), "⟦(⟧Hm⟦)a<end>⟧"),
        (answer("a", reasoning_content=[part("x", train=False), part("y")]), "⟦(⟧x⟦y)a<end>⟧"),
        (answer("abcd", train_detail=offsets((0, 0, False), (1, 2, True))), "a⟦bc⟧d⟦<end>⟧"),
        (calls(content=[part("a", train=False)]), 'a⟦tide{"port": "Oban"}<end>⟧'),
    ],
)
def test_a_part_of_a_turn_can_be_shown_without_loss(turn, expected):
    assert read([user("a"), turn]) == "<user>a<end><assistant>" + expected


def test_parts_are_found_under_marks_and_in_trimmed_text():
    turn = answer([part("  no ", train=False), part("yes "), part("no\n", train=False)])
    template = MARKED.replace("m.content", "m.content | trim")
    assert read([user("a"), turn], template) == "<user>a<end>⟦<assistant>⟧no ⟦yes ⟧no⟦<end>⟧"


def test_flags_in_a_text_that_the_template_rewrites_make_the_record_bad():
    turn = answer([part("a b", train=False), part("c")])
    with pytest.raises(GrainmixError, match="rewrites message 1"):
        read([user("a"), turn], PLAIN.replace("m.content", "m.content | replace(' ', '__')"))


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (user("a", train=True), "⟦a<end>⟧"),
        (user("a", loss_weight=1.0), "⟦a<end>⟧"),
        (user("a", masked=False), "⟦a<end>⟧"),
        (user([part("a"), part("b", train=True), part("c")]), "a⟦b⟧c<end>"),
        (user("a", step_loss_mask=1), "a<end>"),
        (user("a", weight=0, masked=True), "a<end>"),
    ],
)
def test_a_users_turn_has_loss_only_if_its_flag_asks_for_that(turn, expected):
    assert read([turn, answer("z")]) == f"<user>{expected}<assistant>⟦z<end>⟧"


@pytest.mark.parametrize("through_convert", [False, True])
def test_a_column_tells_the_template_whether_to_think(tmp_path, through_convert):
    template = "{{ enable_thinking is false }}" + PLAIN
    records = [{"m": CHAT[:2], "enable_thinking": thinks} for thinks in (False, True, None)]
    entry = {"path": write_jsonl(tmp_path / "a.jsonl", records), "messages": "m"}
    if through_convert:
        entry = grainmix.convert(entry["path"], tmp_path / "out", messages="m", workers=1).entry
    starts = [marked(tokens).partition("<")[0] for tokens in read_all(entry, template)]
    assert starts == ["True", "False", "False"]
    assert len(read_all(entry, PLAIN)) == 3


def test_loss_can_fall_on_every_token():
    assert read(CHAT[:2], train_on="all") == "⟦<user>a<end><assistant>b<end>⟧"


def test_marks_that_leave_out_the_stop_token_decide_only_if_that_is_allowed():
    template = MARKED.replace("<assistant>{{ m.content }}<end>", "{{ m.content }}")
    with pytest.raises(GrainmixError, match="stopping would not be taught"):
        read(CHAT[:2], template)
    assert read(CHAT[:2], template, allow_unused=["eos_token"]) == "<user>a<end>⟦b⟧"


def test_a_prompt_of_messages_has_no_loss_on_its_own_answers():
    record = {"p": CHAT[:3], "c": [calls(), result("3"), answer("d")], "system": "S"}
    assert read(record, prompt="p", completion="c") == (
        "<system>S<end><user>a<end><assistant>b<end><user>c<end>"
        '<assistant>⟦tide{"port": "Oban"}<end>⟧<tool>3<end><assistant>⟦d<end>⟧'
    )


def test_a_prompt_of_messages_is_the_same_after_convert(tmp_path):
    record = {"p": CHAT[:3], "c": CHAT[3:], "system": "S"}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    entry = grainmix.convert(tmp_path / "a.jsonl", tmp_path / "o", prompt="p", completion="c").entry
    assert marked(read_all(entry)[0]) == read(record, prompt="p", completion="c")


ALPACA = {"prompt": ["instruction", "input"], "completion": "output"}


@pytest.mark.parametrize(("given", "line"), [("1 2", "1 2\n"), ("", ""), (None, "")])
def test_a_prompt_of_several_fields_gives_each_a_line(given, line):
    record = {"instruction": "Add.", "input": given, "output": "3"}
    assert read(record, **ALPACA) == f"<s>Add.\n{line}⟦3</s>⟧"


def test_alpaca_as_a_chat_has_its_system_and_history():
    record = {"instruction": "c", "input": "C", "output": "d", "history": [["a", "b"]]}
    assert read(record | {"system": "S"}, **ALPACA, as_chat=True) == (
        "<system>S<end><user>a<end><assistant>b<end><user>c\nC<end><assistant>⟦d<end>⟧"
    )


def test_a_users_template_is_text_or_a_file_beside_the_mixture_and_is_saved(tmp_path):
    assert read(CHAT, None, chat_template=MARKED) == read(CHAT, MARKED)
    (tmp_path / "a.jsonl").write_text(json.dumps({"m": CHAT}))
    source = {"path": "a.jsonl", "messages": "m", "chat_template": "my.jinja", "weight": 1}
    (tmp_path / "m.json").write_text(json.dumps({"s": source}))

    def stream():
        return grainmix.mix(tmp_path / "m.json", tokenizer=letters())

    with pytest.raises(GrainmixError, match=r'"chat_template": .*my\.jinja'):
        next(iter(stream()))
    (tmp_path / "my.jinja").write_text(MARKED)
    with iter(stream()) as records:
        assert marked(next(records).value) == read(CHAT, MARKED)
        state = records.get_state()
    (tmp_path / "my.jinja").write_text(PLAIN)
    with pytest.raises(GrainmixError, match="chat template was"):
        resumed(stream(), state)


def test_rendering_grows_no_faster_than_the_chat(monkeypatch):
    rendered, render = [], ChatTemplate.render

    def counting(self, messages, variables):
        rendered.append(len(messages))
        return render(self, messages, variables)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    chat = [user("a"), *[calls(), result("1")] * 200, answer("b")]
    _, long = read_all({"data": [{"m": CHAT}, {"m": chat}], "messages": "m"})
    assert marked(long).count("⟦") == 201
    assert sum(rendered) < 6 * len(chat)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"chosen": "a"}, 'only one of "chosen" and "rejected"'),
        ({"chosen": "a", "rejected": "b", "messages": "m"}, 'as "prompt"'),
        ({"chosen": "a", "rejected": "b", "train_on": "all"}, "does not apply"),
        ({"prompt": [], "completion": "c"}, "list of names"),
        ({"field": "a", "chat_template": "t"}, "only to chats"),
        ({"train_on": "last_answer"}, "only to chats"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys, cause):
    with pytest.raises(GrainmixError, match=cause):
        grainmix.load_mixture({"s": {"path": "a.jsonl", **keys}})
