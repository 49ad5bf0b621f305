"""Keep a token or password that was passed to the model file out of all that a build writes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from repo_builder.options import BuildOptions

_NAME = re.compile(
    r"secret|passw|passphrase|credential|cookie|bearer|(^|_)(pwd|pat|auth|authorization)($|_)"
    r"|(api|access|private|account|licen[cs]e|signing|encryption|hf|openai)_?key|token$"
)
_TOKENISER = re.compile(r"(pad|eos|bos|unk|sep|cls|mask|stop|start|end|special|image|blank)_?token$")
_VALUE = re.compile(r"^(hf_|sk-|gh[pousr]_|glpat-)[\w-]{16}|://[^/\s]*:[^/\s]*@|[?&][\w-]*(sig|signature|token|key)=")
HIDDEN = "***"


def is_secret(name: str, value: object) -> bool:
    """By what it is called, or how it looks."""
    name = name.lower().replace("-", "_").strip("_")
    if not isinstance(value, (str, bytes)) or not value:
        return False
    named = (_NAME.search(name) and not _TOKENISER.search(name)) or (name.endswith("key") and len(value) >= 16)
    return bool(named or _VALUE.search(str(value).lower()))


def without_secrets(options: BuildOptions) -> BuildOptions:
    arguments = {name: HIDDEN if is_secret(name, value) else value for name, value in options.model_args.items()}
    return replace(options, model_argv=tuple(hide_in(options.model_argv)), model_args=arguments)


def hide_in(words: Iterable[str]) -> Iterator[str]:
    """On a command line."""
    name = ""
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            yield f"{name}={HIDDEN}" if equals and is_secret(name, value) else word
        else:
            yield HIDDEN if is_secret(name, word) else word
