"""Runs a helper as plain Python, with its reads and changes on record.

The helper is compiled again from its syntax tree, with each operation going through `_Hooks`:

    return table[key].scale * FACTOR
    return hooks.operate("mul", hooks.on(hooks.on(table)[key]).scale, hooks.name(lambda: FACTOR))

Python itself still runs the statements, so a helper may use any of them.
"""

import __future__

import ast
import builtins
import copy
import functools
import operator
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.evaluator import calls, operators, source, tracked
from tilewright.language.evaluator.frame import Build
from tilewright.language.evaluator.scope import assigned_names
from tilewright.language.evaluator.source import FunctionNode, SourceFile
from tilewright.language.guards import captures, contents, opaque

_PLACEHOLDER = "<tilewright's hooks>"  # a constant, swapped for the hooks once it is compiled
_NEED_THEIR_FRAME = "super", "locals", "vars", "dir", "globals", "eval", "exec"
_NUMBERS = frozenset({bool, int, float})


def hooked(build: Build, function: FunctionType, node: FunctionNode) -> Callable[..., Any]:
    original = function.__code__
    code = _hooked(original, source.file_of(function), node)
    cells = dict(zip(original.co_freevars, function.__closure__ or ()))
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    if not _rebinds(node):
        return twin
    build.reads.mark(function.__globals__)
    return build.changes.watching([function.__globals__, *closure])(twin)


@functools.lru_cache(maxsize=1024)
def _rebinds(node: FunctionNode) -> bool:
    return any(isinstance(x, ast.Global | ast.Nonlocal) for x in ast.walk(node))


@functools.lru_cache(maxsize=1024)
def _hooked(code: CodeType, file: SourceFile, node: FunctionNode) -> CodeType:
    bound = {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
    bound |= {x.arg for x in ast.walk(node) if isinstance(x, ast.arg)}
    local = bound - {*captures.names_in(code)[0], *code.co_freevars}
    definition: Any = _Rewriter(local).visit(copy.deepcopy(node))
    definition.args.defaults = []
    definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
    if isinstance(definition, ast.FunctionDef):
        definition.name, definition.decorator_list = "<helper>", []
    # Parameters of a function around it stand for its closure.
    module: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    module.body[0].body = [definition if code.co_name != "<lambda>" else ast.Expr(definition)]
    flags = __future__.annotations.compiler_flag & code.co_flags
    outer = compile(ast.fix_missing_locations(module), file.name, "exec", flags, dont_inherit=True)
    inner = source.nested(source.nested(outer)[-1])[-1]
    return _with_hooks(inner.replace(co_name=code.co_name, co_qualname=code.co_qualname), file)


def _with_hooks(code: CodeType, file: SourceFile) -> CodeType:
    def replaced(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _with_hooks(constant, file)
        return _Hooks if type(constant) is str and constant == _PLACEHOLDER else constant

    hooked = code.replace(co_consts=tuple(map(replaced, code.co_consts)))
    source.adopt(hooked, file)
    return hooked


def _hook(name: str, at: ast.AST, *arguments: Any) -> ast.expr:
    given = [x if isinstance(x, ast.AST) else ast.Constant(x) for x in arguments]
    method = ast.Attribute(ast.Constant(_PLACEHOLDER), name, ast.Load())
    return ast.copy_location(ast.Call(method, given, []), at)  # type: ignore[arg-type]


# The fields whose values Python uses directly, and the hook that sees each value first.
_USES: dict[type, dict[str, str]] = {
    **{kind: {"test": "tested"} for kind in (ast.If, ast.While, ast.IfExp, ast.Assert)},
    ast.For: {"iter": "iterated"},
    ast.comprehension: {"iter": "iterated", "ifs": "tested"},
    ast.YieldFrom: {"value": "iterated"},
    ast.FormattedValue: {"value": "inspected"},
    ast.withitem: {"context_expr": "inspected"},
    ast.Match: {"subject": "matched"},
}


class _Rewriter(ast.NodeTransformer):
    def __init__(self, local_names: set[str]) -> None:
        self._local = local_names

    def generic_visit(self, node: Any) -> Any:
        if isinstance(node, ast.pattern):
            return node
        for field in ("annotation", "returns"):  # only a class reads them
            if not isinstance(node, ast.AnnAssign) and hasattr(node, field):
                setattr(node, field, None)
        super().generic_visit(node)
        for field, hook in _USES.get(type(node), {}).items():
            value = getattr(node, field)
            each = [_hook(hook, x, x) for x in (value if isinstance(value, list) else [value])]
            setattr(node, field, each if isinstance(value, list) else each[0])
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        outer, self._local = self._local, self._local | set(assigned_names(node.body))
        self.generic_visit(node)
        self._local = outer
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id in self._local or type(node.ctx) is not ast.Load:
            return node
        # A lambda brings along the globals or the cell that the name is in.
        return _hook("name", node, ast.Lambda(ast.arguments([], [], None, [], [], None, []), node))

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> Any:
        self.generic_visit(node)
        node.value = _hook("on", node.value, node.value)
        return node

    visit_Subscript = visit_Attribute

    def visit_Starred(self, node: ast.Starred) -> Any:
        self.generic_visit(node)
        if type(node.ctx) is ast.Load:
            node.value = _hook("iterated", node, node.value)
        return node

    def visit_keyword(self, node: ast.keyword) -> Any:
        self.generic_visit(node)
        node.value = node.value if node.arg else _hook("unpacked", node, node.value)
        return node

    def visit_Dict(self, node: ast.Dict) -> Any:
        self.generic_visit(node)
        node.values = [x if k else _hook("unpacked", x, x) for k, x in zip(node.keys, node.values)]
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        if any(isinstance(x, ast.Tuple | ast.List) for x in node.targets):
            node.value = _hook("unpacked", node.value, node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        value, target = self.visit(node.value), node.target
        if isinstance(target, ast.Name):
            old = ast.Name(target.id, ast.Load())
            update = _hook("operate", node, f"i{operators.name_of(node.op)}", old, value)
            return ast.copy_location(ast.Assign([target], update), node)
        self.generic_visit(target)
        target.value = _hook("updated", target, target.value)
        node.value = _hook("inspected", node, value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        return _hook("operate", node, operators.name_of(node.op), node.left, node.right)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        node.values[:-1] = [_hook("tested", x, x) for x in node.values[:-1]]
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            node.operand = _hook("tested", node, node.operand)
            return node
        return _hook("operate", node, operators.name_of(node.op), node.operand)

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return _hook("compare", node, type(node.ops[0]).__name__, node.left, *node.comparators)
        node.left, *node.comparators = (
            _hook("inspected", x, x) for x in (node.left, *node.comparators)
        )
        return node

    def visit_Expr(self, node: ast.Expr) -> Any:
        is_call = isinstance(node.value, ast.Call)
        node.value = self.visit_Call(node.value, False) if is_call else self.visit(node.value)
        return node

    def visit_Call(self, node: Any, is_used: bool = True) -> Any:
        function = node.func
        self.generic_visit(node)
        name = function.id if isinstance(function, ast.Name) else None
        if name in _NEED_THEIR_FRAME and (not node.args or name in ("eval", "exec")):
            node.func = function
            return _hook("from_frame", node, name, node)
        node.func = _hook("callee", node, node.func, is_used)
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        patterns = (x for case in node.cases for x in ast.walk(case.pattern))
        values = [copy.deepcopy(x.value) for x in patterns if isinstance(x, ast.MatchValue)]
        noted = [ast.copy_location(ast.Expr(self.visit(x)), x) for x in values]
        return [*noted, self.generic_visit(node)]

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        self.generic_visit(node)
        node.body.insert(0, ast.copy_location(ast.Expr(_hook("caught", node, None)), node))
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        names = tuple(x.name for x in node.names)
        noted = ast.Expr(_hook("imported", node, node.module or "", names, node.level))
        return [node, ast.copy_location(noted, node)]


def _in_build(plainly: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """A function that a helper made may outlive the build, and then runs `plainly`."""

    def decorate(hook: Callable[..., Any]) -> Any:
        def either(*operands: Any) -> Any:
            build = active.build()
            return plainly(*operands) if build is None else hook(build, *operands)

        return staticmethod(either)

    return decorate


def _last(*operands: Any) -> Any:
    return operands[-1]


class _Hooks:
    on = _in_build(_last)(lambda build, owner: _Watched(build, owner))
    updated = _in_build(_last)(lambda build, owner: _Updated(build, owner))
    iterated = _in_build(_last)(lambda build, value: tracked.looked_into(build, value))
    inspected = _in_build(_last)(lambda build, value: tracked.inspected(build, value))

    @_in_build(_last)
    def unpacked(build: Any, value: Any) -> Any:
        is_collection = contents.is_collection(value)
        return (tracked.looked_into if is_collection else tracked.inspected)(build, value)

    @_in_build(_last)
    def matched(build: Any, value: Any) -> Any:
        if opaque.holds_run_time_values([value]):
            raise CompileError("`match` does not take run-time values; use `if`")
        return tracked.inspected(build, value)

    @_in_build(_last)
    def caught(build: Any, _: None) -> None:
        """A refusal is no exception that the helper could meet outside a kernel."""
        if isinstance(error := sys.exception(), CompileError):
            raise error

    @_in_build(_last)
    def tested(build: Any, value: Any) -> Any:
        if type(value) not in _NUMBERS:
            tracked.truth(build, value)
        return value

    @_in_build(lambda reader: reader())
    def name(build: Any, reader: FunctionType) -> Any:
        [name] = reader.__code__.co_freevars or reader.__code__.co_names
        return build.reads.variable(reader, name)

    @_in_build(lambda name, *operands: operators.named(name)(*operands))
    def operate(build: Any, name: str, *operands: Any) -> Any:
        if _NUMBERS.issuperset(map(type, operands)):
            return operators.named(name)(*operands)
        return tracked.operate(build, operators.named(name), *operands)

    @_in_build(lambda name, left, right: operators.COMPARISONS[name](left, right))
    def compare(build: Any, name: str, left: Any, right: Any) -> Any:
        if type(left) in _NUMBERS and type(right) in _NUMBERS:
            return operators.COMPARISONS[name](left, right)
        return operators.compare(build, name, left, right)

    @_in_build(lambda function, is_used: function)
    def callee(build: Any, function: Any, is_used: bool) -> Any:
        # With no frames of ours between its own, a helper can recurse as deep as it likes.
        if active.is_paused() and (hooked_function := calls.plainly(build, function)):
            return hooked_function
        return lambda *given, **named: calls.call(build, function, [*given], named, is_used)

    @_in_build(_last)
    def from_frame(build: Any, name: str, result: Any) -> Any:
        if name in ("eval", "exec"):
            opaque.mark_volatile(build, getattr(builtins, name))
        elif name == "globals":
            if isinstance(result, captures.FixedGlobals):
                raise CompileError("`globals` cannot be used here; name the variable instead")
            build.reads.mark(result)
        return result

    @_in_build(_last)
    def imported(build: Any, module: str, names: Iterable[str], level: int) -> None:
        imported = __import__(module, sys._getframe(2).f_globals, None, tuple(names), level)
        for name in names:
            tracked.attribute(build, imported, name)


class _Watched:
    """Stands for an object while one attribute or item of it is taken, stored or deleted."""

    def __init__(self, build: Build, owner: Any) -> None:
        object.__setattr__(self, "both", (build, owner))

    def __getattribute__(self, name: str) -> Any:
        return tracked.attribute(*_both(self), name)

    def __getitem__(self, key: Any) -> Any:
        return tracked.item(*_both(self), key)

    def __setitem__(self, key: Any, value: Any) -> None:
        tracked.store_item(*_both(self), key, value)

    def __delitem__(self, key: Any) -> None:
        build, owner = _both(self)
        build.reads.objects.use([owner])
        build.changes.announce(owner)
        operator.delitem(owner, key)

    def __setattr__(self, name: str, value: Any) -> None:
        tracked.announce_attributes(*_both(self))
        setattr(_both(self)[1], name, value)

    def __delattr__(self, name: str) -> None:
        tracked.announce_attributes(*_both(self))
        delattr(_both(self)[1], name)


class _Updated(_Watched):
    """In `counts[key] += 1` the old value only goes back to where it was, so it needs no guard."""

    def __getattribute__(self, name: str) -> Any:
        build, owner = _both(self)
        build.reads.objects.use([owner])
        return getattr(owner, name)

    def __getitem__(self, key: Any) -> Any:
        build, owner = _both(self)
        build.reads.objects.use([owner])
        return owner[key]


def _both(watched: _Watched) -> tuple[Build, Any]:
    return object.__getattribute__(watched, "both")
