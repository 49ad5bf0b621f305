#!/usr/bin/env bash
# Podman, for `make test-container`. The tests make their image from local files, and pull none.
set -euo pipefail

if command -v podman >/dev/null && command -v runc >/dev/null; then
    exit 0
fi
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "Install podman and runc to run the container tests." >&2
    exit 0
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
    podman runc containernetworking-plugins iptables slirp4netns fuse-overlayfs
