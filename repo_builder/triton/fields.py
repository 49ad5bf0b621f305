"""A config's fields as plain data, in which a field that was left out differs from one set to zero."""

import difflib
import functools
import re
from collections.abc import Sequence

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory, text_format
from google.protobuf.message import Message
from tritonclient.grpc import model_config_pb2
from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder.domain.graph import Fields as Fields
from repo_builder.errors import UsageError, brief
from repo_builder.triton import config_text


@functools.cache
def _remembering() -> type[Message]:
    """Triton's ModelConfig under protobuf's older rules, by which a message knows which fields it was given."""
    file = descriptor_pb2.FileDescriptorProto.FromString(model_config_pb2.DESCRIPTOR.serialized_pb)
    file.syntax = "proto2"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("inference.ModelConfig"))


def of(config: ModelConfig) -> Fields:
    return json_format.MessageToDict(config, preserving_proto_field_name=True)


def message(fields: Fields) -> ModelConfig:
    return json_format.ParseDict(fields, ModelConfig())


def from_text(text: str | bytes, where: object) -> Fields:
    """Give a file's bytes, since Triton takes comments and strings in any encoding."""
    respelled = config_text.respelled(text.encode() if isinstance(text, str) else text)
    try:
        # Only under today's rules may a field that was set to zero be set again.
        text_format.Parse(respelled, ModelConfig())
        return of(text_format.Merge(respelled, _remembering()()))
    except (text_format.ParseError, RecursionError) as error:
        raise _refusal(where, error) from None


def checked(fields: Fields, where: object) -> Fields:
    try:
        return of(json_format.ParseDict(dict(fields), _remembering()()))
    except (json_format.ParseError, TypeError) as error:
        raise _refusal(where, error) from None


def _refusal(where: object, error: Exception) -> UsageError:
    unknown = re.search(r'Message type "([\w.]+)" has no field named "(.*?)"', str(error))
    if not unknown:
        return UsageError(f"{where} is not a Triton config: {brief(str(error), 250).rstrip('.')}. Mend that field.")
    message_type, name = unknown.groups()
    names = _remembering().DESCRIPTOR.file.pool.FindMessageTypeByName(message_type).fields_by_name
    (nearest,) = difflib.get_close_matches(name.lower(), list(names), n=1, cutoff=0) or ["nothing"]
    block = message_type.removeprefix("inference.")
    return UsageError(f"{where}: Triton's {block} has no field {brief(name, 60)}. Did you mean {nearest}?")


def merged(base: Fields, over: Fields) -> Fields:
    """Tables merge deeply, and tensors by name. Any other list is replaced, as is a version policy."""
    fields = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(fields.get(key), dict) and key != "version_policy":
            fields[key] = merged(fields[key], value)
        elif key in ("input", "output") and isinstance(value, list):
            fields[key] = _merged_by_name(fields.get(key, ()), value)
        else:
            fields[key] = value
    return fields


def _merged_by_name(base: Sequence[Fields], over: Sequence[Fields]) -> list[Fields]:
    tensors = {tensor.get("name"): tensor for tensor in base}
    changed = {tensor.get("name"): merged(tensors.get(tensor.get("name"), {}), tensor) for tensor in over}
    return list((tensors | changed).values())
