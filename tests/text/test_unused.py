"""No part of a record is left out unless the source allows it, and each remedy works."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import plain, resumed, take, write_array_record
from tests.text.texts import one_pass, values, write_jsonl
from tests.text.tools import PLAIN, TOOLS, answer, letters, marked, read, read_all, user

CHAT = [user("a"), answer("b")]
SYSTEM = {"role": "system", "content": "S"}
THINKS = answer("b", reasoning_content="Hm.")
LAST_THOUGHT = TOOLS.replace("if m.reasoning_content", "if m.reasoning_content and loop.last")
TIDE = [{"name": "tide", "parameters": {}}]
M, PC = {"messages": "m"}, {"prompt": "p", "completion": "c"}
QA = {"p": "a", "c": "b"}
ALPACA = {"instruction": "Add", "input": "1 2", "output": "3"}
IDS = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}

LEFT_OUT = [
    ("reasoning", {"m": [user("a"), THINKS]}, M),
    ("reasoning", {"m": [user("a"), THINKS] * 2}, M | {"chat_template": LAST_THOUGHT}),
    ("tools", {"m": CHAT, "tools": TIDE}, M),
    ("tools", QA | {"tools": json.dumps(TIDE)}, PC),
    ("function_calls", {"m": [user("a"), answer(None, function_calls="tide()")]}, M),
    ("think", {"m": CHAT, "chat_template_kwargs": {"think": 1}}, M),
    ("enable_thinkng", {"m": CHAT}, M | {"chat_template_kwargs": {"enable_thinkng": False}}),
    ("weight", {"m": [user("a", weight=1), answer("b")]}, M),
    ("mask", {"m": [user("a"), answer("b", mask=True)]}, M),
    ("mask", {"m": CHAT, "mask": "Assistant"}, M),
    ("loss_mask", {"m": CHAT * 2, "loss_mask": [0, 0, 0, 1]}, M),
    ("name", {"m": [user("a", name="Ann"), user("c", name="Bo"), answer("b")]}, M),
    ("system", {"m": [SYSTEM, *CHAT], "system": "Other."}, M),
    ("system", QA | {"system": "In French."}, PC),
    ("history", QA | {"history": [["x", "y"]]}, PC),
    ("chosen", {"m": [*CHAT, user("c")], "chosen": answer("d")}, M),
    ("label", QA | {"label": 0}, PC),
    ("input", ALPACA, {"prompt": "instruction", "completion": "output"}),
    ("nots", QA | {"notes": "n"}, PC | {"prompt": ["p", "nots"]}),
    ("eos_token", {"m": CHAT}, M | {"chat_template": PLAIN.replace("<", "").replace(">", ":")}),
    ("pixel_values", IDS | {"pixel_values": [[0.5]]}, {}),
    ("pixel_values", {"p": [5], "c": [6], "pixel_values": [[0.5]]}, PC),
    ("mask", {"tokens": [5, 6], "mask": [True, False]}, {"field": "tokens"}),
]


@pytest.mark.parametrize(("name", "record", "keys"), LEFT_OUT, ids=[case[0] for case in LEFT_OUT])
def test_a_source_is_refused_at_the_start_until_it_has_the_line(name, record, keys):
    source, options = {"data": [record], **keys}, {"tokenizer": letters(PLAIN)}
    with pytest.raises(GrainmixError, match='source "s"') as refusal:
        grainmix.blend({"s": source}, on_bad_record="skip", **options)
    line = json.loads("{" + re.search(r'"allow_unused": \[.*\]', str(refusal.value))[0] + "}")
    assert line == {"allow_unused": [name]}
    assert len(grainmix.blend({"s": source | line}, **options)[0].value)


def test_skipping_does_not_pass_over_a_later_record_with_tools():
    source = {"data": [{"m": CHAT}, {"m": CHAT, "tools": TIDE}], **M}
    with pytest.raises(GrainmixError, match=r'record 1: .*no use of "tools"'):
        values(source, tokenizer=letters(PLAIN), on_bad_record="skip")


@pytest.mark.parametrize("keys", [{"field": "qestion"}, {"prompt": "qestion", "completion": "c"}])
def test_skipping_does_not_pass_over_a_misspelt_field(keys):
    data = [{"question": "a", "c": "b"}] * 3
    with pytest.raises(GrainmixError, match='Did you mean "question"'):
        values({"data": data, **keys}, tokenizer="bytes", on_bad_record="skip")
    mended = [{"qestion": "a", "c": "b"}, *data]
    assert len(values({"data": mended, **keys}, tokenizer="bytes", on_bad_record="skip")) == 1


def test_a_run_goes_on_when_it_gains_the_line():
    def stream(**keys):
        data = [{"p": str(n), "c": "b", "system": "S" * (n == 900)} for n in range(1000)]
        mixture = one_pass({"data": data, **PC, **keys})
        return grainmix.mix(mixture, tokenizer="bytes", shuffle=False)

    with iter(stream()) as records:
        take(records, 900)
        state = records.get_state()
        with pytest.raises(GrainmixError, match='"system" would be left out'):
            next(records)
    with resumed(stream(allow_unused=["system"]), state) as records:
        assert [record.index for record in records] == list(range(900, 1000))


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"m": [user("a"), THINKS, *CHAT]}, M | {"train_on": "last_answer"}),
        ({"m": [user("a", name="Ann"), answer("b", name="Bot")] * 2}, M),
        ({"m": [SYSTEM, *CHAT], "system": "S", "tools": "[]", "mask": "User"}, M),
        ({"m": CHAT, "images": [], "chat_template_kwargs": {"extra": ""}}, M),
        ({"p": "In French. a", "c": "b", "system": "In French.", "history": []}, PC),
        (QA | {"label": 3}, PC),
        ({"instruction": "Add", "output": "3"}, {"prompt": [*ALPACA][:2], "completion": "output"}),
        ({"text": "a", "label": False, "system": "S", "image": "a.jpg"}, {}),
        ({"text": "a", "input_ids": [5, 6], "labels": [5, 6], "attention_mask": [1, 1]}, {}),
        (IDS | {"pixel_values": None, "images": []}, {}),
    ],
)
def test_what_loses_nothing_is_read_in_silence(record, keys, caplog):
    assert len(read_all({"data": [record], **keys}, PLAIN)[0])
    assert not caplog.records


def test_a_prompts_field_that_the_first_record_has_may_be_absent_later():
    data = [ALPACA | {"id": "a"}, {"instruction": "Hi", "output": "Yo", "id": "b"}]
    source = {"data": data, "prompt": ["instruction", "input"], "completion": "output"}
    assert marked(read_all(source)[1]) == "<s>Hi\n⟦Yo</s>⟧"


def stored(folder, records, form):
    path = write_jsonl(folder / "a.jsonl", records)
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path := folder / "a.parquet")
    elif form == "converted":
        path = grainmix.convert(path, folder / "out", workers=1).entry["path"]
    return path


FORMS = pytest.mark.parametrize("form", ["jsonl", "parquet", "converted"])


@FORMS
@pytest.mark.parametrize("key", ["label", "kto_tag"])
@pytest.mark.parametrize("as_chat", [None, True])
def test_an_unwanted_answer_is_refused_until_it_is_filtered_out(tmp_path, form, key, as_chat):
    records = [{"p": "2+2=", "c": c, key: c == "4"} for c in "545"]
    source = {"path": stored(tmp_path, records, form), "as_chat": as_chat, **PC}
    with pytest.raises(GrainmixError, match="undesirable") as refusal:
        values(source, tokenizer=letters())
    line = json.loads("{" + re.search(r'"filter": \[\[.*?\]\]', str(refusal.value))[0] + "}")
    (tokens,) = values(source | line, tokenizer=letters())
    assert "⟦4" in marked(tokens)


@FORMS
def test_pixels_of_a_later_record_are_noticed(tmp_path, form):
    records = [{"input_ids": [5, 6], "pixel_values": pixels} for pixels in (None, [1, 2])]
    source = {"path": stored(tmp_path, records, form), "field": "input_ids"}
    with pytest.raises(GrainmixError, match='"pixel_values" beside its ids'):
        values(source, tokenizer="bytes", on_bad_record="skip")
    assert len(values(source | {"allow_unused": ["pixel_values"]}, tokenizer="bytes")) == 2


def test_pixels_in_an_example_are_noticed(tmp_path):
    records = [{"input_ids": [5, 6]}, {"input_ids": [5, 6], "pixel_values": [1, 2]}]
    path = write_array_record(tmp_path / "a.array_record", records)
    with pytest.raises(GrainmixError, match='"pixel_values" beside its ids'):
        values(path, tokenizer="bytes")


@FORMS
def test_text_beside_masked_ids_needs_the_field_to_be_named(tmp_path, form):
    path = stored(tmp_path, [IDS | {"text": "a"}], form)
    with pytest.raises(GrainmixError, match='"field": "input_ids" to use the mask'):
        grainmix.blend({"s": path}, tokenizer=letters(), on_bad_record="skip")
    assert plain(read_all({"path": path, "field": "input_ids"})[0].loss) == [False, True, True]
    assert marked(read_all({"path": path, "field": "text"})[0]) == "⟦<s>a</s>⟧"


def test_a_flag_inside_a_pairs_answer_is_refused_where_pairs_have_no_mask():
    good = [answer([{"text": "x"}, {"text": "y", "train": False}])]
    source = {"data": [{"p": "a", "c": good, "r": "z"}], "prompt": "p"}
    source |= {"chosen": "c", "rejected": "r"}
    assert marked(read_all(source)[0]).endswith("⟦x⟧y⟦<end>z<end>⟧")
    with pytest.raises(GrainmixError, match="pairs have no mask"):
        next(
            iter(
                grainmix.Loader({"s": source}, global_batch_size=1, seq_len=32, tokenizer=letters())
            )
        )


def test_a_stray_role_makes_one_record_bad():
    odd = [user("a"), {"role": "ai", "content": "b"}, *CHAT]
    source = {"data": [{"m": odd}, {"m": CHAT}], **M}
    assert len(values(source, tokenizer=letters(PLAIN), on_bad_record="skip")) == 1
    with pytest.raises(GrainmixError, match='role "ai" is not known'):
        read(odd, PLAIN)
    assert "<ai>b<end>" in read(odd, PLAIN, allow_unused=["ai"])


def test_a_worker_refuses_as_the_job_does(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [QA, QA | {"system": "Be brief."}])
    options = {"global_batch_size": 2, "seq_len": 16, "tokenizer": "bytes", "workers": 1}
    loader = grainmix.Loader({"s": {"path": path, **PC}}, on_bad_record="skip", **options)
    with iter(loader) as batches, pytest.raises(GrainmixError, match=r'line 2: .*"system"'):
        next(batches)
