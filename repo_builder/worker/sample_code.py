"""The user's modules as a server gets them: without the code that only makes samples, which may spell them out."""

import ast
from collections.abc import Iterable, Mapping

_LOADERS = {"get_dataloader", "get_dataloader_fn"}


def without_samples(sources: Mapping[str, bytes]) -> dict[str, bytes]:
    """Empty each top-level function and variable that the dataloader reaches and nothing else does.

    The names stay, so that imports of them still work. They are matched across all the modules, by spelling alone.
    """
    trees = {module: ast.parse(source) for module, source in sources.items()}
    statements = [statement for tree in trees.values() for statement in tree.body if not _is_main_block(statement)]
    definitions = [statement for statement in statements if _defines(statement)]
    for_samples = _reached(_LOADERS, definitions)
    others = [statement for statement in statements if not _defines(statement) or _defines(statement) - for_samples]
    only_for_samples = for_samples - _reached(_used_by(others), definitions)

    return {module: _emptied(sources[module], tree, only_for_samples) for module, tree in trees.items()}


def _emptied(source: bytes, tree: ast.Module, names: set[str]) -> bytes:
    """Every other line keeps its number, by which a stored function is found again."""
    unwanted = [node for node in tree.body if _defines(node) and _defines(node) <= names]
    if not unwanted:
        return source
    lines = source.splitlines(keepends=True)
    for node in [*unwanted, *filter(_is_main_block, tree.body)]:
        span = _lines_of(node)
        if any(other is not node and set(span) & set(_lines_of(other)) for other in tree.body):
            continue  # it shares a line
        lines[span.start : span.stop] = [b"\n"] * len(span)
        lines[span.start] = _stand_in(node).encode() + b"\n"
    return b"".join(lines)


def _lines_of(node: ast.stmt) -> range:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return range(first - 1, node.end_lineno or node.lineno)


def _stand_in(node: ast.stmt) -> str:
    if isinstance(node, ast.FunctionDef):
        return f"def {node.name}(): pass"
    if names := _defines(node):
        return " = ".join([*sorted(names), "None"])
    return ""


def _defines(statement: ast.stmt) -> set[str]:
    """The names that it binds, if it is a function or a plain assignment."""
    if isinstance(statement, ast.FunctionDef):
        return {statement.name}
    if isinstance(statement, ast.Assign) and all(isinstance(target, ast.Name) for target in statement.targets):
        return _used_by(statement.targets)
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
        return {statement.target.id}
    return set()


def _used_by(roots: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in (node for root in roots for node in ast.walk(root)):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.alias) and node.asname:
            names.add(node.name)
    return names


def _reached(start: set[str], definitions: list[ast.stmt]) -> set[str]:
    names = set(start)
    while more := _used_by(node for node in definitions if _defines(node) & names) - names:
        names |= more
    return names


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
