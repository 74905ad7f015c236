"""Syntax trees as lists of tokens, with no layout, comments, docstrings or names of locals.

`ast.dump` would differ between versions of Python, which add fields. These leave out every field that is empty.
"""

import ast
from dataclasses import dataclass, field


@dataclass
class Tokens:
    """A dotted name is one token, in a tuple. So is a keyword argument, after the name of the function it is for."""

    items: list[str | tuple[str] | tuple[str, str]] = field(default_factory=list)
    bound: set[str] = field(default_factory=set)  # the names that the tree assigns, or has as parameters

    def add(self, node: object) -> None:
        items = self.items
        if type(node) is ast.Name:
            items.append((node.id,))
            if type(node.ctx) is ast.Store:
                self.bound.add(node.id)
        elif type(node) is ast.Constant:
            items.append(ascii(node.value))
        elif type(node) is list:
            for each in node:
                self.add(each)
            items.append("]")
        elif type(node) is ast.Attribute and (name := dotted_name(node)):
            items.append((name,))
        elif type(node) is ast.Call:
            items.append("Call")
            self.add([node.func, *node.args])
            for each in node.keywords:
                items.append((dotted_name(node.func) or "", each.arg or "**"))
                self.add(each.value)
            items.append("]")
        elif type(node) is ast.arg:
            self.bound.add(node.arg)
            items.append((node.arg,))
            self.add(node.annotation)
        elif not isinstance(node, ast.AST):
            items.append(ascii(node))
        elif not (type(node) is ast.Expr and type(node.value) is ast.Constant):
            items.append(type(node).__name__)
            for name in node._fields:
                if name not in ("ctx", "name") and (value := getattr(node, name)):
                    items.append(name)
                    self.add(value)
            items.append("]")


def tokens_of(node: ast.AST) -> Tokens:
    tokens = Tokens()
    tokens.add(node)
    return tokens


def dotted_name(node: ast.expr) -> str | None:
    if type(node) is ast.Attribute:
        return (owner := dotted_name(node.value)) and f"{owner}.{node.attr}"
    return node.id if type(node) is ast.Name else None
