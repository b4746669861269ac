"""Decides from a job's source whether a value that it has read from the GPU can only end up in text or a log.

The value is followed through expressions, variables, lists and returns. Whatever is not understood counts as a use that
may change the job, so a wrong answer can only ask for an allowance that was not needed.
"""

import ast
from collections.abc import Iterator
from types import FrameType

import executing

# A read is one of these calls. Any other, such as nonzero(), uses the value for a size.
_READS = {"item", "tolist", "cpu", "to", "numpy", "float", "int", "bool", "elapsed_time"}
_TEXT = {"print", "str", "repr", "format", "dumps", "len"}
# These return something made of their arguments, or send them to a log, and do nothing else.
_PASSING = {
    *(_READS - {"to"}),
    *("round", "abs", "sum", "min", "max", "mean", "median", "std", "average", "exp", "log", "log2", "sqrt", "pow"),
    *("dict", "list", "tuple", "sorted", "zip", "enumerate", "array", "asarray", "items", "values", "get", "detach"),
    *("debug", "info", "warning", "error", "write", "writerow", "dump", "save", "plot", "add_scalar", "add_scalars"),
    *("log_metric", "log_metrics", "log_dict", "set_postfix", "set_description"),
}
_ADDING = {"append", "extend", "add", "update"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CARRIERS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Starred, ast.keyword)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def is_only_shown(frame: FrameType) -> bool:
    """`frame` is in the middle of the read."""
    node = executing.Source.executing(frame).node
    return isinstance(node, ast.Call) and _called(node) in _READS and _Flow(frame, node).is_harmless(node)


def _called(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _parent(node: ast.AST) -> ast.AST:
    return node.parent  # type: ignore[attr-defined, no-any-return]


def _scopes_around(node: ast.AST) -> Iterator[ast.AST]:
    while not isinstance(node, ast.Module):
        if isinstance(node := _parent(node), (*_FUNCTIONS, ast.Module)):
            yield node


def _occurrences(name: str, scope: ast.AST) -> list[ast.Name | ast.arg]:
    named = (each for each in ast.walk(scope) if isinstance(each, ast.Name | ast.arg))
    return [each for each in named if (each.id if isinstance(each, ast.Name) else each.arg) == name]


def _is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _binds(scope: ast.AST, name: str) -> bool:
    is_outer = any(isinstance(each, ast.Global | ast.Nonlocal) and name in each.names for each in ast.walk(scope))
    return isinstance(scope, ast.Module) or (not is_outer and not all(map(_is_load, _occurrences(name, scope))))


def _uses_of(variable: ast.Name) -> list[ast.Name | ast.arg]:
    def home(node: ast.AST) -> ast.AST:
        return next(scope for scope in _scopes_around(node) if _binds(scope, variable.id))

    return [each for each in _occurrences(variable.id, home(variable)) if home(each) is home(variable)]


def _is_new_container(binding: ast.AST) -> bool:
    """Otherwise, what is put into it may be seen under another name."""
    value = getattr(_parent(binding), "value", None)
    is_made = isinstance(value, ast.Call) and _called(value) in ("list", "dict", "defaultdict", "deque")
    return is_made or isinstance(value, (ast.List, ast.Dict, *_COMPREHENSIONS))


class _Flow:
    def __init__(self, frame: FrameType, start: ast.AST) -> None:
        self._frame, self._function = frame, next(_scopes_around(start))
        self._seen: set[ast.AST] = set()

    def is_harmless(self, node: ast.AST) -> bool:
        """`node` is an expression whose value depends on the read."""
        if node in self._seen:
            return True
        self._seen.add(node)
        if isinstance(node, ast.BinOp) and any(
            isinstance(each, ast.List | ast.Tuple) for each in (node.left, node.right)
        ):
            return False  # it may be the length of a list
        match parent := _parent(node):
            case ast.Expr() | ast.FormattedValue():
                return True
            case ast.BinOp(left=ast.Constant(value=str()), op=ast.Mod()):
                return True
            case ast.Attribute(attr=name):
                return name in _PASSING | _ADDING | {"clear"} and self.is_harmless(parent)
            case ast.Subscript(value=value):
                return value is node and (not _is_load(parent) or self.is_harmless(parent))
            case ast.IfExp(test=test):
                return test is not node and self.is_harmless(parent)
            case ast.Call():
                return self._is_harmless_in(parent, node)
            case ast.Assign(targets=targets):
                return all(map(self._is_harmless_target, targets))
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target) | ast.For(target=target):
                return self._is_harmless_target(target)
            case ast.comprehension(target=target, iter=source):
                return source is node and self._is_harmless_target(target)
            case ast.Return():
                return next(_scopes_around(parent)) is self._function and self._is_harmless_in_caller()
        return isinstance(parent, _CARRIERS + _COMPREHENSIONS) and self.is_harmless(parent)

    def _is_harmless_in(self, call: ast.Call, part: ast.AST) -> bool:
        if _called(call) in _TEXT:
            return True
        if _called(call) in _ADDING and isinstance(call.func, ast.Attribute):
            return part is call.func or self._is_harmless_container(call.func.value)
        return (_called(call) in _PASSING or part is call.func) and self.is_harmless(call)

    def _is_harmless_target(self, target: ast.AST) -> bool:
        if isinstance(target, ast.Tuple | ast.List):
            return all(map(self._is_harmless_target, target.elts))
        if isinstance(target, ast.Subscript):
            return self._is_harmless_container(target)
        return isinstance(target, ast.Name) and all(map(self.is_harmless, filter(_is_load, _uses_of(target))))

    def _is_harmless_container(self, container: ast.AST) -> bool:
        while isinstance(container, ast.Subscript):
            container = container.value
        if not isinstance(container, ast.Name):
            return False
        bindings = [each for each in _uses_of(container) if not _is_load(each)]
        return bool(bindings) and all(map(_is_new_container, bindings)) and self._is_harmless_target(container)

    def _is_harmless_in_caller(self) -> bool:
        caller = self._frame.f_back
        call = caller and executing.Source.executing(caller).node
        if caller is None or not isinstance(call, ast.Call):
            return False
        # Native code, such as sorted() or map(), may be what called the function, and has no frame to show it.
        name = self._frame.f_code.co_name
        passed_on = [each for each in (*call.args, *(each.value for each in call.keywords)) if _is_named(each, name)]
        return not passed_on and _Flow(caller, call).is_harmless(call)


def _is_named(node: ast.AST, name: str) -> bool:
    return name in (getattr(node, "id", None), getattr(node, "attr", None))
