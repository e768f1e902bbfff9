#!/usr/bin/env bash
# Runs MaxText's real trainers on CPU, stock and under `grainmix maxtext`, and audits every token.
# Arguments go to pytest.
#
# It installs MaxText into .venv-maxtext, or into $GRAINMIX_MAXTEXT_VENV. MaxText needs Python 3.12:
# PYTHON names one, and otherwise the script asks pyenv, and then looks for python3.12.
set -euo pipefail
cd "$(dirname "$0")/.."
venv="${GRAINMIX_MAXTEXT_VENV:-$PWD/.venv-maxtext}"
unset PYTHONDONTWRITEBYTECODE  # or each process that the tests start compiles all its imports

if [ ! -x "$venv/bin/uv" ]; then
  echo "Installing into $venv"
  from_pyenv=$(pyenv prefix 3.12 2>/dev/null || true)
  "${PYTHON:-${from_pyenv:+$from_pyenv/bin/}python3.12}" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
fi
install=("$venv/bin/uv" pip install --quiet --python "$venv")
# These two ask for accelerator and cloud packages that a run on CPU does not need.
"${install[@]}" --no-deps maxtext==0.2.7 google-tunix==0.1.8
"${install[@]}" --editable ".[all]" pytest pytest-timeout hypothesis \
  jax==0.12.1 flax==0.12.12 aqtp==0.9.0 qwix==0.1.10 tokamax==0.0.18 pathwaysutils==0.1.14 \
  drjax==0.2.1 transformers==5.27.1 ml-collections omegaconf pillow sympy tiktoken \
  google-metrax einops tenacity perfetto python-dotenv pylatexenc sqlalchemy

export DECOUPLE_GCLOUD=TRUE JAX_PLATFORMS=cpu HF_HUB_OFFLINE=1
# The quick tests cover the other files of tests/maxtext.
exec "$venv/bin/python" -m pytest tests/maxtext/test_installed.py tests/maxtext/test_trainer.py \
  --verbose --timeout 1800 "$@"
