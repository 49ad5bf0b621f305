#!/usr/bin/env bash
# KServe's SDK, whose classes are generated from its API schema. The tests only read them, so nothing is installed.
set -euo pipefail
folder="${XDG_CACHE_HOME:-$HOME/.cache}/build-repo-tests/kserve"
test -f "$folder/kserve-0.21.0-py3-none-any.whl" && exit
"$(dirname "$0")/../../.venv/bin/python" -m pip download --quiet --no-deps --ignore-requires-python --dest "$folder" kserve==0.21.0
