#!/usr/bin/env bash
# Installs what `make dist` built, outside the checkout, and runs the offline example on the device.
# Usage: tests/check_dist.sh PYTHON...   Each takes the wheel if there is one for it, else the sdist.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$root/examples/filter_bank.py" "$work"

for python in "$@"; do
    rm -rf "$work/venv"
    "$python" -m venv "$work/venv"
    tag=$("$python" -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
    package=$(compgen -G "$root/dist/*-$tag-*.whl" || compgen -G "$root/dist/*.tar.gz")
    echo "$tag: $(basename "$package")"
    "$work/venv/bin/pip" install --quiet "$package"
    export DNNLPY_DEVICE=cpu DNNLPY_CACHE_DIR="$work/cache-$tag"
    (cd "$work" && venv/bin/dnnlpy devices && venv/bin/python filter_bank.py)
    test -f "$work"/venv/lib/python3*/site-packages/dnnlpy/py.typed
done
