"""The user's modules as a server gets them: without the code that only makes samples, which may spell them out."""

import ast
from collections.abc import Iterable, Mapping

_LOADERS = {"get_dataloader", "get_dataloader_fn"}
Definition = ast.FunctionDef | ast.Assign | ast.AnnAssign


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

    emptied = dict(sources)
    for module, tree in trees.items():
        unwanted = [node for node in tree.body if isinstance(node, Definition) and _defines(node) & only_for_samples]
        unwanted = [node for node in unwanted if _defines(node) <= only_for_samples]
        if unwanted:
            for node in unwanted:
                _empty(node)
            tree.body = [statement for statement in tree.body if not _is_main_block(statement)]
            emptied[module] = ast.unparse(tree).encode() + b"\n"
    return emptied


def _defines(statement: ast.stmt) -> set[str]:
    """None, unless it is a function or a plain assignment."""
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


def _empty(node: Definition) -> None:
    if isinstance(node, ast.FunctionDef):
        node.body, node.decorator_list, node.returns = [ast.Pass()], [], None
        node.args = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
    else:
        node.value = ast.Constant(None)
