#!/usr/bin/env bash
# SeaweedFS, the S3 server that the storage tests publish to.
set -euo pipefail
prefix="${XDG_CACHE_HOME:-$HOME/.cache}/build-repo-tests/seaweedfs"
if command -v weed >/dev/null || test -x "$prefix/bin/weed"; then exit; fi
if ! command -v micromamba >/dev/null; then
    echo "No micromamba to install SeaweedFS with, so the S3 tests will be skipped." >&2
    exit
fi
micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge seaweedfs
