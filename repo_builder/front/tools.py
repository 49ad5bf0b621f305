"""What a chat's `tools` and `tool_choice` ask of the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pydantic import Field

from repo_builder.front import bodies
from repo_builder.front.bodies import Fields, Json
from repo_builder.front.refusals import bad_field
from repo_builder.front.tool_calls import ForcedCall, NoCalls, Reader, WrittenCalls


class Function(Fields):
    name: str = Field(pattern=r"^[\w.-]{1,64}$")
    description: str | None = None
    parameters: Json = Field({"type": "object", "properties": {}, "additionalProperties": False})
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class Name(Fields):
    name: str


class NamedChoice(Fields):
    type: Literal["function"]
    function: Name


Choice = Literal["none", "auto", "required"] | NamedChoice


@dataclass(frozen=True)
class ToolUse:
    shown: Sequence[Json] = ()  # to the chat template, as the client wrote them
    schema: Json | None = None  # that the answer is held to, where it must be a call
    new_reader: Callable[[], Reader] = NoCalls


def use_of(tools: Sequence[Json], choice: Choice, chat: Mapping[str, Any]) -> ToolUse:
    """`chat` is what the build has noted of the model's template."""
    functions = [bodies.checked(tool, Tool, f"tools[{number}]").function for number, tool in enumerate(tools)]
    if choice == "none" or (choice == "auto" and not tools):
        return ToolUse()
    if not tools:
        raise bad_field("tool_choice", "needs tools.")
    if not chat["takes_tools"]:
        raise bad_field("tools", "have no place in this model's chat template. Leave them out.")
    if isinstance(choice, NamedChoice):
        name = choice.function.name
        schemas = {function.name: function.parameters for function in functions}
        if name not in schemas:
            raise bad_field("tool_choice", f"names {name!r:.80}, which is not among the tools.")
        return ToolUse(tools, {"type": "object", **schemas[name]}, partial(ForcedCall, name))
    if choice == "required":
        return ToolUse(tools, {"anyOf": list(map(_schema_of_a_call, functions))}, partial(ForcedCall, None))
    if not chat["tool_call"]:
        raise bad_field(
            "tool_choice", "cannot be auto, since this model's calls are not JSON. Name a tool, or require one."
        )
    for number, function in enumerate(functions):
        if function.strict:
            problem = "holds only where tool_choice names a tool, or requires one. Leave it out."
            raise bad_field(f"tools[{number}].function.strict", problem)
    return ToolUse(tools, None, partial(WrittenCalls, chat["tool_call"], [function.name for function in functions]))


def _schema_of_a_call(function: Function) -> Json:
    """With an $id, the references within the arguments' schema still lead to its own definitions."""
    arguments = {"$id": f"urn:tool:{function.name}", "type": "object", **function.parameters}
    properties = {"name": {"const": function.name}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
