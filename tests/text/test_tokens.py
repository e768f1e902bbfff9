"""Text gets the tokens that the model's own tokenizer gives it, however that is passed."""

import base64
import json
import shutil

import pytest
import sentencepiece
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download

from grainmix import GrainmixError
from grainmix.text.tokenizers.load import load_tokenizer
from tests.support import chat_tokenizer, plain
from tests.text.tools import PLAIN, SPEC, answer, letters, read, read_all, spelled, user

PAIR = {"prompt": "p", "completion": "c"}
XLMR = "FacebookAI/xlm-roberta-base"


def ids_of(texts, tokenizer, **options):
    return [t.ids.tolist() for t in read_all({"data": texts}, tokenizer=tokenizer, **options)]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A SentencePiece model that puts a space before every text, as Llama 2's does."""
    prefix = tmp_path_factory.mktemp("pieces") / "sp"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the boat is red", "the sail is blue", "1+2=3"] * 20),
        model_prefix=prefix,
        model_type="bpe",
        vocab_size=60,
        hard_vocab_limit=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
        num_threads=1,
    )
    return sentencepiece.SentencePieceProcessor(model_file=f"{prefix}.model")


@pytest.mark.parametrize(
    ("prompt", "completion"), [("the boat is", " red"), ("1+2=", "3"), ("the sail is ", "blue")]
)
def test_no_space_appears_before_a_completion(pieces, prompt, completion):
    (tokens,) = read_all({"data": [{"p": prompt, "c": completion}], **PAIR}, tokenizer=pieces)
    assert pieces.decode(tokens.ids.tolist()) == prompt + completion
    assert tokens.ids[~tokens.loss].tolist() == pieces.encode(prompt, add_bos=True)


def test_no_space_appears_with_a_tokenizer_that_reads_a_newline_as_one():
    t5 = load_tokenizer("google-t5/t5-small")
    (tokens,) = read_all({"data": [{"p": "The hou", "c": "se"}], **PAIR}, tokenizer=t5)
    assert tokens.ids.tolist() == [*t5.encode(["The house"])[0], t5.eos]
    assert t5.decode(tokens.ids[tokens.loss]) == "house</s>"


def test_a_prompt_keeps_the_tokens_that_it_has_at_inference():
    smol = load_tokenizer(chat_tokenizer())
    (tokens,) = read_all({"data": [{"p": "Answer: ", "c": "yes"}], **PAIR}, tokenizer=smol)
    assert tokens.ids[~tokens.loss][1:].tolist() == smol.encode(["Answer: "])[0].tolist()


def test_a_token_that_holds_a_part_without_loss_has_none():
    smol = load_tokenizer(chat_tokenizer())
    parts = [{"text": "It is "}, {"text": "five", "train": False}, {"text": " four"}]
    entry = {"data": [{"m": [user("a"), answer(parts)]}], "messages": "m"}
    (tokens,) = read_all(entry, tokenizer=smol)
    assert smol.decode(tokens.ids[tokens.loss]) == "It is four<|im_end|>"


def test_a_header_that_is_tokenized_otherwise_before_an_answer_has_no_loss():
    smol = load_tokenizer(chat_tokenizer())
    template = "{% for m in messages %}<|im_start|>\n\n{{ m.content }}<|im_end|>{% endfor %}"
    template += "{{ '<|im_start|>\n\n' if add_generation_prompt }}"
    entry = {"data": [{"m": [user("a"), answer("It")]}], "messages": "m", "chat_template": template}
    (tokens,) = read_all(entry, tokenizer=smol)
    assert smol.decode(tokens.ids[tokens.loss]) == "It<|im_end|>"


@pytest.mark.parametrize("text", ["a", "<s>a", "a</s>", "<s>a</s>"])
def test_text_has_one_bos_and_one_eos_whichever_it_spells(text, pieces):
    assert spelled(ids_of([text], letters())[0]) == "<s>a</s>"
    assert ids_of([text, "a"], pieces) == [pieces.encode("a", add_bos=True, add_eos=True)] * 2
    record = {
        "p": text.removesuffix("a</s>").removesuffix("a") + "b",
        "c": text.removeprefix("<s>"),
    }
    assert read(record, **PAIR) == "<s>b⟦a</s>⟧"


def test_a_newline_after_a_spelled_eos_brings_no_second_one():
    assert spelled(ids_of(["a</s>\n"], letters())[0]) == "<s>a</s>\n"


def test_sentencepiece_takes_a_users_chat_template(pieces):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content ~ eos_token }}{% endfor %}"
    entry = {"data": [{"m": [user("the boat"), answer("is red")]}], "messages": "m"}
    (tokens,) = read_all(entry | {"chat_template": template}, tokenizer=pieces)
    said = pieces.encode(["the boat", "is red"], add_eos=True)
    assert tokens.ids.tolist() == [pieces.bos_id(), *said[0], *said[1]]
    assert tokens.ids[tokens.loss].tolist() == said[1]


def test_an_object_of_tokenizers_is_the_same_as_its_file():
    given = tokenizers.Tokenizer.from_str(json.dumps(SPEC))
    assert spelled(ids_of(["ab"], given)[0]) == "<s>ab</s>"


RANKS = {bytes([n]): n for n in range(256)} | {b"ab": 256, b"12": 257, b"34": 258}


def test_an_object_of_tiktoken_gets_its_eos_and_takes_text_as_text():
    given = tiktoken.Encoding(
        "t", pat_str=r"\w+|.", mergeable_ranks=RANKS, special_tokens={"<|endoftext|>": 300}
    )
    text = "ab <|endoftext|>."
    assert ids_of([text], given, add_bos=False) == [[*given.encode_ordinary(text), 300]]


def ranks_file(folder, count):
    filler = (b"\xff%d" % n for n in range(count - len(RANKS)))
    lines = (b"%s %d\n" % (base64.b64encode(t), n) for n, t in enumerate([*RANKS, *filler]))
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    return str(folder)


def test_a_tiktoken_file_is_read_as_llama_3s(tmp_path):
    llama = load_tokenizer(ranks_file(tmp_path, 128_000))
    assert ids_of(["ab1234"], llama) == [[128_000, 256, 257, *b"34", 128_001]]  # digits in threes
    assert llama.vocab_size == 128_256
    entry = {"data": [{"m": [user("a"), answer("b")]}], "messages": "m"}
    template = PLAIN.replace("<end>", "<|eot_id|>")
    (tokens,) = read_all(entry | {"chat_template": template}, tokenizer=llama)
    assert tokens.ids[tokens.loss].tolist() == [*b"b", 128_009]


def test_a_tiktoken_file_of_another_model_is_refused(tmp_path):
    with pytest.raises(GrainmixError, match=r"300 ranks.*tiktoken\.Encoding"):
        ids_of(["a"], ranks_file(tmp_path, 300))


def test_a_model_file_with_other_ids_than_the_models_is_refused(tmp_path):
    model = shutil.copy(hf_hub_download(XLMR, "sentencepiece.bpe.model"), tmp_path)
    for given in (model, tmp_path):
        with pytest.raises(GrainmixError, match=r"from fairseq.*Give the model's tokenizer\.json"):
            ids_of(["Hello"], given)
    renamed = shutil.copy(model, tmp_path / "sp.model")
    shutil.copy(hf_hub_download(XLMR, "tokenizer.json"), tmp_path)
    with pytest.raises(GrainmixError, match=f"0 here, and 3 in {tmp_path}/tokenizer.json"):
        ids_of(["Hello"], renamed)
    assert ids_of(["Hello"], tmp_path) == [[0, 35378, 2]]
    assert ids_of(["Hello"], sentencepiece.SentencePieceProcessor(model)) == [[1, 35377, 2]]
    hf_hub_download("google-t5/t5-small", "tokenizer.json")
    assert ids_of(["Hello"], hf_hub_download("google-t5/t5-small", "spiece.model")) == [[8774, 1]]


def test_a_tokenizer_that_does_not_say_which_token_is_its_eos_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(SPEC).replace("</s>", "<fin>"))
    with pytest.raises(GrainmixError, match='"eos_token": "<end>"'):
        ids_of(["a"], tmp_path)
    for eos, text in (("<end>", "<s>a<end>"), (None, "<s>a")):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
        assert spelled(ids_of(["a"], tmp_path)[0]) == text


def test_the_vocabulary_size_counts_added_tokens(pieces):
    added = tokenizers.Tokenizer.from_str(json.dumps(SPEC))
    added.add_special_tokens(["<new>"])
    gap = tiktoken.Encoding("t", pat_str=".", mergeable_ranks=RANKS, special_tokens={"<x>": 300})
    given = ["bytes", "openai-community/gpt2", added, gap, pieces, lambda texts: [[1]] * len(texts)]
    sizes = [None, 50_257, len(SPEC["model"]["vocab"]) + 1, 301, len(pieces), None]
    assert [load_tokenizer(one).vocab_size for one in given] == sizes


def test_an_object_of_transformers_is_the_same_as_its_folder():
    transformers = pytest.importorskip("transformers")
    given = transformers.AutoTokenizer.from_pretrained(folder := chat_tokenizer())
    chats = {"data": [{"m": [user("Hi"), answer("Hello")]}], "messages": "m"}
    for entry in ({"data": ["Hello"]}, chats):
        assert plain(read_all(entry, tokenizer=given)) == plain(read_all(entry, tokenizer=folder))
    assert load_tokenizer(given).identity == load_tokenizer(lambda texts: given(texts)).identity
    slow = transformers.ByT5Tokenizer()
    assert load_tokenizer(slow).vocab_size == 384
    assert ids_of(["Hi"], slow) == [slow("Hi")["input_ids"]]
