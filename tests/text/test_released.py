"""A checkpoint of the first release resumes, though its pending records now render otherwise."""

import json
import re
from collections import Counter

import pytest

from tests.support import plain, resumed, take
from tests.text.released import COUNT, RUNS, STATES, dataset, filler, save_tokenizer, text_of

RECORDED = json.loads(STATES.read_text())


@pytest.mark.parametrize("name", RUNS)
def test_each_record_is_delivered_once(name, tmp_path):
    run, before = dataset(name, save_tokenizer(tmp_path)), RECORDED[name]
    with resumed(run, before["state"]) as batches:
        first = take(batches, 1)
        state, rest = batches.get_state(), list(batches)
        stats = batches.stats()["s"]
    with resumed(run, state) as again:
        assert plain(list(again)) == plain(rest)

    text = before["text"] + "".join(map(text_of, first + rest))
    numbers = list(map(int, re.findall(r"#(\d+)#", text)))
    given_up = stats["bad_records"] + stats["dropped_records"]
    assert stats["records"] == COUNT - given_up
    assert len(set(numbers)) == len(numbers)
    if name not in ("split-text", "concat"):  # which cut through numbers, and go by letters below
        assert len(numbers) == stats["records"]
    assert bool(given_up) == (name == "bad")
    letters = Counter("".join(f"#{n}#{filler(n)}" for n in range(COUNT)))
    if name in ("whole-text", "concat"):
        assert Counter(text) == letters
    if name == "split-text":  # a cut in a record that was partly delivered can be one token off
        assert (Counter(text) - letters).total() + (letters - Counter(text)).total() <= 1
