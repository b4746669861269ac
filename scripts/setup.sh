# Sourced by the other scripts: makes .venv if need be, installs the package with the extras in $1, and activates it.
# Further arguments are more packages.
# TORCH picks the build to install, for example TORCH=torch==2.11.0; VENV picks the folder.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV="${VENV:-.venv}"
[ -x "$VENV/bin/pip" ] || "${PYTHON:-python3}" -m venv "$VENV"
source "$VENV/bin/activate"
echo "Installing into $VENV ..." >&2
pip install --quiet --disable-pip-version-check "${TORCH:-torch}" --editable ".${1:+[$1]}" "${@:2}"
# pip leaves an editable package without bytecode. Where PYTHONDONTWRITEBYTECODE is set, each process would compile it.
python -m compileall -q inductor_mem
