"""Nothing is cut unless the user asked, and ids beyond the vocabulary are never delivered."""

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError, Loader, Tokens
from tests.support import assert_resumes, chat_tokenizer, resumed, take, tokens_of

PACKINGS = ("best_fit", "concat", "none")
ANSWERS = {"prompt": "q", "completion": "a"}
PAIRS = {"prompt": "q", "chosen": "good", "rejected": "bad"}


def once(data, seq_len=8, options=(), **keys):
    source = {"data": data, "max_epochs": 1, **keys}
    return Loader({"s": source}, global_batch_size=2, seq_len=seq_len, **dict(options))


def masked(first, prompt, answer):
    ids = list(range(first, first + prompt + answer))
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def segments_of(batches):
    return [
        row[segments == number].tolist()
        for batch in batches
        for row, segments in zip(batch["inputs"], batch["inputs_segmentation"], strict=True)
        for number in range(1, segments.max() + 1)
    ]


LONG = [
    ({"q": [1, 2], "a": [3] * 7}, ANSWERS),
    ({"q": [1, 2], "a": [3] * 7}, {**ANSWERS, "train_on": "all"}),
    (masked(1, 5, 4), {}),
    ({"q": [1] * 5, "good": [2], "bad": [3]}, PAIRS),
    ({"q": [1], "good": [2], "bad": [3] * 5}, PAIRS),
]


@pytest.mark.parametrize(("record", "keys"), LONG)
def test_a_record_with_a_prompt_is_refused_until_overflow_says_what_to_do(record, keys):
    with pytest.raises(GrainmixError, match=r'record 0: .*"overflow": "truncate"'):
        iter(once([record], **keys)).get_state()  # before the first batch
    for rule, count in ("truncate", "truncated_records"), ("drop", "dropped_records"):
        for loader in (
            once([record], overflow=rule, **keys),
            once([record], options={"overflow": rule}, **keys),
        ):
            list(batches := iter(loader))
            assert batches.stats()["s"][count] == 1


def test_a_long_answer_that_the_sample_missed_stops_the_run_and_loses_nothing():
    data = [masked(100 * k, 2, 20 if k == 1501 else 3) for k in range(1, 2001)]
    options = {"shuffle": False, "on_bad_record": "skip"}
    batches, before = iter(once(data, options=options)), []
    with pytest.raises(GrainmixError, match=r"record 1,500: .* 22 tokens and a row has 8"):
        before.extend(batches)
    after = list(resumed(once(data, 32, options), batches.get_state()))
    assert sorted(segments_of(before + after)) == [record["input_ids"] for record in data]


@pytest.mark.parametrize("packing", PACKINGS)
def test_an_answer_stays_with_its_prompt_and_a_document_with_full_labels_is_split(packing):
    data = [masked(100 * k, 2, 1 + k % 6) for k in range(1, 30)]
    loader = once([*data, masked(5000, 0, 30)], options={"packing": packing})
    segments = segments_of(loader)
    assert sorted(s for s in segments if s[0] < 5000) == [record["input_ids"] for record in data]
    assert sorted(k for k in tokens_of(loader, eos=5029) if k >= 5000) == list(range(5000, 5030))


@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_rows_are_cut_between_documents(tmp_path, packing):
    data = [list(range(100 * k, 100 * k + (20 if k == 7 else 1 + k % 8))) for k in range(1, 40)]
    path = grainmix.pack({"s": {"data": data}}, seq_len=32, out=tmp_path)["train"].path
    mixture = {"s": {"path": str(path), "max_epochs": 1}}
    loader = Loader(mixture, global_batch_size=2, seq_len=8, packing=packing)
    segments = segments_of(loader)
    assert sorted(s for s in segments if s[0] // 100 != 7) == data[:6] + data[7:]
    assert sorted(tokens_of(loader).tolist()) == [k for record in data for k in record]
    assert_resumes(loader, 12)


def test_a_pair_whose_answers_become_equal_is_not_delivered():
    same = {"q": [1], "good": [2] * 5 + [3], "bad": [2] * 5 + [4]}
    other = {"q": [1], "good": [5] * 6, "bad": [6]}
    (batch,) = batches = iter(once([same, other], overflow="truncate", **PAIRS))
    assert batch["chosen_ids"].tolist() == [[5] * 4, [0] * 4]
    counts = batches.stats()["s"]
    assert (counts["dropped_records"], counts["truncated_tokens"]) == (1, 2)


@pytest.mark.parametrize("form", [list, np.uint16, np.int64, lambda ids: Tokens(np.array(ids))])
def test_an_id_beyond_the_vocabulary_is_a_bad_record(form):
    data = [form(ids) for ids in ([1, 99], [2, 100], [3, 4])]
    with pytest.raises(GrainmixError, match=r"record 1: it has the id 100, and the vocabulary has"):
        list(once(data, options={"vocab_size": 100}))
    options = {"vocab_size": 100, "on_bad_record": "skip"}
    assert sorted(segments_of(once(data, options=options))) == [[1, 99], [3, 4]]
    mixture = {"s": {"data": data, "max_epochs": 1}}
    assert sorted(record.index for record in grainmix.mix(mixture, **options)) == [0, 2]
    with pytest.raises(GrainmixError, match="the id 100"):
        list(grainmix.blend(mixture, vocab_size=100))


def test_ids_in_a_token_file_are_checked(tmp_path):
    np.save(tmp_path / "ids.npy", np.array([[1, 2], [3, 500]], np.uint16))
    source = {"s": {"path": str(tmp_path / "ids.npy"), "max_epochs": 1}}
    with pytest.raises(GrainmixError, match=r"ids\.npy, .*the id 500"):
        list(Loader(source, global_batch_size=1, seq_len=2, vocab_size=500))


def test_the_tokenizer_gives_the_vocabulary_unless_the_models_is_given():
    options = {"tokenizer": chat_tokenizer()}
    with pytest.raises(GrainmixError, match="the vocabulary has 49,152"):
        list(once([[5, 49_152]], options=options))
    assert segments_of(once([[5, 49_152]], options=options | {"vocab_size": 49_280})) == [
        [5, 49_152]
    ]


class Breaking:
    is_broken = False

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if self.is_broken and 0 < index < 4:
            raise OSError("gone")
        return [index]


def test_clean_passes_add_nothing_to_the_limit_on_bad_records():
    data = Breaking()
    stream = grainmix.mix({"a": {"data": data}}, on_bad_record="skip", max_bad_records=2)
    take(records := iter(stream), 200)
    data.is_broken, state = True, records.get_state()

    def resume_at_every_step():
        nonlocal state
        for _ in range(20):
            with resumed(stream, state) as again:
                next(again)
                state = again.get_state()

    with pytest.raises(GrainmixError, match="over the limit of 2 bad records a pass"):
        resume_at_every_step()
