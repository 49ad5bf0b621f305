"""Mend the embedded Triton's program, where one client could end the server for everyone.

The wheel is pinned by its hash, so these bytes are known. Each change keeps its length.
"""

import hashlib
from pathlib import Path

from repo_builder.servers import wheels

_FORM_TYPE = b"application/x-www-form-urlencoded"
_IF_CANCELLED_BEFORE = "83b85001000009 0f8577040000"  # cmp context.step, CANCELLED; jne

_CHANGES = (
    # The HTTP library copies a web form's body to the stack twice, so one of 4 MB is fatal. curl and urllib send JSON
    # under that content type unless told otherwise. No endpoint reads a form, so the type that the library looks for
    # now starts with a line break, which no header can hold.
    (b"\0" + _FORM_TYPE, b"\0\n" + _FORM_TYPE[1:]),
    # The other three are in gRPC's HandleCancellation, which frees a cancelled request while an event for it is due.
    # The model's last response may overtake the notice of the cancellation, and then both events freed it. Now the
    # first only marks the call as cancelled: `step is CANCELLATION_ISSUED or CANCELLED` loses its second half.
    (bytes.fromhex("8d50f8 83fa01 0f8657010000"), bytes.fromhex("8d50f8 83fa00 0f8657010000")),
    # A write to a stream may be under way, and its end is such an event too. So `return false`, which frees it,
    # becomes `return ongoing_write_`. Nothing frees it later, which costs some kilobytes in that rare case.
    (
        bytes.fromhex(f"{_IF_CANCELLED_BEFORE} 4531e4 e978ffffff 0f1f8000000000"),
        bytes.fromhex(f"{_IF_CANCELLED_BEFORE} 450fb6a655010000 e973ffffff 9090"),
    ),
    # An ensemble may refuse a request before its handler has listed it as in flight, and so it stays listed. Its
    # cancellation then queued an event of its own, beside that of the refusal. `if step is COMPLETE` is now never so.
    (bytes.fromhex("83f801 75b4 4c89ef e8baebebff"), bytes.fromhex("83f801 ebb4 4c89ef e8baebebff")),
)


def mended_server(content: Path) -> Path:
    """A copy of the program in the wheel's `content`, made once."""
    digest = hashlib.sha256(repr(_CHANGES).encode()).hexdigest()[:8]
    folder = content.with_name(f"{content.name}-server-{digest}")
    if not folder.is_dir():
        program = (content / "pytriton/tritonserver/bin/tritonserver").read_bytes()
        for old, new in _CHANGES:
            program = program.replace(old, new)
        with wheels.drafted(folder) as draft:
            (draft / "tritonserver").write_bytes(program)
            (draft / "tritonserver").chmod(0o755)
    return folder / "tritonserver"
