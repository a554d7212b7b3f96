#!/usr/bin/env bash
# Installs what `make dist` built, outside the checkout, and runs the offline example on the device.
# Usage: tests/check_dist.sh PYTHON...   Each takes the wheel if there is one for it, else the sdist.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$root/examples/filter_bank.py" "$work"
mkdir "$work/checkout"
tar --extract --file "$root"/dist/*.tar.gz --directory "$work/checkout" --strip-components=1

for python in "$@"; do
    rm -rf "$work/venv"
    "$python" -m venv "$work/venv"
    tag=$("$python" -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
    package=$(compgen -G "$root/dist/*-$tag-*.whl" || compgen -G "$root/dist/*.tar.gz")
    echo "$tag: $(basename "$package")"
    "$work/venv/bin/pip" install --quiet "$package"
    export DNNLPY_DEVICE=cpu DNNLPY_CACHE_DIR="$work/cache-$tag"
    (cd "$work" && venv/bin/dnnlpy devices && venv/bin/python filter_bank.py)
    # A checkout that was never built shadows the installed package, and must still work.
    (cd "$work/checkout" && ../venv/bin/python -m dnnlpy check --conv mb1ic8ih5oc8kh3ph1)
    test -f "$work"/venv/lib/python3*/site-packages/dnnlpy/py.typed
done
