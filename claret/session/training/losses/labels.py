"""How labels line up with an output. They are never broadcast."""

from dataclasses import dataclass

from claret.errors import InputError
from claret.geometry import Shape


@dataclass(frozen=True)
class Convention:
    """How a loss reads an output and its labels. Metrics read them likewise."""

    axis: int | None = None  # that of the classes
    ignore_index: int | None = None
    threshold: float | None = None  # where each element is a yes or no of its own: the value between the two


def same_but_for_ones(first: Shape, second: Shape) -> bool:
    """Whether shapes differ only by axes of extent 1 after the batch, as [N] and [N, 1] do."""
    return first[:1] == second[:1] and [n for n in first[1:] if n != 1] == [n for n in second[1:] if n != 1]


def without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def fitting_axes(output: Shape, labels: Shape, requested: int | None = None) -> list[int]:
    """The axes that may hold the classes, by the shapes alone: axis 1 as in PyTorch, the last, or both."""
    if not output or not -len(output) <= (requested or 0) < len(output):
        raise InputError(f"an output of shape {list(output)} has no class axis {1 if requested is None else requested}")
    last = len(output) - 1
    axes = sorted({min(1, last), last}) if requested is None else [requested % len(output)]
    fitting = [axis for axis in axes if labels == output or same_but_for_ones(without(output, axis), labels)]
    if not fitting:
        raise InputError(
            f"labels for an output of shape {list(output)} must be class indices of shape "
            f"{list(without(output, axes[0]))} or probabilities of shape {list(output)}, but have the shape "
            f"{list(labels)}"
        )
    if len(fitting) == 1:
        return fitting
    return [axis for axis in fitting if output[axis] > 1] or fitting[:1]  # [N, C, 1, 1] or [N, 1, C]


def class_axis(output: Shape, labels: Shape, requested: int | None = None, likely: int | None = None) -> int:
    """The output's axis of classes. `likely` decides where two fit the labels."""
    axes = fitting_axes(output, labels, requested)
    if len(axes) == 1:
        return axes[0]
    if likely is not None:
        return likely
    if len(output) > 3:  # ONNX's images have their channels first
        return 1
    raise InputError(
        f"labels of shape {list(labels)} fit classes on axis 1 and on the last axis of the output {list(output)}, "
        "and the model does not show which it is; pass axis=1 or axis=-1"
    )
