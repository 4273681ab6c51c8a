"""Optimizers, written in `nn`. Their settings are state on the device, so changing one compiles nothing."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from claret.errors import InputError
from claret.session.core.options import check_real

if TYPE_CHECKING:  # nn imports onnx, so it waits for the first update
    from claret.session.nn.tensor import Tensor


def _is_number(x: object) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool)


class Optimizer(ABC):
    """The base of all optimizers. It holds settings only; the moments belong to the session.

    For an optimizer of your own, set `lr` and any other attributes, and write `update` with arithmetic and the
    functions of `claret.nn`. Every optimizer takes `groups`, which maps patterns over weights' names to settings of
    their own. A weight takes the first pattern that matches it.

    Example:
        >>> class Lion(optim.Optimizer):
        ...     def __init__(self, lr=1e-4, beta=0.9):
        ...         self.lr, self.beta = lr, beta
        ...
        ...     def moment_names(self):
        ...         return ["mean"]
        ...
        ...     def update(self, weight, gradient, moments, settings, step):
        ...         mean = moments["mean"] * settings["beta"] + gradient * (1 - settings["beta"])
        ...         return weight - nn.sign(mean) * settings["lr"], {"mean": mean}
        >>> loss = claret.TrainSession("model.onnx", optimizer=Lion()).step(x, labels)
    """

    lr: float
    groups: Mapping[str, Mapping[str, Any]] | None = None
    schedule_factor = 1.0  # by which a schedule scales the groups' rates

    def __post_init__(self) -> None:
        self.settings()

    def settings(self) -> dict[str, float]:
        """The numbers that `update` gets, which may change between steps. By default, every attribute that is one."""
        return {name: float(x) for name, x in vars(self).items() if _is_number(x) and name != "schedule_factor"}

    def structure(self) -> Hashable:
        """Whatever decides the form of `update`. By default, the other attributes."""
        return type(self), repr({name: x for name, x in vars(self).items() if not _is_number(x) and name != "groups"})

    def moment_names(self) -> list[str]:
        """The tensors that are kept for each weight. They start as zeros."""
        return []

    @abstractmethod
    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        moments: Mapping[str, Tensor],
        settings: Mapping[str, Tensor],
        step: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The next weight and moments. `step` counts from 1."""


@dataclass(eq=False)
class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's defaults and arithmetic.

    Args:
        lr: The learning rate.
        momentum: The share of the velocity that is kept.
        dampening: The share of the gradient that is left out of the velocity.
        weight_decay: A factor of the weight that is added to its gradient.
        nesterov: Whether to look ahead along the velocity.
        maximize: Whether to raise the loss.
        groups: Maps patterns over weights' names to settings of their own.

    Raises:
        InputError: A setting is out of range.

    Example:
        >>> optimizer = optim.SGD(lr=0.1, momentum=0.9, groups={"*.bias": {"lr": 0.2}})
    """

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False
    groups: Mapping[str, Mapping[str, Any]] | None = None

    def settings(self) -> dict[str, float]:
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError("nesterov needs a momentum, and no dampening")
        values = {name: check_real(name, getattr(self, name)) for name in ("lr", "momentum", "weight_decay")}
        return values | {"undamped": 1 - check_real("dampening", self.dampening)}

    def structure(self) -> Hashable:
        return type(self), *map(bool, (self.momentum, self.dampening, self.weight_decay, self.nesterov, self.maximize))

    def moment_names(self) -> list[str]:
        return ["velocity"] if self.momentum else []

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        moments: Mapping[str, Tensor],
        settings: Mapping[str, Tensor],
        step: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        from claret.session.nn import functions as nn

        gradient = -gradient if self.maximize else gradient
        if self.weight_decay:
            gradient = gradient + weight * settings["weight_decay"]
        if not self.momentum:
            return weight - gradient * settings["lr"], {}
        share = nn.where(step > 1, settings["undamped"], 1) if self.dampening else 1
        velocity = moments["velocity"] * settings["momentum"] + gradient * share
        direction = gradient + velocity * settings["momentum"] if self.nesterov else velocity
        return weight - direction * settings["lr"], {"velocity": velocity}


@dataclass(eq=False)
class Adam(Optimizer):
    """Adam, with PyTorch's defaults and arithmetic.

    Args:
        lr: The learning rate.
        betas: The shares of the first and the second moment that are kept.
        eps: Added to the divisor.
        weight_decay: A factor of the weight that is added to its gradient.
        amsgrad: Whether to divide by the largest second moment so far.
        maximize: Whether to raise the loss.
        decoupled_weight_decay: Whether to decay as `AdamW` does.
        eps_before_correction: Whether to add `eps` before the bias correction, as MindSpore and Keras do.
        groups: Maps patterns over weights' names to settings of their own.

    Raises:
        InputError: A setting is out of range.

    Example:
        >>> trainer = claret.TrainSession("model.onnx", optimizer=optim.Adam(lr=3e-4))
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    decoupled_weight_decay: bool = False
    eps_before_correction: bool = False
    groups: Mapping[str, Mapping[str, Any]] | None = None

    def settings(self) -> dict[str, float]:
        values = {name: check_real(name, getattr(self, name)) for name in ("lr", "eps", "weight_decay")}
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"betas must be two numbers, but is {self.betas!r}")
        for moment, given in zip(("mean", "square"), self.betas, strict=True):
            beta = check_real("each of betas", given, below=1)
            values |= {f"{moment}_rate": 1 - beta, f"{moment}_log_beta": math.log(beta) if beta else -1e3}
        return values | {"kept": 1 - self.lr * self.weight_decay}

    def structure(self) -> Hashable:
        flags = self.weight_decay, self.amsgrad, self.maximize, self.decoupled_weight_decay, self.eps_before_correction
        return type(self), *map(bool, flags)

    def moment_names(self) -> list[str]:
        return ["mean", "square", "peak"] if self.amsgrad else ["mean", "square"]

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        moments: Mapping[str, Tensor],
        settings: Mapping[str, Tensor],
        step: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        from claret.session.nn import functions as nn

        gradient = -gradient if self.maximize else gradient
        if self.weight_decay and self.decoupled_weight_decay:
            weight = weight * settings["kept"]
        elif self.weight_decay:
            gradient = gradient + weight * settings["weight_decay"]
        samples = {"mean": gradient, "square": gradient * gradient}
        new = {name: moments[name] + (x - moments[name]) * settings[f"{name}_rate"] for name, x in samples.items()}
        if self.amsgrad:
            new["peak"] = nn.maximum(moments["peak"], new["square"])
        # 1 - beta ** step, without the cancellation that float32 would suffer for a beta near 1.
        bias_correction = {name: -nn.expm1(step * settings[f"{name}_log_beta"]) for name in samples}
        correction = 1 / nn.sqrt(bias_correction["square"])
        eps = settings["eps"] * correction if self.eps_before_correction else settings["eps"]
        spread = nn.sqrt(new.get("peak", new["square"])) * correction + eps
        return weight - new["mean"] / spread * (settings["lr"] / bias_correction["mean"]), new


@dataclass(eq=False)
class AdamW(Adam):
    """`Adam` with the weight decay applied to the weight, and not added to the gradient. It takes the same arguments.

    Example:
        >>> optimizer = optim.AdamW(lr=1e-4, groups={"dense2.*": {"lr": 1e-3, "weight_decay": 0}})
    """

    weight_decay: float = 1e-2
    _: KW_ONLY
    decoupled_weight_decay: bool = True
