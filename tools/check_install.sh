#!/usr/bin/env bash
# Usage: tools/check_install.sh PYTHON
# Installs a wheel, and then the last commit by its git URL, and runs the demo of each outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$1" -m venv venv
pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
pip wheel --no-deps "$root"

for source in ./*.whl "git+file://$root"; do
    pip install "$source"
    NBTENSOR_CACHE_DIR=$work/kernels venv/bin/nbtensor demo
    pip uninstall --yes nbtensor
done
