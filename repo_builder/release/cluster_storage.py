"""A published repository's address, as a Deployment's Triton or KServe reads it."""

import re

from repo_builder.errors import UsageError
from repo_builder.release.address import AZURE_HOST, Address, parse_address

DNS_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"


def address_for(kind: str, storage_uri: str, *, has_account: bool) -> tuple[str, str | None, list[str]]:
    """The repository's address as this kind reads it, the volume claim that it is on, and what else to set up."""
    uri = storage_uri.rstrip("/")
    kserve = kind == "kserve"
    if not re.fullmatch(r"[ -~]+", uri):
        raise UsageError("--storage-uri must be printable ASCII. Rename the folder.")
    if match := re.fullmatch(rf"pvc://(?P<claim>{DNS_NAME})(?P<path>/[^@?]*)?", uri):
        if kserve:
            return uri, None, []
        return f"/models{match['path'] or ''}", match["claim"], []
    if "://" not in uri:
        raise UsageError(
            "pods cannot read a local folder. Pass --storage-uri with s3://, gs://, as:// or pvc://CLAIM/PATH."
        )
    address = parse_address(uri)
    if kserve:
        prefix, notes = _for_kserve(address)
        return prefix, None, notes
    if address.account and has_account:
        note = "The pod signs in to Azure by its identity. An image too old for that needs AZURE_STORAGE_KEY."
        return uri, None, [note]
    return uri, None, []


def _for_kserve(address: Address) -> tuple[str, list[str]]:
    """KServe fetches all that starts with the address. Without a last slash, `prod` would bring `prod-old` too."""
    is_folder = "/" in address.path
    if address.account:
        notes = ["KServe reads the key from AZURE_STORAGE_ACCESS_KEY, where Triton has AZURE_STORAGE_KEY."]
        if is_folder:
            notes.append(
                f"On Azure, KServe fetches every folder whose name starts as {address.path} does. Keep no other such "
                "folder beside it."
            )
        return f"https://{address.account}{AZURE_HOST}/{address.path}/", notes
    if address.scheme == "gs" and not is_folder:
        raise UsageError("KServe finds nothing in a whole bucket of Google's store. Publish to a folder within it.")
    notes = []
    if address.endpoint:
        notes.append(f"KServe takes the S3 endpoint, {address.endpoint}, from the secret of the pod's service account.")
    return f"{address.scheme}://{address.path}/", notes
