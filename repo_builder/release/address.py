"""The address of a repository in an object store."""

import re
from dataclasses import dataclass

from repo_builder.errors import UsageError

STORES = {"s3": ("s3", "s3"), "gs": ("gs", "gcs"), "as": ("az", "azure")}  # Triton's scheme: fsspec's, our extra
AZURE_HOST = ".blob.core.windows.net"  # after the account's name; Triton takes an address with it or without


@dataclass(frozen=True)
class Address:
    """A repository's address in Triton's own notation, taken apart."""

    scheme: str
    path: str  # the bucket or container, and the folder in it
    endpoint: str | None = None  # of an S3 server other than Amazon's
    account: str | None = None  # on Azure


def parse_address(url: str) -> Address:
    if re.search("[@?]", url):  # addresses are logged, so this one is not even repeated
        raise UsageError("a storage address cannot hold a key or a query. Put credentials in the environment.")
    scheme, _, path = url.partition("://")
    scheme = scheme.lower()
    endpoint = account = None
    if scheme == "s3" and (match := re.fullmatch(r"(https?://)?([\w.-]+:[0-9]+)(?:/(.*))?", path)):
        endpoint = (match[1] or "http://") + match[2]
        path = match[3] or ""
    elif scheme == "as":
        host, _, path = path.partition("/")
        account = host.removesuffix(AZURE_HOST)
    parts = [part for part in path.split("/") if part]
    if scheme not in STORES or not parts or account == "" or {".", ".."} & set(parts) or re.search(r"[:*\[]", path):
        raise UsageError(
            f"{url!r} is not a storage address. Write s3://BUCKET/PATH, s3://[https://]HOST:PORT/BUCKET/PATH, "
            "gs://BUCKET/PATH or as://ACCOUNT/CONTAINER/PATH."
        )
    return Address(scheme, "/".join(parts), endpoint, account)
