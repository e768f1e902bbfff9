#!/usr/bin/env bash
# Checks of the packaging that are too slow for every commit. They test what is committed.
#
#   scripts/test_release.sh install PYTHON...   a wheel and a git URL each run the demo
#   scripts/test_release.sh lowest [ARGS...]    pytest with every dependency at its lower bound
set -euo pipefail
source "$(dirname "$0")/env.sh"
repository=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$repository" "$work/clone"
cd "$work"

case "${1:-}" in
install)
  uv build --quiet --wheel --out-dir wheels clone
  for python in "${@:2}"; do
    for package in wheels/*.whl "git+file://$repository"; do
      echo "== $("$python" --version), $package"
      "$python" -m venv --clear env
      env/bin/pip install --quiet --disable-pip-version-check "$package"
      env/bin/grainmix demo | tail -n 1
    done
  done
  ;;
lowest)
  uv venv --quiet --python "${PYTHON:-python3}" env
  uv pip compile --quiet --python env --resolution lowest-direct --extra all --no-deps \
    --output-file lowest.txt clone/pyproject.toml
  uv pip install --quiet --python env --compile-bytecode --constraint lowest.txt --editable "clone[dev]"
  grep == lowest.txt
  cd clone
  ../env/bin/pytest --numprocesses auto --maxprocesses 8 --dist worksteal "${@:2}"
  ;;
*)
  echo "Usage: $0 install PYTHON... | lowest [PYTEST ARGS...]" >&2
  exit 2
  ;;
esac
