"""A schedule or `set_shares` hands no records over, so a split that either makes is refused."""

from collections import Counter

import pytest

import grainmix
from grainmix import GrainmixError
from tests.change.shards import Shards, delivered, ids_of
from tests.support import plain, resumed, take

WEB = {"path": "pool/*.jsonl", "weight": 1}
X, Y = ({"path": f"pool/*[{files}].jsonl", "weight": 0} for files in ("01", "23"))
SPLIT = {"step": 8, "replace": True, "weights": {"x": 1, "y": 1}}
REFUSAL = r'starts source "[xy]" in place of "web".*give "[xy]" "restart": 1\.'


@pytest.fixture
def data(tmp_path):
    shards = Shards(tmp_path)
    for _ in range(4):
        shards.add("pool", 20, mean=20)
    return shards


@pytest.mark.parametrize(
    "schedule",
    [
        [SPLIT],
        [SPLIT | {"ramp": 5}],
        [{"tokens": 300, "weights": {"web": 0, "x": 1}}],
        [{"step": 3, "weights": {"web": 0, "z": 1}}, SPLIT],
    ],
    ids=["replace", "ramp", "tokens", "after a pause"],
)
def test_a_split_by_the_schedule_is_refused_at_the_start_and_by_commands(data, schedule, cli):
    data.add("z")
    data.write({"web": WEB, "x": X, "y": Y, "z": {"weight": 0}}, schedule=schedule)
    with pytest.raises(GrainmixError, match=f"schedule entry {len(schedule)} {REFUSAL}"):
        next(iter(data.loader()))
    with pytest.raises(GrainmixError, match=REFUSAL):
        grainmix.plan(data.loader(), steps=20)
    assert "in place of" in cli("check", data.file, code=1).output


def test_with_restart_a_schedule_gives_the_batches_of_an_edit(data):
    parts = {"x": X | {"restart": 1}, "y": Y | {"restart": 1}}
    data.write({"web": WEB, **parts}, schedule=[SPLIT], max_epochs=1)
    scheduled = list(data.loader())
    assert delivered(scheduled[8:]) == ids_of(data.docs)
    data.write({"web": WEB}, max_epochs=1)
    with iter(data.loader()) as batches:
        first = take(batches, 8)
        data.write({name: keys | {"weight": 1} for name, keys in parts.items()}, max_epochs=1)
        batches.update()
        assert plain([*first, *batches]) == plain(scheduled)


def test_an_entry_that_is_added_when_it_is_due_hands_over(data):
    data.write({"web": WEB}, max_epochs=1)
    with iter(data.loader()) as batches:
        first, state = take(batches, 8), batches.get_state()
    data.write({"web": WEB, "x": X, "y": Y}, schedule=[SPLIT], max_epochs=1)
    assert delivered([*first, *resumed(data.loader(), state)]) == ids_of(data.docs)


def test_an_edit_is_refused_if_the_source_that_it_stops_is_to_come_back(data):
    data.write({"web": WEB})
    with iter(data.loader()) as batches:
        take(batches, 8)
        back = {"step": 99, "weights": {"web": 1}}
        data.write({"web": WEB | {"weight": 0}, "x": X | {"weight": 1}}, schedule=[back])
        with pytest.raises(GrainmixError, match=REFUSAL):
            batches.update()


def test_sources_that_overlap_in_time_or_not_in_records_are_free(data):
    data.write({"web": WEB, "x": X}, schedule=[{"step": 3, "weights": {"x": 1}}], max_epochs=1)
    assert max(Counter(delivered(data.loader())).values()) == 2
    parts = {n: WEB | {"filter": [["score", op, 2]]} for n, op in (("web", "<"), ("x", ">="))}
    parts["x"]["weight"] = 0
    data.write(parts, schedule=[SPLIT | {"weights": {"x": 1}}], max_epochs=1)
    assert max(Counter(delivered(data.loader())).values()) == 1


def test_set_shares_does_not_start_a_source_on_records_that_were_read(data):
    data.write({"web": WEB, "x": X, "y": Y})
    with iter(data.loader()) as batches:
        take(batches, 8)
        with pytest.raises(GrainmixError, match=REFUSAL):
            batches.set_shares({"x": 0.5, "y": 0.5})
        data.write({"x": X | {"weight": 1}, "y": Y}), batches.update()
        with pytest.raises(GrainmixError, match=REFUSAL):
            batches.set_shares({"x": 0.5, "y": 0.5})
        data.write({"x": X | {"weight": 1}, "y": Y | {"weight": 1}}), batches.update()
        batches.set_shares({"x": 0.2, "y": 0.8})
