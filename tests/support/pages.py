"""Read the manual's pages, as a Markdown renderer does."""

import re
from dataclasses import dataclass

from helpers import ROOT
from markdown_it import MarkdownIt

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    lead: str  # the paragraph before it


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    found, lead = [], ""
    for token in tokens(page):
        if token.type == "inline":
            lead = " ".join(token.content.split())
        elif token.type == "fence":
            found.append(Block(token.info, token.content, lead))
            lead = ""
    return found


def headings(page):
    """As they are written, with any backticks."""
    parsed = tokens(page)
    return [parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open"]


def anchors(page):
    """GitHub's rule: lower case, no punctuation, hyphens for spaces, and a number after each repeat."""
    found = set()
    for heading in headings(page):
        anchor = plain = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{plain}-{repeats}"
        found.add(anchor)
    return found


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    return [child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")]
