import itertools
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.text.tokenizers.load import load_tokenizer
from tests.support import chat_tokenizer, plain, resumed
from tests.text.texts import one_pass, text_of, values

PAIR = {"prompt": "q", "completion": "a"}


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return {"m": [{"role": next(roles), "content": content} for content in contents]}


def learnt(tokens, decode=text_of):
    """The text of each run of tokens that carry loss."""
    runs = itertools.groupby(range(len(tokens)), lambda at: tokens.loss[at])
    return [decode(tokens.ids[list(places)]) for loss, places in runs if loss]


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(chat_tokenizer())


@pytest.fixture
def with_template(tmp_path):
    def load(template):
        shutil.copy(chat_tokenizer() / "tokenizer.json", tmp_path)
        (tmp_path / "chat_template.jinja").write_text(template)
        return load_tokenizer(tmp_path)

    return load


def test_loss_falls_on_the_completion_and_its_eos():
    data = [{"q": "2+2=", "a": "4"}, {"q": "", "a": "é"}, {"q": [65, 66], "a": [67]}]
    read = values({"data": data, **PAIR}, tokenizer="bytes")
    assert [text_of(tokens.ids) for tokens in read] == ["^2+2=4$", "^é$", "ABC"]
    assert [learnt(tokens) for tokens in read] == [["4$"], ["é$"], ["C"]]


def test_batch_has_targets_only_for_the_completion():
    mixture = one_pass({"data": [{"q": "ab", "a": "cd"}], **PAIR})
    (batch,) = grainmix.Loader(mixture, global_batch_size=1, seq_len=8, tokenizer="bytes")
    assert text_of(batch["targets"][batch["targets_segmentation"] > 0]) == "cd$"


def test_fields_are_taken_from_what_the_transform_gives():
    def transform(record):
        return None if record == "skip" else {"q": record, "a": "!", **chat(record, "!")}

    entry = {"data": ["hi", "skip"], "transform": transform}
    (pair,) = values({**entry, **PAIR}, tokenizer="bytes")
    (talk,) = values({**entry, "messages": "m"}, tokenizer="bytes")
    assert (text_of(pair.ids), learnt(pair)) == ("^hi!$", ["!$"])
    assert (text_of(talk.ids), learnt(talk)) == ("^user: hi$\nassistant: !$\n", ["!$"])


def test_chat_has_the_ids_of_its_whole_text_and_loss_on_the_assistants_turns(smol):
    record = chat("Say yes", "yes", "assistant\nyes", "数据 ", "", "", "Bye")
    (tokens,) = values({"data": [record], "messages": "m"}, tokenizer=smol)
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    turns = [("system", system), *((m["role"], m["content"]) for m in record["m"])]
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    assert tokens.ids.tolist() == smol.encode([text])[0].tolist()
    assert learnt(tokens, smol.decode) == ["yes<|im_end|>", "数据 <|im_end|>", "<|im_end|>"]


TURN = "<|im_start|>{{ m.role }}\n{{ BODY }}<|im_end|>\n"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nEXTRA{% endif %}"


def chatml(body="m.content", extra="", end=""):
    loop = "{% for m in messages %}" + TURN.replace("BODY", body) + "{% endfor %}"
    return loop + PROMPT.replace("EXTRA", extra) + end


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (chatml("m.content if loop.last else m.content.split('|')[-1]"), ["b#", "c|d#"]),
        (chatml(extra="<think>"), ["a|b#", "c|d#"]),
        (chatml(end="{% if not add_generation_prompt %}END{% endif %}"), ["a|b#", "c|d#"]),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
            "{{ 'assistant: ' if add_generation_prompt }}",
            [" a|b#", " c|d#"],
        ),
        (
            "{{ strftime_now('%Y') }}{% for m in messages %}{{ '[' ~ m.content ~ ']' if "
            "m.role == 'user' else '\n' ~ m.content ~ '<|im_end|>' }}{% endfor %}",
            ["\na|b#", "\nc|d#"],
        ),
    ],
    ids=["drops-reasoning", "prompts-with-more", "closes-the-chat", "merges", "has-no-prompt"],
)
def test_assistants_turns_are_found_in_a_template_that(with_template, template, expected):
    tokenizer = with_template(template)
    entry = {"data": [chat("a|b", "a|b", "more", "c|d")], "messages": "m"}
    (tokens,) = values(entry, tokenizer=tokenizer)
    assert [t.replace("<|im_end|>", "#") for t in learnt(tokens, tokenizer.decode)] == expected


def test_tool_calls_carry_loss_and_tools_reach_the_template(with_template, tmp_path):
    body = "m.tool_calls[0].function | tojson if 'tool_calls' in m else m.content"
    tokenizer = with_template("{{ tools | tojson }}" + chatml(body))
    turns = [
        {"role": "user", "content": "Time?", "tool_calls": None},
        {"role": "assistant", "tool_calls": [{"name": "<é>"}]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "Noon."},
    ]
    pq.write_table(pa.table({"m": [turns], "tools": [["clock"]]}), tmp_path / "a.parquet")
    (tokens,) = values({"path": tmp_path / "a.parquet", "messages": "m"}, tokenizer=tokenizer)
    assert tokenizer.decode(tokens.ids).startswith('["clock"]')
    call = '{"name": "<é>", "arguments": {}}'
    assert learnt(tokens, tokenizer.decode) == [f"{call}<|im_end|>", "Noon.<|im_end|>"]


def test_sharegpt_and_json_text_read_as_plain_messages():
    sharegpt = {"m": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}
    data = [chat("a", "b"), sharegpt, {"m": json.dumps(chat("a", "b")["m"])}]
    first, *others = plain(values({"data": data, "messages": "m"}, tokenizer="bytes"))
    assert others == [first, first]


@pytest.mark.parametrize(
    ("keys", "record", "cause"),
    [
        (PAIR, {"q": "a"}, 'no field "a"'),
        (PAIR, {"q": "a", "a": 4}, "neither text nor"),
        (PAIR, {"q": "a", "a": [4]}, "mix text and token ids"),
        (PAIR, "text", 'no field "q"'),
        ({"messages": "m"}, {"m": "hello"}, "not a list"),
        ({"messages": "m"}, {"m": 5}, "not a list"),
        ({"messages": "m"}, {"m": ["hello"]}, '"role" and a "content"'),
        ({"messages": "m"}, chat("a", None), '"role" and a "content"'),
        ({"messages": "m"}, chat("a"), 'no turn of role "assistant"'),
        ({"messages": "m"}, chat("a", "\ud800"), "not valid UTF-8"),
    ],
)
def test_bad_record_is_named_or_skipped(keys, record, cause):
    entry = {"data": [record, {"q": "a", "a": "b", **chat("a", "b")}], **keys}
    with pytest.raises(GrainmixError, match=f"record 0: .*{cause}"):
        values(entry, tokenizer="bytes")
    assert [learnt(t) for t in values(entry, tokenizer="bytes", on_bad_record="skip")] == [["b$"]]


def test_chat_without_a_template_is_refused_and_never_skipped():
    entry = {"data": [chat("a", "b")], "messages": "m"}
    with pytest.raises(GrainmixError, match="no chat template"):
        values(entry, tokenizer=lambda texts: [[1] for _ in texts], on_bad_record="skip")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for %}", "template is not valid"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_template_that_fails_gives_its_cause(with_template, template, cause):
    with pytest.raises(GrainmixError, match=cause):
        values({"data": [chat("a", "b")], "messages": "m"}, tokenizer=with_template(template))


def test_resume_with_another_template_is_refused(with_template):
    mixture = one_pass({"data": [chat("a", "b")] * 3, "messages": "m"})
    records = iter(grainmix.mix(mixture, tokenizer=with_template(chatml())))
    next(records)
    with pytest.raises(GrainmixError, match="chat template"):
        resumed(
            grainmix.mix(mixture, tokenizer=with_template(chatml(end="."))), records.get_state()
        )
