"""The package uses none of the idioms that make a reader stop and decode a line. CONTRIBUTING.md lists them."""

import ast

import pytest
from helpers import ROOT

pytestmark = pytest.mark.unit
PREDICATES = {"all", "any", "bool", "callable", "hasattr", "isinstance"}
BOOLEAN_PREFIXES = ("is_", "has_")


def is_boolean(node):
    """As far as the syntax tells: a comparison, a negation, a predicate's answer, or a name such as `is_large`."""
    match node:
        case ast.Compare() | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.BoolOp(values=values):
            return all(is_boolean(value) for value in values)
        case ast.Call(func=ast.Name(id=name)):
            return name in PREDICATES
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name.startswith(BOOLEAN_PREFIXES)
    return False


def trick_in(node):
    """The name of the idiom that this node is, or None."""
    match node:
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult()) if is_boolean(node.left) or is_boolean(node.right):
            return "arithmetic on a boolean"
        case ast.AugAssign(op=ast.Add() | ast.Sub() | ast.Mult()) if is_boolean(node.value):
            return "arithmetic on a boolean"
        case ast.Subscript(value=ast.Tuple() | ast.List()) if is_boolean(node.slice):  # an array's mask is no trick
            return "indexing by a boolean"
        case ast.Slice() if is_boolean(node.lower) or is_boolean(node.upper):
            return "indexing by a boolean"
        case ast.Expr(value=ast.IfExp() | ast.BoolOp() | ast.ListComp()):
            return "an expression as a statement"
        case ast.For(iter=ast.IfExp()) | ast.comprehension(iter=ast.IfExp()):
            return "a condition in a loop's header"
        case ast.IfExp(body=ast.IfExp()) | ast.IfExp(orelse=ast.IfExp()) | ast.IfExp(test=ast.IfExp()):
            return "a nested conditional expression"
    return None


def tricks_in(source):
    """The line and name of each."""
    tricks = []
    for node in ast.walk(ast.parse(source)):
        if trick := trick_in(node):
            located = node.iter if isinstance(node, ast.comprehension) else node
            tricks.append((located.lineno, trick))
    return tricks


@pytest.mark.parametrize(
    ("source", "trick"),
    [
        ("names = ['bf16'] * (capability >= 8)", "arithmetic on a boolean"),
        ("words = ['--cache'] * any(caches)", "arithmetic on a boolean"),
        ("rank = len(shape) - spec.is_batched", "arithmetic on a boolean"),
        ("failures += not passed", "arithmetic on a boolean"),
        ("word = ('row', 'rows')[count > 1]", "indexing by a boolean"),
        ("shown = skipped[:is_asked]", "indexing by a boolean"),
        ("remove_tree(path) if path.is_dir() else path.unlink()", "an expression as a statement"),
        ("server and server.stop()", "an expression as a statement"),
        ("[print(name) for name in names]", "an expression as a statement"),
        ("for name in names if server else (): unload(name)", "a condition in a loop's header"),
        ("sizes = [size for size in (small if quick else large)]", "a condition in a loop's header"),
        ("sign = 1 if x > 0 else -1 if x < 0 else 0", "a nested conditional expression"),
    ],
)
def test_each_trick_is_seen(source, trick):
    assert tricks_in(f"\n{source}") == [(2, trick)]


@pytest.mark.parametrize(
    "source",
    [
        "word = 'row' if count == 1 else 'rows'",
        "positive = values[values > 0]",
        "size = (stated or default) * 2",
        "names = [name for name in names if name]",
    ],
)
def test_plain_code_is_let_through(source):
    assert tricks_in(source) == []


def test_the_package_has_none():
    tricks = []
    for path in sorted((ROOT / "repo_builder").rglob("*.py")):
        for line, trick in tricks_in(path.read_text()):
            tricks.append(f"{path.relative_to(ROOT)}:{line}: {trick}")
    assert not tricks, "\n".join(["Write these with `if` statements:", *tricks])
