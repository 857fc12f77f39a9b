"""Takes the choices out of a recipe module's source. recipe/choices.py says what the recipe may write."""

import ast
from collections import Counter
from typing import Any

from ..recipe.choices import Choices
from ..syntax import parse

INDENT = 4


def line_span(node: ast.stmt, lines: list[str]) -> range:
    """The indices of a statement's lines, with its decorators and the comments above it."""
    start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
    while start and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return range(start, node.end_lineno or node.lineno)


def names_in(node: ast.AST) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]


def specialize(source: str, choices: Choices) -> str:
    """The source with only the chosen branches, and with each other use of `chosen` replaced by its value."""
    edits = _Edits(source, choices)
    edits.visit(parse(source))
    return edits.result()


def _is_settled(node: ast.AST) -> bool:
    return isinstance(node, ast.expr) and set(names_in(node)) == {"chosen"}


def _guarded_test(node: ast.If) -> tuple[ast.expr, ast.expr] | None:
    """The two sides of `if chosen.something and a_test_at_run_time`."""
    match node.test:
        case ast.BoolOp(ast.And(), [guard, test, *_]) if _is_settled(guard):
            return guard, test
    return None


class _Edits:
    """It works on lines and not on the syntax tree, so that comments and formatting survive."""

    def __init__(self, source: str, choices: Choices) -> None:
        self.source, self.lines, self.choices = source, source.splitlines(), choices
        self.dropped: set[int] = set()
        self.outdents: Counter[int] = Counter()
        self.replaced: list[tuple[int, int, int, str]] = []

    def value(self, node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "<recipe>", "eval"), {"chosen": self.choices})  # Our own source.

    def visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.If) and _is_settled(node.test):
            self.take_branch(node)
        elif isinstance(node, ast.If) and (guarded := _guarded_test(node)):
            self.drop_guard(node, *guarded)
        elif isinstance(node, ast.expr) and _is_settled(node):
            self.replace(node, repr(self.value(node)).replace("'", '"'))
        elif isinstance(node, ast.IfExp) and _is_settled(node.test):
            branch = node.body if self.value(node.test) else node.orelse
            self.replace(node, ast.get_source_segment(self.source, branch) or "")
        else:
            for child in ast.iter_child_nodes(node):
                self.visit(child)

    def take_branch(self, node: ast.If) -> None:
        taken = node.body if self.value(node.test) else node.orelse
        kept = range(line_span(taken[0], self.lines).start, taken[-1].end_lineno or 0) if taken else range(0)
        self.dropped |= set(line_span(node, self.lines)) - set(kept)
        if taken and taken[0].col_offset == node.col_offset:
            assert isinstance(taken[0], ast.If) and _is_settled(taken[0].test), "An elif must be a choice too."
        else:
            self.outdents.update(kept)
        for statement in taken:
            self.visit(statement)

    def drop_guard(self, node: ast.If, guard: ast.expr, test: ast.expr) -> None:
        assert not node.orelse and guard.lineno == test.lineno, "A guarded test is on one line, and has no else."
        if not self.value(guard):
            self.dropped |= set(line_span(node, self.lines))
            return
        line = self.lines[guard.lineno - 1]
        self.replaced.append((guard.lineno - 1, guard.col_offset, line.index(" and ", guard.col_offset) + 5, ""))
        for child in [test, *node.body]:
            self.visit(child)

    def replace(self, node: ast.expr, text: str) -> None:
        assert node.lineno == node.end_lineno and node.end_col_offset, "A choice within an expression takes one line."
        self.replaced.append((node.lineno - 1, node.col_offset, node.end_col_offset, text))

    def result(self) -> str:
        lines = list(self.lines)
        for index, start, end, text in sorted(self.replaced, reverse=True):
            lines[index] = lines[index][:start] + text + lines[index][end:]
        kept = (index for index in range(len(lines)) if index not in self.dropped)
        return "\n".join(lines[index][INDENT * self.outdents[index] :] for index in kept)
