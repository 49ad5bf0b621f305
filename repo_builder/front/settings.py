"""Where the front listens, and whom it lets in. This needs no extra, so that `--help` can read it."""

import ipaddress
import os
import re
from dataclasses import dataclass, field

from repo_builder.errors import UsageError

KEY_VARIABLE = "BUILD_REPO_API_KEY"
DEFAULT_PORT = 9000
DEFAULT_BODY_BYTES = 32 << 20


def _key_in_the_environment() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()  # a secret that was made from a file often ends in a line break


@dataclass(frozen=True)
class FrontSettings:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT  # 0 takes a free one
    behind_gateway: bool = False
    max_body_bytes: int = DEFAULT_BODY_BYTES
    key: str = field(default_factory=_key_in_the_environment, repr=False)  # empty if none is demanded

    def __post_init__(self) -> None:
        if not re.fullmatch("[!-~]*", self.key):
            raise UsageError(f"{KEY_VARIABLE} cannot be sent in a header. Use ASCII, with no spaces.")
        if self.max_body_bytes < 1:
            raise UsageError("--max-body-bytes must be 1 or more.")
        if not self.key and not self.behind_gateway and not is_loopback(self.host):
            raise UsageError(
                f"on {self.host or 'every address'}, anyone could call the API. Put a key in {KEY_VARIABLE}, "
                "or pass --behind-gateway if a gateway checks the clients."
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
