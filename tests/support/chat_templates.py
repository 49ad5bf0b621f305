"""Short chat templates, which write tool calls in the ways that the well-known families do."""


def _template(calls):
    return (
        "{% if tools %}[tools]{% for tool in tools %} {{ tool.function.name }}{% endfor %}{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}.\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def _each(call):
    return "{% for c in m.tool_calls %}" + call + "{% endfor %}"


_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
HERMES = _template(_each(f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}\n</tool_call>'))
LLAMA = _template(_each(f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}'))
# It starts with a special token, which decoding leaves out.
MISTRAL = _template(
    "<|startoflm|>[" + _each(f'{{"name": "{_NAME}", "arguments": {_ARGUMENTS}, "id": "{{{{ c.id }}}}"}}') + "]"
)
XML = _template(_each(f"<function={_NAME}>{{{{ c.function.arguments.values() | join }}}}</function>"))
