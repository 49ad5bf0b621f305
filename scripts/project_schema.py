"""Print the JSON Schema of build-repo.toml, from the options and Triton's protobuf. `make docs` writes it."""

import json

from tritonclient.grpc import model_config_pb2

from repo_builder.options import OPTIONS
from repo_builder.options.project import KEYS, NOT_FOR_PIPELINES

definitions = {}


def table(properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def named(schema):
    return {"type": "object", "additionalProperties": schema}


def of_message(message):
    name = message.full_name.removeprefix("inference.")
    if name not in definitions:
        definitions[name] = table({field.name: of_field(field) for field in message.fields})
    return {"$ref": f"#/definitions/{name}"}


def of_field(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return named(of_field(field.message_type.fields_by_name["value"]))
    plain = {field.CPPTYPE_STRING: "string", field.CPPTYPE_BOOL: "boolean"}
    plain |= {field.CPPTYPE_FLOAT: "number", field.CPPTYPE_DOUBLE: "number"}
    schema = {"type": plain.get(field.cpp_type, "integer")}
    if field.message_type:
        schema = of_message(field.message_type)
    elif field.enum_type:
        schema = {"enum": list(field.enum_type.values_by_name)}
    return {"type": "array", "items": schema} if field.is_repeated else schema


def of_key(name, key):
    schema = {"type": [key.kind, "integer"] if name in ("gpus", "label") else key.kind}
    if name in OPTIONS and "|" in (OPTIONS[name].metavar or ""):
        schema = {"enum": OPTIONS[name].metavar.split("|")}
    if name == "config":
        schema = {"anyOf": [of_message(model_config_pb2.ModelConfig.DESCRIPTOR), {"type": "string"}]}
    return {
        "description": key.help,
        **({"anyOf": [{"type": "array", "items": schema}, schema]} if key.many else schema),
    }


definitions["options"] = table({name: of_key(name, key) for name, key in KEYS.items()})
options = {"$ref": "#/definitions/options"}
definitions["names"] = named({"anyOf": [{"type": "string"}, {"$ref": "#/definitions/names"}]})
names = {"$ref": "#/definitions/names"}
step = {**table({"model": {"type": "string"}, "inputs": names, "outputs": names}), "required": ["model"]}
steps = {
    "description": "the models to join, with the pipeline's names for their tensors",
    "type": "array",
    "items": step,
}
shared = {name: {"$ref": f"#/definitions/options/properties/{name}"} for name in KEYS if name not in NOT_FOR_PIPELINES}
definitions["pipeline"] = table({"steps": steps, **shared})
sections = {"defaults": options, "models": named(options), "pipelines": named({"$ref": "#/definitions/pipeline"})}
head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "build-repo.toml"}
parts = [f"  {json.dumps(name)}: {json.dumps(schema)}" for name, schema in definitions.items()]
whole = json.dumps({**head, **table({**sections, "env": named(table(sections))})})
print(whole[:-1] + ', "definitions": {\n' + ",\n".join(parts) + "\n}}")
