# Source this, with the folder of an environment in $venv and what to install as arguments. It goes
# to the repository's root, and installs PyTorch, pytest and those packages there.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE  # or each process that the tests start compiles all its imports
export HF_HUB_DISABLE_TELEMETRY=1

if [ ! -x "$venv/bin/uv" ]; then
  echo "Installing into $venv"
  "${PYTHON:-python3}" -m venv "$venv"
  # PyTorch comes through pip, whose configuration may choose a build for this machine.
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0 uv
fi
"$venv/bin/uv" pip install --quiet --python "$venv" torch==2.13.0 pytest pytest-timeout hypothesis "$@"
