#!/usr/bin/env bash
# timm and torchvision, in a folder that only timm's tests put on their path. transformers behaves otherwise once it
# finds torchvision, and most users of the hf extra have none.
set -euo pipefail
prefix="${XDG_CACHE_HOME:-$HOME/.cache}/build-repo-tests/slow/timm"
python="$(dirname "$0")/../../../.venv/bin/python"
if test -f "$prefix/ready"; then exit; fi
# torch 2.N goes with torchvision 0.(N + 15).
minor=$("$python" -c 'from importlib.metadata import version; print(int(version("torch").split(".")[1]) + 15)')
"$python" -m pip install --quiet --no-deps --upgrade --target "$prefix" timm==1.0.32 "torchvision==0.$minor.*"
# PyPI's torchvision links its compiled operators to CUDA, so a CPU build of torch cannot load them. timm and the
# transforms use none of them. Only the module that describes their shapes fails to import, so this copy goes without.
if ! PYTHONPATH="$prefix" "$python" -c 'import torchvision' 2>/dev/null; then
    : >"$prefix/torchvision/_meta_registrations.py"
fi
PYTHONPATH="$prefix" "$python" -c 'import timm'
touch "$prefix/ready"
