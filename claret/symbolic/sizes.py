"""Integers that stand for an expression over the inputs' dynamic axes.

A plan is made at one size, by the same code as a plan for fixed shapes. Arithmetic on a `SymInt` records an
expression. A comparison gives its answer for this size, and records a guard. Anything else that needs the number,
such as `range` or numpy, gets it under a guard that it stays the same. So a plan is right wherever its guards hold.

Once the plan is made, the environment is frozen, and each `SymInt` acts as its value in the current run.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from claret.symbolic import polynomials
from claret.symbolic.polynomials import Polynomial, Terms
from claret.symbolic.programs import Apply, Guard, Line, Sum, TracedSizes, Variable, as_function

_MOST_RESULTS = 32


class ShapeEnv:
    """The symbols, expressions and guards of one plan, as a program that computes and checks them for a new size."""

    def __init__(self, sizes: Sequence[int], cause: Callable[[], object] = lambda: None) -> None:
        self.values: Sequence[int] = list(sizes)
        self.sizes = tuple(sizes)
        self.is_frozen = False
        self.steering = set[int]()  # the numbers of the variables that `steering_hint` has read
        self.symbols = [SymInt(self, at, {(at,): 1}) for at in range(len(sizes))]
        self._cause = cause
        self._lines = list[Line]()
        self._read_lines: Callable[[], Sequence[Line]] | None = None
        self._known: dict[Hashable, Any] = {frozenset(x.polynomial.items()): x for x in self.symbols}
        self._results: dict[tuple[int, ...], list[int] | Guard] = {}  # of the latest sizes

    @property
    def lines(self) -> tuple[Line, ...]:
        return tuple(self._read_lines() if self._read_lines else self._lines)

    @property
    def guards(self) -> list[Guard]:
        return [line for line in self.lines if isinstance(line, Guard)]

    def freeze(self) -> None:
        self.is_frozen = True
        self._known.clear()
        self._results[self.sizes] = list(self.values)
        self.traced = TracedSizes(self.sizes, tuple(self.values), tuple(sorted(self.steering)))

    def restore(self, traced: TracedSizes, read_lines: Callable[[], Sequence[Line]]) -> None:
        """Become the frozen environment that gave these. The lines are read only if other sizes come."""
        self._read_lines = read_lines
        self.sizes = traced.sizes
        self.values = traced.values
        self.freeze()

    def resize(self, sizes: tuple[int, ...]) -> Guard | None:
        """Gives every expression its value for these sizes, or else returns the first guard that fails."""
        if (result := self._results.get(sizes)) is None:
            if len(self._results) >= _MOST_RESULTS:
                del self._results[next(iter(self._results))]
            result = self._results[sizes] = self._function(sizes)
        if isinstance(result, Guard):
            return result
        self.sizes = sizes
        self.values = result
        return None

    @functools.cached_property
    def _function(self) -> Callable[[tuple[int, ...]], list[int] | Guard]:
        return as_function(self.lines, len(self.sizes))

    def arithmetic(self, operation: Callable[[Any, Any], int], a: int, b: int) -> int:
        if (result := self._known.get(key := (operation, _key(a), _key(b)))) is None:
            result = self._known[key] = self._arithmetic(operation, a, b)
        return result

    def compare(self, a: SymInt, sign: str, b: int, holds: bool) -> bool:
        if (key := (sign, a.number, _key(b))) not in self._known:
            self._known[key] = None
            if any(difference := polynomials.add(a.polynomial, _polynomial(b), -1)):
                self._guard(tuple(difference.items()), sign, holds)
        return holds

    def call(self, function: Callable[..., int], arguments: Sequence[Any]) -> int:
        if (key := (function, *map(_key, arguments))) not in self._known:
            value = function(*(x.value if isinstance(x, SymInt) else x for x in arguments))
            named = tuple(Variable(x.number) if isinstance(x, SymInt) else x for x in arguments)
            self._known[key] = self._new(Apply(function, named), value)
        return self._known[key]  # type: ignore[no-any-return]

    def _guard(self, terms: Terms, sign: str, holds: bool) -> None:
        if (key := (terms, sign)) not in self._known:
            self._known[key] = None
            self._lines.append(Guard(terms, sign, holds, self._cause()))

    def _arithmetic(self, operation: Callable[[Any, Any], int], a: int, b: int) -> int:
        left = _polynomial(a)
        right = _polynomial(b)
        value = operation(hint(a), hint(b))
        if operation is operator.mul:
            return self._intern(polynomials.multiply(left, right), value)
        if operation is operator.mod:
            return a - a // b * b
        if operation is not operator.floordiv:
            return self._intern(polynomials.add(left, right, operation(0, 1)), value)
        bool(b)  # it must stay other than zero
        quotient, rest = polynomials.divide(left, right)
        if not rest:
            return self._intern(quotient, value)
        if isinstance(b, SymInt) or not quotient:
            return self.call(operator.floordiv, (a, b))
        whole = sum(x * np.prod([self.values[n] for n in term], dtype=object) for term, x in quotient.items())
        return self._intern(quotient, whole) + self._intern(rest, hint(a) - whole * b) // b

    def _intern(self, polynomial: Polynomial, value: int) -> int:
        if not any(polynomial):
            return value
        if (key := frozenset(polynomial.items())) not in self._known:
            self._new(Sum(tuple(polynomial.items())), value, polynomial)
        return self._known[key]  # type: ignore[no-any-return]

    def _new(self, line: Line, value: int, polynomial: Polynomial | None = None) -> SymInt:
        assert isinstance(self.values, list)
        made = SymInt(self, number := len(self.values), polynomial or {(number,): 1})
        self.values.append(value)
        self._lines.append(line)
        self._known[frozenset(made.polynomial.items())] = made
        return made


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[SymInt, Any], Any]:
    is_symbolic = operation in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)

    def method(self: SymInt, other: Any) -> Any:
        if type(other) is not int and not isinstance(other, SymInt):
            if not isinstance(other, int | float | np.generic | np.ndarray):
                return NotImplemented
            other = int(other) if isinstance(other, int | np.integer) else other
        if self.env.is_frozen or not is_symbolic or not isinstance(other, int | SymInt):
            return operation(other, int(self)) if reflected else operation(int(self), other)
        return self.env.arithmetic(operation, *(other, self) if reflected else (self, other))

    return method


def _comparison(operation: Callable[[Any, Any], Any], sign: str) -> Callable[[SymInt, Any], Any]:
    def method(self: SymInt, other: Any) -> Any:
        if type(other) is not int and not isinstance(other, SymInt):
            if not isinstance(other, int | float | np.generic | np.ndarray):
                return NotImplemented
            if not isinstance(other, int | np.integer):
                return operation(int(self), other)
            other = int(other)
        holds = operation(self.value, other if type(other) is int else other.value)
        return holds if self.env.is_frozen else self.env.compare(self, sign, other, holds)

    return method


# To a type checker it is an int. It must not be one, since C code would then read it without a guard.
class SymInt(int if TYPE_CHECKING else object):  # type: ignore[misc]
    __slots__ = ("env", "number", "polynomial")
    __array_priority__ = 100

    def __init__(self, env: ShapeEnv, number: int, polynomial: Polynomial) -> None:
        self.env = env
        self.number = number
        self.polynomial = polynomial

    @property
    def value(self) -> int:
        return self.env.values[self.number]

    def __index__(self) -> int:
        if not self.env.is_frozen:
            self.env.compare(self, "==", self.value, True)
        return self.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def bit_length(self) -> int:
        return self.value.bit_length() if self.env.is_frozen else self.env.call(int.bit_length, [self])


for _name in "add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "lshift", "rshift", "and", "or":
    setattr(SymInt, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__")))
    setattr(SymInt, f"__r{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), reflected=True))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(SymInt, f"__{_name}__", _comparison(getattr(operator, _name), _sign))


def hint(x: int) -> int:
    """Its value now, with no guard. It may steer a choice only if every outcome is right for every size."""
    return x.value if isinstance(x, SymInt) else x


def steering_hint(x: int) -> int:
    """`hint`, for a choice that changes a result's last bits. Another process takes the plan only at this value."""
    if isinstance(x, SymInt):
        x.env.steering.add(x.number)
    return hint(x)


def _polynomial(x: int) -> Polynomial:
    return x.polynomial if isinstance(x, SymInt) else {(): x} if x else {}


def _key(x: Any) -> Hashable:
    return (SymInt, x.number) if isinstance(x, SymInt) else x
