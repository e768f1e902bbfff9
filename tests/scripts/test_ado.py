"""The ADO controller of the training example, on losses that follow known power laws."""

import numpy as np
import pytest

from grainmix import Loader
from scripts import ado
from tests.support import lengths, plain, resumed

LAWS = {"fast": (1.0, 40.0, 0.4), "slow": (2.0, 4.0, 0.4), "flat": (3.0, 0.0, 0.0)}
CONTROLLER = ado.Ado(ado_ignore_steps=2, ado_warmup_steps=12, ado_update_period=2, ado_fit_period=9)


def loss_of(name, tokens):
    floor, scale, exponent = LAWS[name]
    return floor + scale * tokens**-exponent


@pytest.fixture
def loader(corpus):
    for seed, name in enumerate(LAWS):
        corpus.add(name, lengths(200, 10, seed))
    mixture = corpus.mixture(dict.fromkeys(LAWS, 1), unit="tokens")
    return Loader(mixture, global_batch_size=8, seq_len=256, provenance=True)


def train(batches, steps):
    """The batches up to `steps`, with the controller in the loop."""
    got = []
    while batches.step < steps:
        got.append(batch := next(batches))
        names = sorted(batches.source_ids, key=batches.source_ids.get)
        losses = [loss_of(name, batches.tokens) for name in names]
        targets = np.bincount(batch["source_ids"].ravel() + 1, minlength=len(names) + 1)[1:]
        CONTROLLER.observe(batches, losses, targets)
    return plain(got)


def test_a_power_law_is_recovered_despite_a_spike():
    curve = [[tokens, loss_of("fast", tokens)] for tokens in range(1000, 60_000, 1000)]
    curve[20][1] *= 3
    assert ado.fit(curve) == pytest.approx(LAWS["fast"], rel=0.02)


def test_the_source_that_learns_fastest_gets_most_and_none_gets_nothing(loader):
    with iter(loader) as batches:
        train(batches, 11)
        assert not batches.mixture.fixed_shares
        train(batches, 40)
        shares = batches.mixture.fixed_shares
    assert shares["fast"] > 0.8 > shares["slow"] > shares["flat"] >= ado.LEAST_SHARE


@pytest.mark.parametrize("step", [7, 17])
def test_a_resume_in_the_warm_up_or_between_updates_changes_nothing(loader, step):
    with iter(loader) as batches:
        train(batches, step)
        with resumed(loader, batches.get_state()) as again:
            assert train(again, 26) == train(batches, 26)
            assert again.get_state() == batches.get_state()
            assert again.extra["ado"]["updates"] == 8


def test_a_curve_stays_small_and_keeps_its_start(monkeypatch):
    monkeypatch.setattr(ado, "MAX_POINTS", 8)
    curve = []
    for tokens in range(1, 200):
        curve = ado._thinned([*curve, [tokens, 1 / tokens]])
    assert len(curve) == 8
    assert curve[0][0] < 3
    assert curve[-1][0] > 150
