# Source this. It goes to the repository's root, installs grainmix with every extra into .venv
# unless that is up to date, and puts it on PATH. GRAINMIX_VENV names a ready one to use instead.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv="${GRAINMIX_VENV:-$PWD/.venv}"
if [ -z "${GRAINMIX_VENV:-}" ] && ! cmp -s pyproject.toml "$venv/installed.toml"; then
  echo "Installing into $venv"
  "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
  "$venv/bin/uv" pip install --quiet --python "$venv" --editable ".[dev]"
  cp pyproject.toml "$venv/installed.toml"
fi
export PATH="$venv/bin:$PATH"
unset PYTHONDONTWRITEBYTECODE  # the tests start hundreds of interpreters, which would each compile JAX
