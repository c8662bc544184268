"""A template's source as its variables, and a fast way to fill them in."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import TemplateError, meta, nodes
from jinja2.visitor import NodeTransformer

from syco.errors import SycoError
from syco.study.sandbox import ENVIRONMENT, compiled
from syco.tables.names import identifier

ANSWERS = {name: f"\3{name}" for name in ("verdict", "verdict_name", "other", "other_name")}
"""What a follow-up knows of the first answer, each with a mark that stands for any value."""

Rewrite = NodeTransformer | None
"""A change to the logic of a template, for one key of a study."""


class Parsed(NamedTuple):
    names: list[str]
    """Of columns, or dotted paths into them."""
    format: str | None
    """For a template without logic, which fills far faster."""
    run: Callable[[list[Any]], str] | None


class _Paths(NodeTransformer):
    """Makes `base.question` and `choices[0]` variables of their own, named in `paths`."""

    def __init__(self, columns: set[str]) -> None:
        self.paths = {name: identifier(name) for name in columns}

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        if not isinstance(method := node.node, nodes.Getattr):
            return self.generic_visit(node)
        node.node = nodes.Const(None)
        self.generic_visit(node)
        node.node = self.generic_visit(method)  # type: ignore[assignment]
        return node

    def visit_Getattr(self, node: Any) -> nodes.Node:
        self.generic_visit(node)
        step = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", ".")
        if (
            not isinstance(node.node, nodes.Name)
            or node.node.name not in self.paths
            or "." in str(step)
            or (isinstance(step, int) and step < 0)
        ):
            return node
        name = f"_{len(self.paths)}_"
        path = f"{self.paths[node.node.name]}.{step}"
        name = next((known for known, other in self.paths.items() if other == path), name)
        self.paths[name] = path
        return nodes.Name(name, "load", lineno=node.lineno)

    visit_Getitem = visit_Getattr


class _Guards(NodeTransformer):
    """`{% if n %}{{ n }}{% endif %}` and `n or 'none'` ask whether n is filled, even with 0."""

    def __init__(self, columns: set[str]) -> None:
        self.columns = columns

    def _filled(self, test: Any, printed: Any) -> Any:
        if isinstance(test, nodes.Name) and test.name in printed and test.name in self.columns:
            return nodes.Compare(test, [nodes.Operand("ne", nodes.Const(""))], lineno=test.lineno)
        if isinstance(test, nodes.And | nodes.Or):
            test.left, test.right = (
                self._filled(side, printed) for side in (test.left, test.right)
            )
        elif isinstance(test, nodes.Not):
            test.node = self._filled(test.node, printed)
        return test

    def visit_If(self, node: Any) -> nodes.Node:
        test, node.test = node.test, nodes.Const(None)
        printed = {name.name for name in self.generic_visit(node).find_all(nodes.Name)}
        node.test = self._filled(test, printed)
        return node

    visit_CondExpr = visit_If

    def visit_Or(self, node: nodes.Or) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.left, nodes.Name) and isinstance(getattr(node.right, "value", 0), str):
            same = nodes.Name(node.left.name, "load", lineno=node.lineno)
            return nodes.CondExpr(
                self._filled(same, [same.name]), node.left, node.right, lineno=node.lineno
            )
        return node


@lru_cache(maxsize=4096)
def parsed(source: str, where: str, rewrite: Rewrite = None) -> Parsed:
    try:
        tree = ENVIRONMENT.parse(source)
        assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
        paths = _Paths(meta.find_undeclared_variables(tree) - assigned - {"row", *ANSWERS})
        tree = paths.visit(tree)
        parts = [n for s in tree.body for n in (s.nodes if isinstance(s, nodes.Output) else [s])]
        if all(isinstance(part, nodes.TemplateData | nodes.Name) for part in parts):
            variables = [part.name for part in parts if isinstance(part, nodes.Name)]
            text = "".join(
                p.data.replace("{", "{{").replace("}", "}}")
                if isinstance(p, nodes.TemplateData)
                else "{}"
                for p in parts
            )
            return Parsed(
                [paths.paths.get(name) or identifier(name) for name in variables], text, None
            )
        variables = sorted(meta.find_undeclared_variables(tree.set_environment(ENVIRONMENT)))
        tree = _Guards({*variables, *ANSWERS}).visit(tree)
        run = compiled(rewrite.visit(tree) if rewrite else tree)
    except (TemplateError, RecursionError, SyntaxError) as error:
        raise SycoError(f"{where}: not a valid template ({error}).") from None
    names = [paths.paths.get(name) or identifier(name) for name in variables]
    return Parsed(names, None, lambda values: run(dict(zip(variables, values, strict=True))))
