# Sourced by the other scripts. `ensure_environment [EXTRA]` sets $root and $python, and keeps
# .venv in step with pyproject.toml. It writes to stderr only.

ensure_environment() {
    root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
    python=$root/.venv/bin/python
    stamp=$root/.venv/installed-${1:-base}
    wanted="$root $(cksum <"$root/pyproject.toml")"
    if [ -x "$python" ] && [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ]; then
        return
    fi

    for candidate in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$candidate" "$root/scripts/bootstrap.py" "$stamp" "$wanted" "$root${1:+[$1]}" >&2 </dev/null || exit
            return
        fi
    done
    echo "error: entropy-sampler needs Python 3.11 or later. Install it, or set PYTHON to it." >&2
    exit 1
}
