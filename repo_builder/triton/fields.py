"""A config's fields as plain data, in which a field that was left out differs from one set to zero."""

import difflib
import functools
import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory, text_format
from tritonclient.grpc import model_config_pb2

from repo_builder.errors import UsageError, brief

Fields = dict[str, Any]


@functools.cache
def _remembering() -> Any:
    """Triton's ModelConfig under protobuf's older rules, by which a message knows which fields it was given."""
    file = descriptor_pb2.FileDescriptorProto.FromString(model_config_pb2.DESCRIPTOR.serialized_pb)
    file.syntax, pool = "proto2", descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("inference.ModelConfig"))


def of(config: Any) -> Fields:
    return json_format.MessageToDict(config, preserving_proto_field_name=True)


def message(fields: Mapping[str, Any]) -> Any:
    return json_format.ParseDict(dict(fields), model_config_pb2.ModelConfig())


def from_text(text: str, where: object) -> Fields:
    try:
        return of(text_format.Parse(text, _remembering()()))
    except (text_format.ParseError, RecursionError) as error:
        raise _refusal(where, error) from None


def checked(fields: Mapping[str, Any], where: object) -> Fields:
    try:
        return of(json_format.ParseDict(dict(fields), _remembering()()))
    except (json_format.ParseError, TypeError) as error:
        raise _refusal(where, error) from None


def _refusal(where: object, error: Exception) -> UsageError:
    if found := re.search(r'Message type "([\w.]+)" has no field named "(.*?)"', str(error)):
        known = _remembering().DESCRIPTOR.file.pool.FindMessageTypeByName(found[1]).fields_by_name
        (nearest,) = difflib.get_close_matches(found[2].lower(), list(known), 1, 0) or ["nothing"]
        kind = found[1].removeprefix("inference.")
        return UsageError(f"{where}: Triton's {kind} has no field {brief(found[2], 60)}. Did you mean {nearest}?")
    return UsageError(f"{where} is not a Triton config: {brief(str(error), 250).rstrip('.')}. Mend that field.")


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Fields:
    """Tables merge deeply, and tensors by name. Any other list is replaced, as is a version policy."""
    fields = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(fields.get(key), dict) and key != "version_policy":
            value = merged(fields[key], value)
        elif key in ("input", "output") and isinstance(value, list):
            named = {tensor.get("name"): tensor for tensor in fields.get(key, ())}
            value = list((named | {t.get("name"): merged(named.get(t.get("name"), {}), t) for t in value}).values())
        fields[key] = value
    return fields
