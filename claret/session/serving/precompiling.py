"""Compiles a model's kernels ahead of time, to be stored in its .claret file."""

from dataclasses import replace

from claret.errors import DeviceError, InputError
from claret.runtime.model.model import Model
from claret.session.core.arrays import Inputs
from claret.session.core.session import Session


def with_binaries(model: Model, inputs: Inputs, device: str) -> Model:
    """The kernels serve other batch sizes and lengths too, except that an extent of 1 may have kernels of its own."""
    with Session(model, device) as session:
        session._core.engine.workspace.may_skip_device = False  # a larger batch will need the kernels
        session.run(inputs)
        if (runtime := session._core.engine.runtime) is None:
            raise InputError(f"there is nothing to compile: device {device!r} is numpy")
        keys = {call.digest for call in session._core.engine.launches()}
        binaries = runtime.programs.binaries(keys)
    if keys - {key for held in binaries for key in held}:
        raise DeviceError(f"{runtime.device} gave no binaries, or claret's cache cannot be written")
    programs = {**model.extras.programs, runtime.device.identity: binaries}
    return Model(model.skeleton, model.payloads, extras=replace(model.extras, programs=programs))
