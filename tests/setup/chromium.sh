#!/usr/bin/env bash
# Debian's Chromium, in which the tests open the report.
set -euo pipefail

command -v chromium >/dev/null && exit
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "Chromium is missing, so the report's browser tests will be skipped. Install it to run them." >&2
    exit
fi
export DEBIAN_FRONTEND=noninteractive
apt-get -qq -o DPkg::Lock::Timeout=600 update
apt-get -qq -o DPkg::Lock::Timeout=600 install --yes --no-install-recommends chromium fonts-liberation >/dev/null
