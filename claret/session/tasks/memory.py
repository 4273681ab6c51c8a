"""Says before a job starts that it cannot fit in the device's memory, and what would make it fit."""

import contextlib
import math
from collections.abc import Collection, Iterator

from claret import limits
from claret.errors import DeviceError
from claret.geometry import FLOAT32
from claret.session.core.session import Session

_BYTES_PER_WEIGHT = {"int8": 34 / 32, "int4": 18 / 32}  # with their blocks' scales
_SMALLER_STEPS = "--batch-size 1 with --accumulate, --recompute, a lower --max-length or --image-size"


def check_fits(session: Session, trainable: Collection[str] = (), moments: int = 0) -> None:
    """Count what the session needs whatever its inputs are: its weights, and for those that train, their state."""
    device = session.device
    room = device.memory if device else limits.machine_memory()
    slots = {name: slot for name, slot in session._inference.engine.store.slots.items() if isinstance(name, str)}
    held = {name: math.prod(slot.shape) * slot.dtype.itemsize for name, slot in slots.items()}
    training = sum(math.prod(slots[name].shape) for name in trainable) * FLOAT32.itemsize * (2 + moments)
    # A device that shares the host's memory can read frozen weights from their mapped file.
    is_copied = bool(device and device.discrete)
    frozen = sum(held[name] for name in held.keys() - set(trainable)) if is_copied else 0
    if training + frozen <= room:
        return

    remedies = []
    total = sum(math.prod(session._core.model.weights[name].shape) for name in session._core.weights.names)
    lora = "--lora all-linear " if training > frozen else ""
    sizes = {lora: sum(held.values())} if lora else {}
    sizes |= {f"{lora}--weights {name}": int(total * size) for name, size in _BYTES_PER_WEIGHT.items()}
    for options, size in sizes.items():
        if size < room or not is_copied:
            remedies.append(f"{options.strip()} needs about {_format(size)}")
    advice = f"For the weights, {', and '.join(remedies)}" if remedies else "Use a smaller model, or another --device"
    state = f", {_format(training)} of it for the weights that train, with their gradients and the optimizer's state"
    raise DeviceError(
        f"this job needs at least {_format(training + frozen)} of memory{state if training else ''}, "
        f"but {device or 'the machine'} has {_format(room)}. {advice}"
    )


@contextlib.contextmanager
def advising_on_memory() -> Iterator[None]:
    """The activations are known only once a batch is planned. If they do not fit, name the options that shrink them."""
    try:
        yield
    except DeviceError as error:
        if "is out of memory" not in str(error):
            raise
        raise DeviceError(f"{error}: {_SMALLER_STEPS}; or --lora all-linear and --weights int4") from error


def _format(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
