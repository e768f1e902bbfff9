"""Ids that different tokenizers made do not meet in one run."""

import json

import pytest

import grainmix
from grainmix import GrainmixError


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Text, a second tokenizer, and the ids that `convert` and `pack` make with each tokenizer."""
    import tokenizers

    folder = tmp_path_factory.mktemp("made")
    letters = {letter: number for number, letter in enumerate(["</s>", *"Helo"])}
    other = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    other.add_special_tokens(["</s>"])
    other.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    (text := folder / "text.jsonl").write_text(f"{json.dumps({'text': 'Hello'})}\n" * 4)
    found = {"text": str(text), "letters": str(folder)}
    for name, tokenizer in (("bytes", "bytes"), ("letters", str(folder))):
        grainmix.convert(text, folder / name, tokenizer=tokenizer, workers=0)
        packed = grainmix.pack(text, seq_len=8, tokenizer=tokenizer)["train"].path
        found |= {f"converted {name}": str(folder / name), f"packed {name}": packed}
    return found


def first_batch(sources, tokenizer):
    shape = {"global_batch_size": 2, "seq_len": 8, "vocab_size": 258}
    loader = grainmix.Loader(sources, **shape, tokenizer=tokenizer)
    with iter(loader) as batches:
        return next(batches)


@pytest.mark.parametrize("kind", ["converted", "packed"])
@pytest.mark.parametrize("other", ["converted letters", "packed letters", "text"])
def test_sources_of_two_tokenizers_are_refused_unless_said_to_agree(made, kind, other):
    tokenizer = made["letters"] if other == "text" else None
    assert first_batch({"a": made["packed letters"], "b": made["text"]}, made["letters"])
    sources = {"a": {"path": made[f"{kind} bytes"]}, "b": made[other]}
    with pytest.raises(GrainmixError, match=r'tokenizer bytes.*"same_tokenizer": true'):
        first_batch(sources, tokenizer)
    sources["a"]["same_tokenizer"] = True
    assert first_batch(sources, tokenizer)["inputs"].any()


def test_two_conversions_in_one_source_are_compared(made):
    with pytest.raises(GrainmixError, match="equal ids could mean different text"):
        grainmix.blend({"a": {"path": [made["converted bytes"], made["converted letters"]]}})


def test_a_source_that_is_added_later_is_compared_with_the_others(made):
    with iter(grainmix.mix({"a": made["converted bytes"]})) as records:
        next(records)
        with pytest.raises(GrainmixError, match="equal ids could mean different text"):
            records.update({"a": made["converted bytes"], "b": made["converted letters"]})
