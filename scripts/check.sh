#!/usr/bin/env bash
# Lint, types and tests. Arguments go to pytest: `-m slow` runs the slow tests instead.
set -euo pipefail
source "$(dirname "$0")/env.sh"

ruff check .
ruff format --check .
mypy
pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
