"""The loss scale of mixed precision, which keeps small gradients above float16's floor."""

from dataclasses import dataclass

from claret.errors import InputError, NonFiniteError
from claret.session.core.options import check_real

_FIRST, _SMALLEST, _LARGEST = 2.0**16, 2.0**-14, 2.0**64
GROWTH_INTERVAL = 1000
MOST_SKIPS = 50


@dataclass
class LossScale:
    value: float
    dynamic: bool
    clean_steps: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0

    @staticmethod
    def of(option: float | str) -> "LossScale":
        if option == "dynamic":
            return LossScale(_FIRST, dynamic=True)
        if isinstance(option, str) or not check_real("loss_scale", option):
            raise InputError(f"loss_scale must be 'dynamic' or a positive number, but is {option!r}")
        return LossScale(float(option), dynamic=False)

    def note(self, overflowed: bool) -> None:
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if overflowed else 0
        self.skipped += overflowed
        if self.dynamic and overflowed:
            self.value = max(self.value / 2, _SMALLEST)
        elif self.dynamic and self.clean_steps >= GROWTH_INTERVAL:
            self.value = min(self.value * 2, _LARGEST)
            self.clean_steps = 0
        if self.skipped_in_a_row >= MOST_SKIPS:
            raise NonFiniteError(
                f"{self.skipped_in_a_row} steps in a row were skipped for NaN or infinity, the last at a loss scale of "
                f"{self.value:g}. Check the data, or train with precision='float32'"
            )
