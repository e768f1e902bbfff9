"""`grainmix fit` reads what trackers export, and writes the mixture of the large run."""

import csv
import io
import json
import math
import os
import random

import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import run_cli

SIZES = {"web": "4B", "code": "1B", "math": "20M"}
BUDGETS = "--tokens", "10M", "--target-tokens", "1B"


def mixture(names=tuple(SIZES), **options):
    weights = {"web": 80, "code": 19, "math": 1}
    sources = {name: {"tokens": SIZES[name], "weight": weights[name]} for name in names}
    return {"unit": "tokens", "sources": sources, **options}


def read_shares(folder):
    rows = csv.DictReader((folder / "shares.csv").read_text().splitlines())
    return {r["run"]: {k[6:]: float(v) for k, v in r.items() if "/" in k} for r in rows}


def losses_of(shares):
    return {name: round(2 + (shares.get(name, 0) + 0.05) ** -0.3, 4) for name in ("web", "code")}


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), {k: 0 for r in rows for k in r}, **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def plain(losses):
    return as_lines({"run": run, "loss": own} for run, own in losses.items())


@pytest.fixture
def folder(cli, write, tmp_path):
    cli("swarm", write(mixture()), "--runs", 14, *BUDGETS, "--out", tmp_path / "swarm")
    return tmp_path / "swarm"


@pytest.fixture
def losses(folder):
    return {run: losses_of(shares) for run, shares in read_shares(folder).items()}


@pytest.fixture
def results(tmp_path):
    def results(text, name="results.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return results


def test_the_proposal_is_the_large_run_with_new_weights(cli, folder, losses, results, tmp_path):
    limits = "--fix", "math=2%", "--weight", "code=3", "--plot", tmp_path / "fit.svg"
    report = cli.json("fit", folder, results(plain(losses)), *limits)
    proposed = grainmix.load_mixture(folder / "proposed.json")
    assert proposed.shares() == pytest.approx(report["proposed"])
    assert proposed.shares() == pytest.approx({"web": 0.275, "code": 0.705, "math": 0.02}, abs=0.05)
    assert report["epochs"]["math"] == pytest.approx(1)
    assert not any(source.sample or source.holdout for source in proposed.leaves.values())
    before, after = (losses_of(report[key]) for key in ("present", "proposed"))
    gain = (before["web"] - after["web"] + 3 * (before["code"] - after["code"])) / 4
    assert report["gain"] == pytest.approx(gain, abs=0.02)
    assert "measured loss" in (tmp_path / "fit.svg").read_text()
    with pytest.raises(GrainmixError, match="--overwrite"):
        cli("fit", folder, results(plain(losses)))


def runs_table(losses):
    rows = [{"Name": "run-000", "State": "crashed", "eval/loss/web": 9}]
    for run, own in losses.items():
        other = {"State": "finished", "z_loss": 1e-4, "train/loss": own["web"], "seed": 3}
        evals = {f"eval/loss/{k}": v for k, v in own.items()} | {"eval/loss": own["code"] + 1}
        rows.append({"Name": f"my_swarm-{run}-v2", **other, **evals})
    return as_csv(rows, quoting=csv.QUOTE_ALL)


def chart(losses):
    rows = []
    for step, more in (100, 1), (200, 0):
        cells = {f"{r} - loss/{k}": v + more for r, own in losses.items() for k, v in own.items()}
        rows.append({"Step": step, **cells, **{f"{key}__MAX": 9 for key in cells}})
    return as_csv(rows)


def long_form(losses):
    return as_csv(
        [
            {"run": f"logs/{run}", "tag": f"val_loss/{k}", "step": step, "value": loss + more}
            for step, more in ((200, 0), (100, 1))
            for run, own in losses.items()
            for k, loss in own.items()
        ]
    )


def spreadsheet(losses):
    rows = [
        {"Run": int(run[4:]), **{k: str(v).replace(".", ",") for k, v in own.items()}, "Notes": ""}
        for run, own in losses.items()
    ]
    return (as_csv(rows, delimiter=";") + ";;;\r\n").encode("utf-16")


def history(losses):
    rows = []
    for run, own in losses.items():
        rows += [{"name": run, "_step": 200, f"eval_{k}_loss": loss} for k, loss in own.items()]
        rows += [{"name": run, "_step": 201, "loss": own["web"] + 1}]
    return "\ufeff" + as_lines(rows)


def test_every_export_gives_the_same_fit(cli, folder, losses, results):
    def report(export):
        found = cli.json("fit", folder, results(export(losses)), "--overwrite")
        return found | {"tasks": list(found["tasks"].values())}

    expected = report(plain)
    for export in runs_table, chart, long_form, spreadsheet, history:
        assert report(export) == expected, export.__name__


def test_a_source_whose_name_is_a_word_for_a_split_hides_no_task(cli, results):
    shares = [{"run": k, "web": 1 - k / 10, "dev": k / 20, "train": k / 20} for k in range(1, 10)]
    rows = [
        {"run": s["run"], "loss_scale": 2 ** s["run"], "loss": s["dev"]}
        | {f"loss/{name}": (s[name] + 0.1) ** -0.3 for name in ("web", "dev", "train")}
        for s in shares
    ]
    tables = results(as_csv(shares), "shares.csv"), results(as_csv(rows))
    report = cli.json("fit", *tables, "--weight", "web=0")
    assert list(report["tasks"]) == ["loss/dev", "loss/train"]


def test_the_runs_that_are_left_out_are_named(cli, folder, losses, results):
    rows = [{"run": run, "step": 100, "loss": own} for run, own in losses.items()]
    rows[4]["step"] = 60
    rows[5]["run"] = "baseline"
    rows.append({"run": "run-006", "step": 101, "loss": dict.fromkeys(("web", "code"), math.nan)})
    rows[8]["loss"] = {"web": 9.5, "code": 9.7}
    shown = cli("fit", folder, results(as_lines(rows))).stdout
    assert shown.startswith(
        "Fitted 10 runs.\nLeft out as missing: run-005.\nLeft out as unfinished: run-004.\n"
        "Left out as diverged: run-006, run-008.\nLeft out as unknown: baseline.\n"
    )


def test_noise_is_reported_with_no_proposal_and_no_jax(folder, losses, results):
    draw = random.Random(0).gauss
    noise = results(plain({run: {"web": draw(3, 0.1)} for run in losses}))
    done = run_cli("fit", folder, noise, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 1
    assert "rank correlation" in done.stdout
    assert "error: the fit is no better than noise" in done.stderr
    assert " scipy.stats" in done.stderr
    assert " jax" not in done.stderr
    assert not (folder / "proposed.json").exists()


def test_runs_from_elsewhere_come_as_two_tables(cli, folder, losses, results, write, tmp_path):
    runs = list(enumerate(read_shares(folder).values(), 1))
    shares = [
        {"index": k} | {f"train_{n}": f"{100 * x:.2f}" for n, x in s.items()} for k, s in runs
    ]
    measured = [{"index": k, "code_bpb": losses_of(s)["code"]} for k, s in reversed(runs)]
    tables = results(as_csv(shares), "shares.csv"), results(as_csv(measured))
    alone = cli.json("fit", *tables)["proposed"]
    assert max(alone, key=alone.get) == "train_code"

    fields = mixture()
    fields["sources"]["books"] = {"tokens": "1B", "weight": 25}
    large = "--mixture", write(fields), "--target-tokens", "1B", "--out", tmp_path / "new.json"
    report = cli.json("fit", *tables, *large, "--max-epochs", 0.5)
    assert report["untried"] == ["books"]
    shares = grainmix.load_mixture(tmp_path / "new.json").shares()
    assert (shares["books"], shares["code"]) == pytest.approx((0.2, 0.5))


def test_runs_count_after_a_source_is_added_or_removed(cli, write, results, tmp_path):
    folder = tmp_path / "swarm"
    for runs, names in (8, ("web", "code")), (16, SIZES), (16, ("code", "math")):
        cli("swarm", write(mixture(names)), "--runs", runs, *BUDGETS, "--out", folder)
        losses = {run: losses_of(shares) for run, shares in read_shares(folder).items()}
        report = cli.json("fit", folder, results(plain(losses)), "--overwrite")
        assert report["runs"] == runs
        assert {name for name, share in report["proposed"].items() if share} <= set(names)
        assert grainmix.load_mixture(folder / "proposed.json").leaves.keys() == set(names)


def test_under_a_schedule_the_limit_on_epochs_becomes_a_cap(cli, write, results, tmp_path):
    file = write(mixture(schedule=[{"tokens": "900M", "weights": {"math": 100}}]))
    cli("swarm", file, "--runs", 12, *BUDGETS, "--out", folder := tmp_path / "swarm")
    losses = {run: losses_of(shares) for run, shares in read_shares(folder).items()}
    cli("fit", folder, results(plain(losses)), "--max-epochs", 2)
    proposed = grainmix.load_mixture(folder / "proposed.json")
    assert proposed.leaves["math"].max_epochs == 2
    assert proposed.shares(tokens=900_000_000)["math"] > 0.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("run,loss\nrun-000,1\nrun-001,2\n", "losses of 2 finished runs.*Missing: run-002"),
        ("who,loss\nme,1\nyou,2\n", "no column names the runs"),
        (",Name,loss\n0,sunny-river-1,1\n1,calm-lake-2,2\n", "no column names the runs"),
        ("run,score\nrun-000,1\nrun-001,2\n", "Choose with --task, from: score"),
        ("run,loss\nrun-000,1\nrun-000,2\n", 'line 3: "run-000" has a second value'),
        ("run,loss\nrun-000,1\nrun-001,2\nrun-002,soon\n", 'line 4: "loss" is "soon"'),
        ("run,loss\nrun-000,2,5\n", "line 2: has 3 cells under 2 headings"),
        ('{"run": "run-000"}\n{"run": ', "line 2: is not JSON"),
        (b"PK\x03\x04\xff\xfe\x80", "is not UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_is_explained(cli, folder, results, text, message):
    with pytest.raises(GrainmixError, match=message):
        cli("fit", folder, results(text))
