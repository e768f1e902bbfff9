#!/usr/bin/env bash
# The bucket tests against SeaweedFS, and then with faults: 503s, cut replies, an outage and a
# restart of the server. Every server listens on 127.0.0.1 only. Arguments go to pytest.
#
# SeaweedFS is $GRAINMIX_TEST_WEED, or `weed` on PATH, or else is installed from conda-forge.
set -euo pipefail
source "$(dirname "$0")/env.sh"

weed="${GRAINMIX_TEST_WEED:-$(command -v weed || echo "$venv/seaweedfs/bin/weed")}"
if [ ! -x "$weed" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "Put SeaweedFS's weed on PATH, or install micromamba, which can fetch it." >&2
    exit 2
  fi
  micromamba create --quiet --yes --prefix "$venv/seaweedfs" --channel conda-forge seaweedfs
  weed="$venv/seaweedfs/bin/weed"
fi
GRAINMIX_TEST_WEED="$weed" pytest tests/storage/test_buckets.py tests/storage/outages.py "$@"
