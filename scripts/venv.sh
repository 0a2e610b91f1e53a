# Sourced by the other scripts. `prepare NAME PIP_ARGS...` makes .venv if need be, and installs into it once.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python="$root/.venv/bin/python"

prepare() {
    local stamp="$root/.venv/.has-$1"
    shift
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    if [ ! -e "$stamp" ] || [ "$root/setup.py" -nt "$stamp" ] || [ "$root/requirements-dev.txt" -nt "$stamp" ]; then
        echo "Installing into $root/.venv" >&2
        (cd "$root" && "$python" -m pip install --quiet "$@")
        touch "$stamp"
    fi
}
