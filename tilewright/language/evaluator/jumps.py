"""`break` and `continue`. Each sets a hidden variable, and what follows runs only without it."""

import ast
from collections.abc import Callable, Sequence

from tilewright.language.evaluator import control_flow
from tilewright.language.evaluator.control_flow import Returned
from tilewright.language.evaluator.frame import Frame
from tilewright.language.evaluator.scope import own_nodes
from tilewright.language.values.tile import Tile

BROKE, CONTINUED = "has left the loop", "has left the iteration"  # no variable can be named so
_JUMPS = ast.Break, ast.Continue, ast.Return
_LOOPS = ast.For, ast.While


def flag(frame: Frame, name: str) -> Tile | bool:
    return frame.scope.variables[name]


def has_jumped(frame: Frame) -> bool:
    """Perhaps only at run time."""
    return flag(frame, BROKE) is not False or flag(frame, CONTINUED) is not False


def unless(frame: Frame, name: str, rest: Callable[[], Returned | None]) -> Returned | None:
    if not isinstance(is_set := flag(frame, name), Tile):
        return None if is_set else rest()

    def skip() -> None:
        frame.scope.variables[name] = True

    def go_on() -> Returned | None:
        frame.scope.variables[name] = False
        return rest()

    return control_flow.branch(is_set, frame, skip, go_on)


def clear(frame: Frame) -> None:
    frame.scope.variables |= {BROKE: False, CONTINUED: False}


def first_return(statements: Sequence[ast.stmt]) -> ast.Return | None:
    return next((x for x in own_nodes(statements) if isinstance(x, ast.Return)), None)


def may_jump(statements: Sequence[ast.stmt]) -> bool:
    """Whether they hold a `return`, or a jump in the loop around them."""
    work = list(statements)  # no recursion, since each `elif` is a level deeper
    while work:
        node = work.pop()
        if isinstance(node, _JUMPS) or (isinstance(node, _LOOPS) and first_return(node.body)):
            return True
        if isinstance(node, ast.If | ast.With):
            work += node.body
        if isinstance(node, (ast.If, *_LOOPS)):
            work += node.orelse
    return False


def always_jumps(statements: Sequence[ast.stmt]) -> bool:
    def every_side_does(node: ast.stmt) -> bool:
        while isinstance(node, ast.If) and always_jumps(node.body):
            if len(node.orelse) != 1:
                return always_jumps(node.orelse)
            (node,) = node.orelse
        return isinstance(node, _JUMPS)

    return any(map(every_side_does, statements))
