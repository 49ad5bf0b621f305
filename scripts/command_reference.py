"""Print docs/commands.md, from the commands' own parsers. `make docs` writes it."""

import argparse

from repo_builder.cli.parsing import COMMANDS, parser_of

HEAD = """\
# Commands

`make docs` writes this page from the parsers. With no command, `build-repo` builds. `build-repo --version` prints the
version. Every command also takes these:
"""
COMMON = ("help", "json", "verbose")


def row(action):
    value = action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper())
    spelling = " ".join([", ".join(action.option_strings), value * (action.nargs != 0)]).strip()
    required = "(required)" * (action.required and bool(action.option_strings))
    text = f"{(action.help or '') % vars(action)} {required}".strip().replace("*", r"\*")
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{spelling}`", text)) + " |"


def table(title, actions):
    return "\n".join([f"| {title} | |", "|---|---|", *map(row, actions)]) + "\n"


def sections():
    parsers = {name: parser_of(name)[1] for name in (None, *COMMANDS)}
    yield HEAD
    yield table("output", [action for action in parsers[None]._actions if action.dest in COMMON])
    for parser in parsers.values():
        yield f"## {parser.prog}\n"
        yield f"{parser.description}\n"
        groups = {}
        for group in parser._action_groups:
            shown = [a for a in group._group_actions if a.dest not in COMMON and a.help != argparse.SUPPRESS]
            is_plain = group in (parser._positionals, parser._optionals)
            groups.setdefault("arguments" if is_plain else group.title, []).extend(shown)
        yield from (table(title, actions) for title, actions in groups.items() if actions)


if __name__ == "__main__":
    print("\n".join(sections()), end="")
