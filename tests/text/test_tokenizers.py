import json
import pickle
import shutil

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download

import grainmix
from grainmix import GrainmixError
from grainmix.text.tokenizers.load import load_tokenizer
from tests.support import plain, resumed, take
from tests.text.texts import TEXTS, numbered, one_pass, values

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"


def ids_of(texts, tokenizer, **options):
    return [t.ids.tolist() for t in values({"data": texts}, tokenizer=tokenizer, **options)]


def test_hub_tokenizer_gives_its_own_ids_between_bos_and_eos():
    gpt2 = load_tokenizer(GPT2)
    assert ids_of(["Hello world", ""], gpt2) == [[50256, 15496, 995, 50256], [50256, 50256]]
    assert ids_of(["Hello world"], gpt2, add_bos=False) == [[15496, 995, 50256]]
    assert ids_of(["Hello world"], gpt2, add_eos=False) == [[50256, 15496, 995]]
    assert [gpt2.decode(ids) for ids in gpt2.encode(TEXTS)] == TEXTS


def test_t5_gives_one_eos_and_the_same_ids_from_either_of_its_files():
    model = hf_hub_download(T5, "spiece.model")
    texts = ["Hello world", "The house is wonderful."]
    own = sentencepiece.SentencePieceProcessor(model_file=model).encode(texts, add_eos=True)
    assert ids_of(texts, model) == ids_of(texts, T5) == own
    assert load_tokenizer(model).decode(own[0]) == texts[0]


def test_identity_follows_the_content_and_not_the_place(tmp_path):
    file = hf_hub_download(GPT2, "tokenizer.json")
    shutil.copy(file, tmp_path / "copy.json")
    identity = load_tokenizer(GPT2).identity
    assert load_tokenizer(tmp_path / "copy.json").identity == identity

    spec = json.loads((tmp_path / "copy.json").read_bytes())
    spec["model"]["merges"].pop()
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert load_tokenizer(str(tmp_path)).identity != identity


@pytest.fixture
def words(tmp_path):
    """A tokenizer.json as the library saves it, with padding and truncation switched on."""
    vocabulary = {"?": 0, "a": 1, "b": 2, "<s>": 3, "</s>": 4}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    spec = json.loads(tokenizer.to_str())
    spec["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": "BatchLongest", "direction": "Right", "pad_id": 0}
    spec["padding"] |= {"pad_type_id": 0, "pad_token": "?"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    return tmp_path / "tokenizer.json"


def test_stored_padding_and_truncation_are_switched_off(words):
    assert ids_of(["a b a b", "b"], words) == [[3, 1, 2, 1, 2, 4], [3, 2, 4]]


def test_config_beside_the_file_decides_bos_and_eos(words):
    before = load_tokenizer(words).identity
    config = {"bos_token": None, "eos_token": {"content": "<s>"}}
    words.with_name("tokenizer_config.json").write_text(json.dumps(config))
    assert ids_of(["a"], words) == [[1, 3]]
    assert load_tokenizer(words).identity != before


def test_tokenizers_pickle(words):
    for given in ("bytes", words, hf_hub_download(T5, "spiece.model")):
        tokenizer = load_tokenizer(given)
        copy = pickle.loads(pickle.dumps(tokenizer))
        assert plain(copy.encode(["a b"])) == plain(tokenizer.encode(["a b"]))


def test_resume_takes_a_moved_tokenizer_and_refuses_another(words, tmp_path):
    def loader(tokenizer):
        mixture = {"s": {"data": ["a b", "b", "b a a"], "weight": 1}}
        return grainmix.Loader(mixture, global_batch_size=1, seq_len=8, tokenizer=tokenizer)

    batches = iter(loader(words))
    next(batches)
    state, rest = batches.get_state(), plain(take(batches, 3))
    moved = words.rename(tmp_path / "moved.json")
    assert plain(take(resumed(loader(moved), state), 3)) == rest
    with pytest.raises(GrainmixError, match=r"saved with tokenizer .*tokenizer\.json"):
        resumed(loader("bytes"), state)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", None, "no such file"),
        ("a.json", b"", "empty"),
        ("a.json", b'{"model": ', "cannot be loaded"),
        ("a.json", b'{"vocab_size": 3}', "no 'model'"),
        ("a.model", b"not a model", "cannot be loaded"),
        ("", None, "holds no tokenizer.json"),
    ],
)
def test_file_that_is_no_tokenizer_is_refused(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(GrainmixError, match=cause):
        load_tokenizer(str(tmp_path / name))


def test_callable_is_given_many_texts_at_once():
    calls = []

    def lengths(texts):
        calls.append(len(texts))
        return {"input_ids": [[len(text)] for text in texts]}

    records = numbered(1000)
    assert ids_of(records, lengths) == [[len(record["text"])] for record in records]
    assert len(calls) < 20


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda text: text.split(), "AttributeError"),
        (lambda texts: None, "TypeError"),
        (lambda texts: [1, 2], r"gave \[1, 2\]"),
        (lambda texts: [text.split() for text in texts], "list of ids for each"),
        (lambda texts: [[0.5] for _ in texts], "list of ids for each"),
        (lambda texts: [[1 << 40] for _ in texts], "list of ids for each"),
        (lambda texts: [[1]], "1 results for 2 texts"),
        (lambda texts: [[0] * max(map(len, texts)) for _ in texts], "padding"),
        (5, "a hub name or a callable"),
    ],
)
def test_callable_of_the_wrong_shape_is_refused_at_once(function, cause):
    with pytest.raises(GrainmixError, match=cause):
        load_tokenizer(function)


def test_callable_that_fails_on_a_record_names_it_after_delivering_those_before():
    def picky(texts):
        return [[1 // (text != "bad")] for text in texts]

    mixture = one_pass({"data": ["a", "b", "bad", "c"]})
    records = iter(grainmix.mix(mixture, tokenizer=picky, shuffle=False, on_bad_record="skip"))
    assert len(take(records, 2)) == 2
    with pytest.raises(GrainmixError, match="record 2: the tokenizer failed with ZeroDivision"):
        next(records)


def test_only_the_first_sentence_of_the_hub_is_kept(monkeypatch):
    def refuse(*args, **options):
        raise OSError("404 Client Error. Request ID: 1\nMake sure that you are logged in.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(GrainmixError, match=r"the hub says: 404 Client Error\)\. Give"):
        load_tokenizer("no/such")
