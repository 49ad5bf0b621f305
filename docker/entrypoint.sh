#!/bin/sh
# NVIDIA's entry point sets up CUDA's compatibility libraries. Its banner goes to standard error, to keep --json clean.
if [ -x /opt/nvidia/nvidia_entrypoint.sh ]; then
    exec /opt/nvidia/nvidia_entrypoint.sh sh -c 'exec build-repo "$@" >&3 3>&-' sh "$@" 3>&1 >&2
fi
exec build-repo "$@"
