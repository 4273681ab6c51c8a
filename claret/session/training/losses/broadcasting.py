"""Finds where a user's loss would broadcast its labels by accident, which gives a wrong loss and no error."""

from collections.abc import Callable

from claret.errors import InputError
from claret.session.nn.expression import Expression, expressions_behind, shape_text
from claret.session.nn.tensor import Tensor, expression_of
from claret.session.training.losses.labels import same_but_for_ones


def check_not_repeated(result: Tensor, output: Tensor, labels: Tensor) -> None:
    """Refuse a function that repeats the labels to fit the output, unless it has indexed or reshaped them itself."""
    steps = expressions_behind([expression_of(result)])
    from_output = _made_from(output, steps)
    like_labels = _made_from(labels, steps, lambda x: x.is_elementwise and x.dims == labels.shape) - from_output
    for x in steps:
        joins = x.is_elementwise and x in from_output and not like_labels.isdisjoint(x.sources)
        if joins and Tensor(x).size > labels.size:
            raise _broadcast_error(labels, Tensor(x))


def check_not_paired(result: Tensor, output: Tensor, labels: Tensor) -> None:
    """Refuse a function that pairs each label with every sample for want of an axis, as [N] does with [N, 1]."""
    steps = expressions_behind([expression_of(result)])
    from_output = _made_from(output, steps)
    from_labels = _made_from(labels, steps)
    for x in steps:
        if x.is_elementwise and x in from_output and x in from_labels:
            ranks = {len(y.dims) for y in x.sources if y and (y in from_output or y in from_labels)} - {0}
            if len(ranks) > 1 and all(Tensor(x).size > Tensor(y).size for y in x.sources if y):
                raise _broadcast_error(labels, Tensor(x))
    is_larger = expression_of(result) in from_output and result.size > output.size and result.size > labels.size
    if is_larger and not same_but_for_ones(output.shape, labels.shape):
        raise _broadcast_error(labels, result)


def _made_from(
    source: Tensor, steps: list[Expression], through: Callable[[Expression], bool] = lambda _: True
) -> set[Expression]:
    found = {expression_of(source)}
    for x in steps:
        if not found.isdisjoint(x.sources) and through(x):
            found.add(x)
    return found


def _broadcast_error(labels: Tensor, to: Tensor) -> InputError:
    return InputError(
        f"the loss would broadcast the labels {shape_text(labels.shape)} to {shape_text(to.shape)}; give them their "
        "axes in the function, as in labels[:, None]"
    )
