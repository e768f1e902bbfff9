"""Every golden run, by name. A run comes after the run whose state it resumes."""

from tests.golden import file_runs, loader_runs, record_runs

_NAMED = [
    item
    for group in (*loader_runs.GROUPS, *record_runs.GROUPS, *file_runs.GROUPS)
    for runs in group()
    for item in runs.items()
]
RUNS = dict(_NAMED)
assert len(RUNS) == len(_NAMED), "two runs have one name"
