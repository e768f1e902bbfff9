"""A partition by attributes is redrawn during a run."""

import pytest

from tests.sources.test_fields import NUMBERS, by_topic, documents, loader, pool
from tests.support import resumed, take

__all__ = ["pool"]


def mixture(group, **keys):
    return {"sources": {"web": group}, "max_epochs": 1, **keys}


def by_quality(source):
    members = {
        f"q{k}": {"filter": [["quality", ">=", k], ["quality", "<", k + 5]]} for k in (0, 5, 10, 15)
    }
    return source | {"sources": members}


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_topics_become_qualities_and_then_lengths_with_nothing_lost_or_repeated(pool, shuffle):
    first = iter(loader(mixture(by_topic(pool), shuffle=shuffle), lanes=2))
    batches = take(first, 9)
    second = resumed(loader(mixture(by_quality(pool), shuffle=shuffle), lanes=4), first.get_state())
    batches += take(second, 9)
    halves = {
        "long": {"filter": [["length", ">", 26]]},
        "short": {"filter": [["length", "<=", 26]]},
    }
    second.update(mixture(pool | {"sources": halves}, shuffle=shuffle))
    assert sorted(documents([*batches, *second])) == NUMBERS.tolist()


def test_a_whole_source_is_divided_while_workers_read_it(pool):
    with iter(loader(mixture(pool), workers=1)) as batches:
        before = take(batches, 9)
        batches.update(mixture(by_topic(pool)))
        assert sorted(documents([*before, *batches])) == NUMBERS.tolist()
