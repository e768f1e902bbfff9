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
from importlib.metadata import version
from pathlib import Path
from typing import Any

CASES = {
    "speed.one_core": 1,
    "speed.two_cores": 2,
    "speed.short_records": 1,
    "speed.slow_storage": 2,
    "speed.many_sources": 1,
    "speed.many_hosts": 1,
    "speed.memory": 1,
    "scale.late_resume": 1,
    "scale.many_files": 1,
    "scale.huge_source": 1,
    "scale.redeal": 1,
    "text.tokenizing": 2,
    "text.preparing": 2,
}
"""A function of the package `bench`, and its cores."""

_DOLMA = Path(__file__).resolve().parents[2] / "shared/reference/dolma_weights.tsv"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="only the cases whose names contain one of these")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--json", type=Path, default="benchmark.json", help="where results go")
    parser.add_argument("--data", type=Path, help="keep the workloads here, for the next run")
    parser.add_argument(
        "--weights",
        type=Path,
        default=_DOLMA if _DOLMA.exists() else None,
        help="a weight at the start of each line, for the case with thousands of sources",
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)
    return parser.parse_args()


def run_case(args: argparse.Namespace) -> None:
    """Cores are set before any import, since libraries size their thread pools by them."""
    if hasattr(os, "sched_setaffinity") and args.child in CASES:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: CASES[args.child]])
    from bench import workloads

    logging.disable(logging.WARNING)  # small sources start new passes all the time
    bench = workloads.Bench(args.data, args.quick, args.weights)
    if args.child not in CASES:
        workloads.standard(bench)  # here, so that no case's memory includes making it
        return
    module, name = args.child.split(".")
    for result in getattr(importlib.import_module(f"bench.{module}"), name)(bench):
        print(json.dumps({"case": args.child, **result._asdict(), "met": result.met}))


def line(row: dict[str, Any], quick: bool) -> str:
    target = "{} {:g}".format(*row["target"]) if row["target"] else ""
    verdict = "" if quick or row["met"] is None else "met" if row["met"] else "MISSED"
    figure = f"{row['value']:7.2f} {row['unit']}"
    return f"{row['what']:42} {figure:28} {target:7} {verdict:7} {row['detail']}".rstrip()


def main() -> None:
    args = parse()
    if args.child:
        run_case(args)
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
        command += ["--weights", str(args.weights)] if args.weights else []
        env = {**os.environ, "GRAINMIX_CACHE": scratch, "JAX_PLATFORMS": "cpu"}
        for case in ["data", *chosen]:
            child = subprocess.run([*command, "--child", case], stdout=subprocess.PIPE, env=env)
            failed += [case] if child.returncode else []
            for text in child.stdout.splitlines():
                rows.append(json.loads(text))
                print(line(rows[-1], args.quick), flush=True)
    machine = {"platform": platform.platform(), "python": platform.python_version()}
    versions = {name: version(name) for name in ("grainmix", "grain", "array-record", "numpy")}
    report = {"quick": args.quick, **machine, "versions": versions, "results": rows}
    args.json.write_text(json.dumps(report, indent=2) + "\n")
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
