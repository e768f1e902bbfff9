import pytest

from tests.cli.conftest import cli, save
from tests.support import lengths

__all__ = ["cli", "save"]


@pytest.fixture
def three(corpus):
    """Three sources, with records both shorter and longer than the rows of these tests."""
    corpus.add("a", lengths(500, 20, 1)).add("b", lengths(300, 45, 2), files=2)
    return corpus.add("c", lengths(400, 30, 3))


@pytest.fixture
def grouped(three):
    """Makes the mixture {g: 60 {a, b}, c: 40}, with more keys in `g` and `a`, and at the top."""

    def mixture(g=(), a=(), **options):
        flat = three.mixture({"a": {"weight": 1, **dict(a)}, "b": 1, "c": 40})["sources"]
        group = {"weight": 60, "sources": {"a": flat["a"], "b": flat["b"]}, **dict(g)}
        return {"unit": "tokens", "sources": {"g": group, "c": flat["c"]}, **options}

    return mixture
