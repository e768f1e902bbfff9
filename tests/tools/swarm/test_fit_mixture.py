"""`fit_mixture` predicts unseen runs, proposes within limits, and tells a fit from noise."""

import csv
import json
import math

import numpy as np
import pytest
from scipy import stats

from grainmix import GrainmixError, fit_mixture
from tests.support import shared

SIZES = {"web": 4000, "code": 1000, "math": 20}
TOKENS = 1000
PILE_CC = "metric/the_pile_pile_cc_val_loss"


def true_losses(shares):
    """Each source helps its own task most. Past 4 epochs, repeats do harm."""
    epochs = {name: shares.get(name, 0) * TOKENS / size for name, size in SIZES.items()}
    useful = {name: min(e, math.sqrt(e)) * SIZES[name] / TOKENS for name, e in epochs.items()}
    harm = 0.004 * max(epochs["math"] - 4, 0)
    return {n: 2 + harm + 0.3 * (useful[n] + 0.05 * sum(useful.values())) ** -0.3 for n in SIZES}


def mean_loss(shares):
    return np.mean(list(true_losses(shares).values()))


def runs(count, seed=0, names=tuple(SIZES)):
    random = np.random.default_rng(seed)
    points = random.dirichlet([1, 1, 0.5][: len(names)], count).tolist()
    shares = [dict(zip(names, point, strict=True)) for point in points]
    noisy = [{k: v + random.normal(0, 0.002) for k, v in true_losses(s).items()} for s in shares]
    return shares, noisy


@pytest.fixture(scope="module")
def fit():
    return fit_mixture(*runs(30), SIZES, TOKENS)


def regmix(name):
    with shared(f"reference/regmix/{name}_1m.csv").open() as file:
        return [{k: float(v) for k, v in r.items() if k != "index"} for r in csv.DictReader(file)]


@pytest.mark.parametrize("has_sizes", [False, True])
@pytest.mark.parametrize(("count", "least"), [(512, 0.98), (64, 0.97)])
def test_the_unseen_runs_of_regmix_are_ranked(count, least, has_sizes):
    sizes = json.loads(shared("reference/regmix/natural_shares.json").read_text())
    losses = [{PILE_CC: row[PILE_CC]} for row in regmix("train_pile_loss")[:count]]
    fit = fit_mixture(regmix("train_mixture")[:count], losses, sizes if has_sizes else None)
    predicted = [row[PILE_CC] for row in fit.predict(regmix("test_mixture"))]
    measured = [row[PILE_CC] for row in regmix("test_pile_loss")]
    assert stats.spearmanr(predicted, measured).statistic >= least
    assert fit.diverged == []


def test_the_proposal_is_near_the_best_mixture_and_its_gain_is_as_predicted(fit):
    best = min(map(mean_loss, runs(3000, seed=1)[0]))
    proposed, present = fit.propose(), {"web": 0.8, "code": 0.19, "math": 0.01}
    assert sum(proposed.values()) == pytest.approx(1)
    assert mean_loss(proposed) < best + 0.005 < mean_loss(dict.fromkeys(SIZES, 1 / 3))
    gain, uncertainty = fit.gain(proposed, present)
    assert abs(gain - (mean_loss(present) - mean_loss(proposed))) < 2 * uncertainty < gain
    assert fit.score().rank_correlation > 0.9


def test_a_proposal_keeps_to_its_limits_and_follows_the_tasks(fit):
    assert fit.propose()["math"] > 0.04
    assert fit.propose(max_epochs=2)["math"] == pytest.approx(0.04)
    limited = fit.propose(max_epochs={"math": 1}, fixed={"web": 0.7})
    assert limited == pytest.approx({"web": 0.7, "code": 0.28, "math": 0.02})
    assert fit.propose({"code": 10, "web": 1})["code"] > fit.propose()["code"] + 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_epochs": 0.1}, "fill only 50.2% of the budget"),
        ({"max_epochs": 2, "fixed": {"math": 0.1}}, "math passes the limit"),
        ({"fixed": {"web": 0.8, "code": 0.3}}, "sum to 1.1"),
        ({"fixed": {"wbe": 0.5}}, 'Did you mean "web"'),
        ({"tasks": {"code": 0}}, "every number is 0"),
    ],
)
def test_limits_that_cannot_hold_are_refused(fit, arguments, message):
    with pytest.raises(GrainmixError, match=message):
        fit.propose(**arguments)


@pytest.mark.parametrize("deviation", [0.05, 0])
def test_noise_gives_no_proposal(deviation):
    shares, random = runs(24)[0], np.random.default_rng(0)
    fit = fit_mixture(shares, [{"loss": random.normal(3, deviation)} for _ in shares])
    assert not fit.score().beats_noise
    with pytest.raises(GrainmixError, match="no better than noise"):
        fit.propose()


def test_repeats_measure_the_noise_and_do_not_predict_each_other():
    random = np.random.default_rng(0)
    shares = runs(12)[0] * 4
    losses = np.tile(random.normal(3, 0.1, 12), 4) + random.normal(0, 0.01, 48)
    score = fit_mixture(shares, [{"loss": loss} for loss in losses]).score()
    assert score.noise == pytest.approx(0.01, rel=0.3)
    assert not score.beats_noise


def test_diverged_runs_are_left_out_and_a_run_with_many_epochs_is_not():
    shares, losses = runs(30)
    losses[3] = dict.fromkeys(SIZES, math.nan)
    losses[8] = {name: loss + 3 for name, loss in losses[8].items()}
    losses[9]["web"] = math.inf
    shares.append({"math": 0.98, "web": 0.01, "code": 0.01})
    fit = fit_mixture(shares, [*losses, true_losses(shares[-1])], SIZES, TOKENS)
    assert fit.diverged == [3, 8, 9]
    assert fit.score().rank_correlation > 0.9


def test_runs_from_before_a_source_was_added_still_count():
    old = runs(20, names=("web", "code"))
    added = [
        {"web": (1 - x) / 2, "code": (1 - x) / 2, "math": x} for x in np.linspace(0.01, 0.3, 8)
    ]
    new = added, [true_losses(shares) for shares in added]
    for losses in old[1]:
        del losses["math"]
    both = fit_mixture(old[0] + new[0], old[1] + new[1], SIZES, TOKENS)
    unseen = runs(50, seed=2, names=("web", "code"))[0]

    def error(fit):
        pairs = zip(fit.predict(unseen), map(true_losses, unseen), strict=True)
        return np.mean([abs(predicted["code"] - true["code"]) for predicted, true in pairs])

    assert error(both) < error(fit_mixture(*new, SIZES, TOKENS)) / 2
    assert both.predict(unseen)[0].keys() == SIZES.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, x: (s[1:], x), "shares of 7 runs and losses of 8"),
        (lambda s, x: (s[:5], x[:5]), "a loss for 5 different mixtures"),
        (lambda s, x: ([{"web": -1}, *s[1:]], x), r'shares\[0\]: "web" is -1'),
        (lambda s, x: (s, [{"web": "high"}, *x[1:]]), r"losses\[0\]: \"web\" is 'high'"),
        (lambda s, x: (s[0], x), "a dict for each run"),
        (lambda s, x: (s, x, {"web": 1}), "no number above 0 for code, math"),
        (lambda s, x: (s, x, None, 100), "together with sizes"),
    ],
)
def test_bad_input_is_explained(change, message):
    with pytest.raises(GrainmixError, match=message):
        fit_mixture(*change(*runs(8)))
