"""Runs a chat template with what transformers gives it, and within claret's limits.

A template comes with a download. Jinja's sandbox keeps it from Python's objects, but bounds neither time nor size.
Here each loop trip and operation checks the clock, each result is measured, and an operation whose result can be
many times larger than its arguments is measured before it runs.
"""

import datetime
import functools
import json
import re
import string
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Sized
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from claret import limits
from claret.errors import ModelError

_T = TypeVar("_T")

_ITEM_CHARS = 16  # what an item of a list counts for, beside its contents
_MOST_INTEGER_BITS = 4096
_ITEM_FILTERS = {"batch", "groupby", "join", "list", "slice", "sort", "unique"}
_SLOW_FILTERS = {"pprint", "striptags", "urlize", "wordwrap"}  # their time grows faster than their input
_SLOW_FILTER_COST = 1000


class _Budget:
    """What one rendering has used."""

    def __init__(self) -> None:
        self._began = time.thread_time()
        self._next_check = time.monotonic() + limits.max_template_seconds
        self._bytes = 0
        self._sizes: dict[int, tuple[int, Any]] = {}  # with the value, so that its id stays its own

    def check_time(self) -> None:
        """The wall clock is cheaper to read, but other programs' time must not count."""
        if time.monotonic() >= self._next_check:
            left = limits.max_template_seconds - (time.thread_time() - self._began)
            if left <= 0:
                raise ModelError(limits.exceeded("max_template_seconds", "the chat template runs on"))
            self._next_check = time.monotonic() + left

    def size(self, value: Any) -> int:
        """About how many characters the value has when it is written out."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if isinstance(value, range):
            return len(value) * _ITEM_CHARS
        if not isinstance(value, list | tuple | set | dict | MappingView):
            return 0
        if id(value) not in self._sizes:
            _check_size(len(value) * _ITEM_CHARS)
            self._add_bytes(sys.getsizeof(value) + 100)
            items: Any = [*value, *value.values()] if isinstance(value, dict) else value
            self._sizes[id(value)] = sum(_ITEM_CHARS + self.size(item) for item in items), value
        return self._sizes[id(value)][0]

    def count(self, value: _T) -> _T:
        """Add a result to what has been used."""
        self.check_time()
        if isinstance(value, int):
            _check_bits(value.bit_length())
        size = self.size(value)
        _check_size(size)
        self._add_bytes(sys.getsizeof(value))
        return value

    def count_pieces(self, pieces: Any) -> None:
        """Unlike most lists, one that was split off a text holds new strings."""
        self._add_bytes(sum(map(sys.getsizeof, pieces)))

    def _add_bytes(self, count: int) -> None:
        self._bytes += count
        if self._bytes > limits.max_template_bytes:
            raise ModelError(limits.exceeded("max_template_bytes", "the chat template's values grow"))


_budget: ContextVar[_Budget] = ContextVar("budget")


def compile_template(source: str, name: str) -> jinja2.Template:
    if len(source) > limits.max_template_chars:
        raise ModelError(limits.exceeded("max_template_chars", f"the chat template has {len(source):,} characters"))
    environment = _environment()
    try:
        tree = _CountResults().visit(environment.parse(source))
        return environment.from_string(tree.set_environment(environment))
    except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
        raise ModelError(f"{name} is damaged: {error}") from error


def run_template(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    earlier = _budget.set(_Budget())
    try:
        return template.render(variables)
    except RecursionError:
        raise ModelError("the chat template recurses without end, or its messages are nested too deeply") from None
    finally:
        _budget.reset(earlier)


def _check_size(chars: int) -> None:
    if chars > limits.max_text_chars:
        raise ModelError(limits.exceeded("max_text_chars", "the chat template's text grows"))


def _check_bits(bits: int) -> None:
    if bits > _MOST_INTEGER_BITS:
        raise ModelError(f"the chat template computes an integer of more than {_MOST_INTEGER_BITS:,} bits")


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Check the filters and methods that repeat an argument, or take a width."""
    if not arguments:
        return
    size = _budget.get().size
    text = subject.decode("latin-1") if isinstance(subject, bytes) else subject
    match name:
        case "center" | "ljust" | "rjust" | "zfill" | "to_bytes":
            repeats = 1
        case "batch" | "slice":
            repeats = _ITEM_CHARS
        case "round":
            repeats = limits.max_text_chars // _MOST_INTEGER_BITS
        case "indent":
            repeats = len(str(text).splitlines()) + 1
        case "expandtabs":
            repeats = text.count("\t")
        case "join" | "translate":
            repeats = len(subject)
        case "strip" | "lstrip" | "rstrip" | "trim":  # for the time that they take
            repeats = size(subject) // 1000
        case "replace":
            repeats = max(str(text).count(x if isinstance(x, str) else "") for x in arguments[:1])
            arguments = [x for x in arguments if not isinstance(x, int)]
        case "sum":
            repeats = len(subject)
            arguments = [subject for x in arguments if isinstance(x, list | tuple)]
        case _:
            return
    _check_size(repeats * max((x if isinstance(x, int) else size(x) for x in arguments), default=0))


def _check_percent_format(form: str, arguments: Any) -> None:
    fields = re.findall(r"%(?:\(.*?\))?([-+ #\d.*]*)", form[: limits.max_template_chars])
    _check_fields(form, fields, arguments)


def _check_fields(form: str, specifications: list[str], arguments: Any) -> None:
    _check_size(len(form) * (limits.max_text_chars // limits.max_template_chars))
    if any("{" in x or x.count("*") > x.count("*<") + x.count("*>") + x.count("*^") for x in specifications):
        raise ModelError("the chat template computes the width of a format, which claret does not support")
    widths = sum(int(digits[:20]) for x in specifications for digits in re.findall(r"[1-9]\d*", x))
    _check_size(widths + len(specifications) * _budget.get().size(arguments))


def _concat(pieces: Iterable[str]) -> str:
    kept = []
    size = 0
    for piece in pieces:
        size += len(piece)
        _check_size(size)
        kept.append(piece)
    return _budget.get().count("".join(kept))


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])
    concat = staticmethod(_concat)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "*":
            for sequence, times in (left, right), (right, left):
                if isinstance(sequence, Sized) and isinstance(times, int):
                    _check_size(budget.size(sequence) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_bits((abs(left).bit_length() - 1) * right)
        elif operator == "%" and isinstance(left, str | bytes):
            _check_percent_format(str(left), right)
        return budget.count(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        arguments = [*args, *(x for key, x in kwargs.items() if key not in ("_loop_vars", "_block_vars"))]
        _check_size(sum(map(budget.size, arguments)))
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `format`
        subject = getattr(method, "__self__", None)
        name = method.__name__ if isinstance(subject, str | bytes | int) else ""
        if name == "join" and args:
            args = (list(args[0]),)
            _check_size(budget.size(args[0]))
            _check_growth(name, args[0], [subject])
        elif name in ("format", "format_map"):
            fields = string.Formatter().parse(str(subject)[: limits.max_template_chars])
            _check_fields(str(subject), [x or "" for _, field, x, _ in fields if field is not None], arguments)
        else:
            _check_growth(name, subject, arguments)
        result = budget.count(super().call(context, function, *args, **kwargs))
        if "split" in name or "partition" in name:
            budget.count_pieces(result)
        return result


def _bound_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def run_filter(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        subject = args[at]
        if name in _ITEM_FILTERS or name == "sum":
            if isinstance(subject, Iterator):
                subject = budget.count(list(subject))
            _check_size(len(subject) * _ITEM_CHARS if isinstance(subject, Sized) else 0)
        arguments = [*args[at + 1 :], *kwargs.values()]
        if name in _SLOW_FILTERS:
            _check_size(budget.size(subject) * (_SLOW_FILTER_COST + budget.size(arguments)))
        elif name == "format":
            _check_percent_format(str(subject), arguments)
        elif name == "replace":
            old, new = ([*args[at + 1 :], None, None][x] or kwargs.get(key, "") for x, key in enumerate(["old", "new"]))
            _check_growth(name, subject, [str(old), str(new)])
        else:
            _check_growth(name, subject, arguments)
        return budget.count(function(*args[:at], subject, *args[at + 1 :], **kwargs))

    return run_filter


def _time_test(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run_test(*args: Any, **kwargs: Any) -> Any:
        _budget.get().check_time()
        return function(*args, **kwargs)

    return run_test


class _CountResults(NodeTransformer):
    """Routes through the budget what Jinja compiles to plain Python."""

    def _count(self, node: nodes.Expr) -> nodes.Expr:
        return _filter_node("default", self.generic_visit(node))

    visit_List = visit_Dict = visit_Compare = _count

    def visit_Tuple(self, node: nodes.Tuple) -> nodes.Node:
        return self._count(node) if node.ctx == "load" else node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        return self._count(node) if isinstance(node.arg, nodes.Slice) else self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _filter_node("join", self._count(nodes.List(node.nodes, lineno=node.lineno)))

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_filter_node("default", nodes.Const(0)), lineno=node.lineno))
        if node.test:
            node.test = _filter_node("default", node.test)
        return node


def _filter_node(name: str, operand: nodes.Node) -> nodes.Expr:
    """Every filter counts its result, and `default` changes no defined value."""
    return nodes.Filter(operand, name, [], [], None, None, lineno=operand.lineno or 1)


class _GenerationTag(Extension):
    """Some templates mark the answers so. The mark does not change the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Its contents can change after it was measured, so they are never written."""
        return "<Namespace>"


@jinja2.pass_context
def _output(_: Context, value: Any) -> str:
    """Since it takes the context, Jinja computes no output while it compiles."""
    return value if isinstance(value, str) else _budget.get().count(str(value))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The tojson filter. Jinja's own would escape HTML and sort the keys."""
    deepest = sys.getrecursionlimit()
    _check_size(deepest * (indent if isinstance(indent, int) else len(indent or "")))
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return _concat(encoder.iterencode(value))


def _strftime_now(format: str) -> str:
    _check_size(len(format) * 1000)
    return datetime.datetime.now().strftime(format)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _environment() -> _Environment:
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
        optimized=False,
        finalize=_output,
    )
    filters: dict[str, Any] = environment.filters | {"tojson": _to_json}
    environment.filters = {name: _bound_filter(name, x) for name, x in filters.items()}
    tests: dict[str, Any] = environment.tests
    environment.tests = {name: _time_test(x) for name, x in tests.items()}
    del environment.globals["lipsum"]
    environment.globals |= {"namespace": _Namespace, "raise_exception": _raise_exception, "strftime_now": _strftime_now}
    return environment
