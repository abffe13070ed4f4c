"""The API reference, from the signatures and docstrings of the names in each `__all__`."""

import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import energy_models


def public_names(module: ModuleType = energy_models, prefix: str = "em") -> Iterator[tuple[str, Any]]:
    """Each public name as users write it, with its value. A module's own names come before its submodules'."""
    values = {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    yield from ((name, value) for name, value in values.items() if not isinstance(value, ModuleType))
    for name, value in values.items():
        if isinstance(value, ModuleType):
            yield from public_names(value, name)


def _ours(kind: type) -> list[type]:
    return [parent for parent in reversed(kind.__mro__) if parent.__module__.startswith("energy_models")]


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name == "__call__"


def members(kind: type) -> dict[str, Any]:
    """The public methods, properties and declared fields that a class has from this library."""
    found: dict[str, Any] = {}
    for parent in _ours(kind):
        found |= {name: value for name, value in vars(parent).items() if _is_method(value)}
        found |= dict.fromkeys(inspect.get_annotations(parent))
    return {name: value for name, value in found.items() if _is_public(name)}


def _is_method(value: Any) -> bool:
    return isinstance(value, property | classmethod | staticmethod) or inspect.isfunction(getattr(value, "func", value))


def _parsed(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(value)))).body[0]


def _signature(name: str, node: ast.FunctionDef) -> str:
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    line = name + result.replace(" ->", ":") if is_property else f"{name}({ast.unparse(node.args)}){result}"
    return textwrap.fill(line, 116, subsequent_indent=" " * 8, break_long_words=False)


def _described(head: str, docstring: str | None) -> str:
    return head + (f"\n{textwrap.indent(inspect.cleandoc(docstring), '    ')}" if docstring else "")


def _declaration(node: ast.AnnAssign | ast.Assign) -> str:
    """With the default that `dataclasses.field` makes, in place of that call."""
    if isinstance(node.value, ast.Call) and ast.unparse(node.value.func).endswith("field"):
        given = {keyword.arg: keyword.value for keyword in node.value.keywords}
        factory = given.get("default_factory")
        made = factory.body if isinstance(factory, ast.Lambda) else factory and ast.Call(factory, [], [])
        node.value = made or given.get("default")
    return ast.unparse(node)


def _class(name: str, kind: type) -> list[str]:
    head, entries = name, {}
    is_task = name.startswith("em.tasks.")  # only their settings and `terms` are public
    for parent in _ours(kind):
        if is_task and parent is energy_models.Task:
            continue
        for node, after in itertools.pairwise([*_parsed(parent).body, None]):
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                head = _signature(name, node)
            elif isinstance(node, ast.FunctionDef) and _is_public(node.name) and (not is_task or node.name == "terms"):
                entries[node.name] = _described(_signature(f".{node.name}", node), ast.get_docstring(node))
            elif isinstance(node, ast.AnnAssign | ast.Assign) and _is_public(field := ast.unparse(node).split()[0]):
                note = getattr(getattr(after, "value", None), "value", None) if isinstance(after, ast.Expr) else None
                if isinstance(node, ast.AnnAssign) or not dataclasses.is_dataclass(kind):
                    entries[field] = _described(f".{_declaration(node)}", note)
    return [_described(head, ast.get_docstring(_parsed(kind))), *entries.values()]


def page() -> str:
    """The whole of api.md."""
    parts = [
        "# API reference",
        "`make docs` writes this page from the docstrings. With `import energy_models as em`, these are the public "
        "names, and all that [stays compatible](../CONTRIBUTING.md#two-promises).",
    ]
    for module, names in itertools.groupby(public_names(), lambda entry: entry[0].rpartition(".")[0]):
        parts.append(f"## {module}")
        for name, value in names:
            if isinstance(value, type):
                entries = _class(name, value)
            else:
                entries = [_described(_signature(name, _parsed(value)), inspect.getdoc(value))]
            parts += [f"### {name}", "```text\n" + "\n".join(entries) + "\n```"]
    return "\n\n".join(parts) + "\n"
