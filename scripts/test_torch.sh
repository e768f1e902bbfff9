#!/usr/bin/env bash
# Tests grainmix.torch with real PyTorch, Transformers, TRL and Lightning. Arguments go to pytest.
#
# It installs them into .venv-torch, or into $GRAINMIX_TORCH_VENV, and downloads a chat model of
# 135M parameters from the Hugging Face hub.
set -euo pipefail
venv="${GRAINMIX_TORCH_VENV:-.venv-torch}"
source "$(dirname "$0")/torch_env.sh" --editable ".[trl]" \
  transformers==5.27.1 accelerate==1.16.0 trl==1.20.0 lightning==2.6.6
exec "$venv/bin/python" -m pytest tests/torch --verbose --timeout 900 "$@"
