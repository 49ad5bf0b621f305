#!/usr/bin/env bash
# Kubernetes' API server and its database, which validate the manifests in the tests.
set -euo pipefail
prefix="${XDG_CACHE_HOME:-$HOME/.cache}/build-repo-tests/kubernetes"
if test -x "$prefix/bin/kube-apiserver" && test -x "$prefix/bin/etcd"; then exit; fi
if ! command -v micromamba >/dev/null; then
    echo "No micromamba to install kube-apiserver with, so manifests will not be validated on it." >&2
    exit
fi
micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge kubernetes-server etcd
