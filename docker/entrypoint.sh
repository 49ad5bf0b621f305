#!/bin/sh
# Build as the owner of the project's folder, or under a rootful engine all that is written there would belong to root.
as_owner='
import os, sys, tempfile
owner = os.stat(".")
if os.getuid() == 0 != owner.st_uid:
    os.setgid(owner.st_gid)
    os.setgroups([group for group in os.getgroups() if group])
    os.setuid(owner.st_uid)
if os.getuid() and not os.access(os.environ.get("HOME", "/"), os.W_OK):
    os.environ.update(HOME=tempfile.mkdtemp(), USER="builder")  # torch wants a name, and the image knows none for this id
os.execvp("build-repo", ["build-repo", *sys.argv[1:]])
'
# NVIDIA's entry point sets up CUDA's compatibility libraries. Its banner goes to standard error, to keep --json clean.
if [ -x /opt/nvidia/nvidia_entrypoint.sh ]; then
    exec /opt/nvidia/nvidia_entrypoint.sh sh -c 'exec python3 -I -c "$@" >&3 3>&-' sh "$as_owner" "$@" 3>&1 >&2
fi
exec python3 -I -c "$as_owner" "$@"
