#!/usr/bin/env bash
# Runs torchtitan's trainer and Megatron's GPTModel on CPU, and audits every token. Arguments go to
# pytest.
#
# It installs them into .venv-pretrainers, or into $GRAINMIX_PRETRAINERS_VENV, since torchtitan needs
# older libraries than Transformers does.
set -euo pipefail
venv="${GRAINMIX_PRETRAINERS_VENV:-.venv-pretrainers}"
source "$(dirname "$0")/torch_env.sh" --editable ".[torchtitan]" \
  torchtitan==0.3.0 "tokenizers<0.23" megatron-core==0.16.1
exec "$venv/bin/python" -m pytest tests/torch/test_pretrainers.py --verbose --timeout 900 "$@"
