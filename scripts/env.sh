# Sourced by the other scripts. `ensure_environment [EXTRA]` sets $root and $python, and keeps
# .venv in step with pyproject.toml. It writes to stderr only.

ensure_environment() {
    root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd -P)
    python=$root/.venv/bin/python
    stamp=$root/.venv/installed-${1:-base}
    if [ -x "$python" ] && [ -f "$stamp" ] &&
        [ "$(cat "$stamp")" = "$(printf '%s\n' "$root" && cat "$root/pyproject.toml")" ]; then
        return
    fi

    for candidate in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$candidate" "$root/scripts/bootstrap.py" "${1:-base}" >&2 </dev/null || exit
            [ -x "$python" ] || python=$root/.venv/Scripts/python.exe # Git Bash on Windows.
            return
        fi
    done
    echo "error: entropy-sampler needs Python 3.11 or later. Install it, or set PYTHON to it." >&2
    exit 1
}
