"""A plan's size expressions and guards as data, and the function that evaluates them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from claret.symbolic.polynomials import Terms, as_python

_SIGNS = ("==", "!=", "<", "<=", ">", ">=")


class Variable(NamedTuple):
    """The inputs' dynamic extents are the first variables. Each Sum and Apply defines the next one."""

    number: int


class Sum(NamedTuple):
    terms: Terms


class Apply(NamedTuple):
    function: Callable[..., int]
    arguments: tuple[Any, ...]  # variables and fixed values


class Guard(NamedTuple):
    """The comparison of a polynomial with zero must come out as `holds`."""

    terms: Terms
    sign: str
    holds: bool
    cause: object  # what was being compiled when it arose


Line = Sum | Apply | Guard


class TracedSizes(NamedTuple):
    """Those that a plan was made at."""

    sizes: tuple[int, ...]
    values: tuple[int, ...]  # of the variables
    steering: tuple[int, ...]  # the variables whose values chose between ways that are all right


def as_function(lines: Sequence[Line], count: int) -> Callable[[tuple[int, ...]], list[int] | Guard]:
    """From `count` sizes to every variable's value, or to the first guard that fails. Only numbers enter its source."""
    names: dict[str, Any] = {}

    def name_of(x: Any) -> str:
        if isinstance(x, Variable):
            return f"v{x.number:d}"
        names[name := f"c{len(names)}"] = x
        return name

    source = ["def program(sizes):", f"[{', '.join(f'v{at}' for at in range(count))}] = sizes"]
    for line in lines:
        if isinstance(line, Guard):
            condition = f"{as_python(line.terms)} {_SIGNS[_SIGNS.index(line.sign)]} 0"
            source.append(f"if {'not ' if line.holds else ''}({condition}): return {name_of(line)}")
            continue
        if isinstance(line, Sum):
            source.append(f"v{count} = {as_python(line.terms)}")
        else:
            source.append(f"v{count} = {name_of(line.function)}({', '.join(map(name_of, line.arguments))})")
        count += 1
    source.append(f"return [{', '.join(f'v{at}' for at in range(count))}]")
    exec("\n ".join(source), names)
    return names["program"]  # type: ignore[no-any-return]
