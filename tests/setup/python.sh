#!/usr/bin/env bash
# A Python of another version than the tests run on, to load their pre- and post-processing as a server would.
set -euo pipefail
prefix="${XDG_CACHE_HOME:-$HOME/.cache}/build-repo-tests/python"
ours="$(dirname "$0")/../../.venv/bin/python"
if test -f "$prefix/ready"; then exit; fi
if ! command -v micromamba >/dev/null; then
    echo "No micromamba to install a second Python with, so stages will not be loaded by one." >&2
    exit
fi
version=$("$ours" -c 'import sys; print("3.11" if sys.version_info[1] > 11 else "3.12")')
micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "python=$version" pip
# shellcheck disable=SC2046
"$prefix/bin/python" -m pip install --quiet $("$ours" -m pip freeze | grep -iE '^(numpy|cloudpickle)==')
touch "$prefix/ready"
