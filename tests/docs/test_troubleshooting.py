"""The troubleshooting page quotes the messages that the product really prints."""

import ast
import re

import pytest
from helpers import ROOT
from pages import tokens

pytestmark = pytest.mark.unit

GAP = "…"


def quoted_messages():
    """The code spans in the first cell of each row."""
    parsed = tokens(ROOT / "docs/troubleshooting.md")
    first_cells = [parsed[at + 2] for at, token in enumerate(parsed) if token.type == "tr_open"]
    return [span.content for cell in first_cells for span in cell.children if span.type == "code_inline"]


def strings_in(source):
    """Each string but the docstrings, with a gap for every value that is formatted into it."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else GAP for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


def is_quote_of(quote, strings):
    """Whether one string has all of the quote's words, in their order."""
    pattern = re.compile(".*".join(map(re.escape, quote.strip(GAP + " ").split(GAP))))
    return any(map(pattern.search, strings))


def test_only_the_real_words_count_as_a_quote():
    strings = list(strings_in('"""no such model"""\nraise Error(f"{path} is empty. " f"Add {count} rows.")'))
    assert is_quote_of("… is empty. Add … rows.", strings)
    assert not is_quote_of("… is empty. Add … columns.", strings)
    assert not is_quote_of("no such model", strings)


def test_every_quoted_message_is_in_the_source():
    files = (ROOT / "repo_builder").rglob("*.py")
    strings = {string for file in files for string in strings_in(file.read_text(encoding="utf-8"))}
    quotes = quoted_messages()
    assert len(quotes) > 50
    assert [quote for quote in quotes if not is_quote_of(quote, strings)] == []
