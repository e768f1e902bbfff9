#!/usr/bin/env python
"""Measures grainmix against its targets, and prints a table. See docs/performance.md.

Each case runs in a process of its own, held to one core or two, and compares within that process.
"""

import argparse
import importlib
import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from subprocess import PIPE
from typing import Any

CASES = {
    "speed.token_files": 1,
    "speed.one_core": 1,
    "speed.lanes": 2,
    "speed.cold_start": 1,
    "speed.two_cores": 2,
    "speed.short_records": 1,
    "speed.slow_storage": 2,
    "speed.many_sources": 1,
    "speed.many_hosts": 1,
    "speed.memory": 1,
    "sample.shares": 1,
    "sample.books": 1,
    "sample.ranks": 1,
    "scale.late_resume": 1,
    "scale.many_files": 1,
    "scale.many_shards": 1,
    "scale.big_record": 1,
    "scale.huge_source": 1,
    "scale.huge_corpus": 1,
    "large.sources": 1,
    "large.files": 1,
    "large.start": 1,
    "large.read_ahead": 1,
    "redeals.pod": 1,
    "redeals.repeated": 1,
    "changes.additions": 1,
    "changes.exclusions": 1,
    "changes.steering": 1,
    "handovers.split": 1,
    "handovers.state_size": 1,
    "seen.counts": 1,
    "seen.steps": 1,
    "buckets.requests": 1,
    "buckets.speed": 1,
    "buckets.many_hosts": 1,
    "buckets.small_cache": 1,
    "by_field.in_place": 1,
    "by_field.from_a_bucket": 1,
    "text.tokenizing": 2,
    "text.preparing": 2,
}
"""A function of the package `bench`, and its cores."""

RELEASE = "2c3a1a2"

_ROOT = Path(__file__).resolve().parents[1]
_DOLMA = _ROOT.parent / "shared/reference/dolma_weights.tsv"
_PACKAGES = (
    "grainmix",
    "grain",
    "array-record",
    "numpy",
    "numba",
    "megatron-core",
    "litdata",
    "zephon",
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="only the cases whose names contain one of these")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--large", action="store_true", help="scale no case down; takes longer")
    parser.add_argument("--formats", default="", help='for the "large" cases, as in megatron,jsonl')
    parser.add_argument("--json", type=Path, default="benchmark.json", help="where results go")
    parser.add_argument("--data", type=Path, help="keep the workloads here, for the next run")
    parser.add_argument(
        "--weights",
        type=Path,
        default=_DOLMA if _DOLMA.exists() else None,
        help="a weight at the start of each line, for the case with thousands of sources",
    )
    parser.add_argument(
        "--release",
        default=RELEASE,
        help='the grainmix to compare with: a git revision, a folder, or "" for none',
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def export(release: str, folder: Path) -> str:
    """The folder of the released code. It is "" if there is none, as in a clone without history."""
    if not release or Path(release, "grainmix").is_dir():
        return release and os.path.abspath(release)
    archive = subprocess.run(["git", "-C", _ROOT, "archive", release, "grainmix"], stdout=PIPE)
    if archive.returncode:
        print(f"Revision {release} was not found, so comparisons with the release are left out.")
        return ""
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return str(folder)


def run_cases(args: argparse.Namespace) -> None:
    """Cores are set before any import, since libraries size their thread pools by them."""
    cores = max((CASES[case] for case in args.cases), default=2)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
    from bench import measure, race, workloads

    race.count_links_as_files()
    logging.disable(logging.WARNING)  # small sources start new passes all the time
    release = Path(args.release) if args.release else None
    formats = tuple(filter(None, args.formats.split(",")))
    bench = measure.Bench(args.data, args.quick, args.large, args.weights, release, formats)
    if not args.cases:  # here, so that no case's memory includes making them
        workloads.standard(bench)
        workloads.standard(bench, "megatron")
    for case in args.cases:
        module, name = case.split(".")
        for result in getattr(importlib.import_module(f"bench.{module}"), name)(bench):
            print(json.dumps({"case": case, **result._asdict(), "met": result.met}), flush=True)


def line(row: dict[str, Any], quick: bool) -> str:
    target = "{} {:g}".format(*row["target"]) if row["target"] else ""
    verdict = "" if quick or row["met"] is None else "met" if row["met"] else "MISSED"
    figure = f"{row['value']:7.2f} {row['unit']}"
    return f"{row['what']:42} {figure:28} {target:7} {verdict:7} {row['detail']}".rstrip()


def main() -> None:
    args = parse()
    if args.child:
        run_cases(args)
        return
    chosen = [case for case in CASES if not args.cases or any(word in case for word in args.cases)]
    if not chosen:
        sys.exit(f"No case matches. They are: {', '.join(CASES)}")
    rows, failed = [], []
    print(f"{'Case':42} {'  Figure':28} {'Target':15} Measured")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(args.data or scratch) / ("quick" if args.quick else "full")
        data.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, __file__, "--data", str(data), *["--quick"] * args.quick]
        command += ["--large"] * args.large + ["--formats", args.formats]
        command += ["--weights", str(args.weights)] if args.weights else []
        command += ["--release", export(args.release, Path(scratch, "release")), "--child"]
        env = {**os.environ, "GRAINMIX_CACHE": f"{scratch}/cache", "JAX_PLATFORMS": "cpu"}
        for cases in [chosen] if args.quick else [[], *([case] for case in chosen)]:
            child = subprocess.run([*command, *cases], stdout=PIPE, env=env)
            failed += (cases or ["writing the data"]) if child.returncode else []
            for text in child.stdout.splitlines():
                rows.append(json.loads(text))
                print(line(rows[-1], args.quick), flush=True)
    machine = {"platform": platform.platform(), "python": platform.python_version()}
    versions = {
        found.name: found.version for name in _PACKAGES for found in distributions(name=name)
    }
    report = {"quick": args.quick, **machine, "versions": versions, "results": rows}
    args.json.write_text(json.dumps(report, indent=2) + "\n")
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
