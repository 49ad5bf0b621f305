"""How to get through to a protected Triton: TLS and auth headers. No message here repeats a header."""

import codecs
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from repo_builder.errors import UsageError


@dataclass(frozen=True)
class Access:
    tls: bool = False
    ca_cert: Path | None = None  # trusted in place of the system's authorities
    client_cert: Path | None = None
    client_key: Path | None = None  # if it is not in `client_cert`
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.client_key and not self.client_cert:
            raise UsageError("--client-key needs --client-cert.")
        if self.ca_cert or self.client_cert:
            self.context(ssl.create_default_context(ssl.Purpose.SERVER_AUTH))  # gRPC would only fail to connect

    @property
    def wants_tls(self) -> bool:
        return bool(self.tls or self.ca_cert or self.client_cert)

    def context(self, context: ssl.SSLContext) -> ssl.SSLContext:
        """Give a TLS context our certificates."""
        flags = "--ca-cert"
        try:
            if self.ca_cert:
                context.load_verify_locations(self.ca_cert)
            else:
                context.load_default_certs()
            flags = "--client-cert or --client-key"
            if self.client_cert:
                context.load_cert_chain(self.client_cert, self.client_key, password="")  # never prompt
        except OSError as error:
            raise UsageError(
                f"{flags} cannot be used: {error.strerror}. Pass PEM files, and a key that is not encrypted."
            ) from None
        return context

    def scrub(self, text: str) -> str:
        """A proxy may quote a refused request's headers, or only the token in one."""
        for value in self.headers.values():
            for secret in (value, *(word for word in value.split()[1:] if len(word) > 3)):
                text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
        return text


def parse_headers(given: Iterable[str]) -> dict[str, str]:
    """Each is `Name: value` or, as in curl, `@file` for a file with one of those on each line."""
    headers = {}
    for number, text in enumerate(given, 1):
        lines = {f"--header number {number}": text}
        if text.startswith("@"):
            lines = _lines(Path(text[1:]).expanduser())
        if not lines:
            raise UsageError(f"{text[1:]} holds no header. Write one on each line, as 'Name: value'.")
        for where, line in lines.items():
            match = re.fullmatch(r"([\w.-]+)[ \t]*:[ \t]*([!-~][ -~]*)", line.strip(), re.ASCII)
            if not match:
                raise UsageError(
                    f"{where} is not a header. Write it as 'Name: value', in ASCII, with the value filled in."
                )
            headers[match[1].lower()] = match[2]  # gRPC takes lower case only
    return headers


def _lines(path: Path) -> dict[str, str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the headers in {path}: {error.strerror}. Check the path.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes it
    lines = data.decode("utf-16" if wide else "utf-8-sig", errors="replace").splitlines()
    return {f"line {n} of {path}": line for n, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")}
