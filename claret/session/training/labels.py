"""How labels line up with an output. They are never broadcast."""

from claret.errors import InputError
from claret.geometry import Shape


def same_but_for_ones(first: Shape, second: Shape) -> bool:
    """Whether shapes differ only by axes of extent 1 after the batch, as [N] and [N, 1] do."""
    return first[:1] == second[:1] and [n for n in first[1:] if n != 1] == [n for n in second[1:] if n != 1]


def without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def class_axis(output: Shape, labels: Shape, requested: int | None = None) -> int:
    """The output's axis of classes: axis 1 as in PyTorch, or the last if only that one fits the labels."""
    if not output or not -len(output) <= (requested or 0) < len(output):
        raise InputError(f"an output of shape {list(output)} has no class axis {1 if requested is None else requested}")
    axes = [min(1, len(output) - 1), len(output) - 1] if requested is None else [requested % len(output)]
    if labels == output:  # probabilities: [N, C, 1, 1] has its classes on axis 1, but [N, 1, C] on the last
        return next((axis for axis in axes if output[axis] > 1), axes[0])
    for axis in axes:
        if same_but_for_ones(without(output, axis), labels):
            return axis
    raise InputError(
        f"labels for an output of shape {list(output)} must be class indices of shape {list(without(output, axes[0]))} "
        f"or probabilities of shape {list(output)}, but have the shape {list(labels)}"
    )
