"""A syntax tree as text, with no layout, comments or docstrings, and with its names taken out.

`ast.dump` is slow, and differs between versions of Python, which add fields. This leaves out every field that is empty.
"""

import ast
from dataclasses import dataclass


@dataclass(frozen=True)
class NormalForm:
    text: str  # with a $ for each variable
    names: list[str]  # a dotted name is one; a keyword argument is FUNCTION=KEYWORD
    bound: set[str]  # the names that the tree assigns, or has as parameters


def normal_form(root: ast.AST) -> NormalForm:
    words: list[str] = []
    names: list[str] = []
    bound: set[str] = set()

    def add(node: object) -> None:
        if type(node) is ast.Name:
            words.append("$")
            names.append(node.id)
            if type(node.ctx) is ast.Store:
                bound.add(node.id)
        elif type(node) is ast.BinOp:  # the commonest, and so spared the loop below
            words.append(type(node.op).__name__)
            add(node.left)
            add(node.right)
        elif type(node) is ast.Constant:
            words.append(ascii(node.value))
        elif type(node) is list:
            for each in node:
                add(each)
            words.append("]")
        elif type(node) is ast.Attribute and (name := _dotted_name(node)):
            words.append("$")
            names.append(name)
        elif type(node) is ast.Call:
            words.append("Call")
            add([node.func, *node.args])
            for each in node.keywords:
                names.append(f"{_dotted_name(node.func)}={each.arg}")
                add(each.value)
            words.append("]")
        elif type(node) is ast.arg:
            bound.add(node.arg)
            add([ast.Name(node.arg, ast.Load()), node.annotation])
        elif not isinstance(node, ast.AST):
            words.append(ascii(node))
        elif not (type(node) is ast.Expr and type(node.value) is ast.Constant):
            words.append(type(node).__name__)
            for field in node._fields:
                if field != "ctx" and (value := getattr(node, field)) and not (node is root and field == "name"):
                    words.append(field)
                    add(value)
            words.append("]")

    add(root)
    return NormalForm(" ".join(words), names, bound)


def _dotted_name(node: ast.expr) -> str | None:
    if type(node) is ast.Attribute:
        return (owner := _dotted_name(node.value)) and f"{owner}.{node.attr}"
    return node.id if type(node) is ast.Name else None
