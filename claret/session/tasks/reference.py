"""DPO's reference model, of which only each answer's log-probability is kept."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.session.tasks.text.preference_rows import Pair
from claret.session.training.callbacks.base import Callback

_RECORD = np.dtype([("key", "<u8"), ("logprobs", "<f4", 2)])


class Reference(Callback):
    """A checkpoint holds its state, since the model as it came may be gone by then.

    Attributes:
        logprobs: Of each pair's chosen and rejected answer. NaN until the pair has been scored.
    """

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._pairs = pairs
        self._records = np.zeros(len(pairs), _RECORD)
        self._records["key"] = np.fromiter(map(_key_of, pairs), np.uint64, len(pairs))
        self.logprobs: Array = self._records["logprobs"]
        self.logprobs[:] = np.nan

    def state(self) -> dict[str, Any]:
        return {"records": base64.b64encode(self._records.tobytes()).decode()}

    def restore(self, state: dict[str, Any]) -> None:
        """Pairs are found by their tokens, so their order does not matter."""
        try:
            saved = np.frombuffer(base64.b64decode(state["records"]), _RECORD)
        except (KeyError, TypeError, ValueError):
            raise ModelError("the checkpoint lacks the reference model's log-probabilities") from None
        keys = self._records["key"]
        if np.array_equal(keys, saved["key"]):  # equal pairs keep their own rounding
            self.logprobs[:] = saved["logprobs"]
            return
        if not (is_known := np.isin(keys, saved["key"])).all():
            raise InputError(
                f"{self._pairs[int(is_known.argmin())].place} is new to the checkpoint, which has the reference's "
                "log-probabilities only for its own rows; resume with the same data and --max-length"
            )
        order = np.argsort(saved["key"])
        self.logprobs[:] = saved["logprobs"][order[np.searchsorted(saved["key"], keys, sorter=order)]]

    def check_scored(self, places: Array) -> None:
        if len(missing := places[np.isnan(self.logprobs[places]).any(1)]):
            raise InputError(
                f"the checkpoint lacks the reference's log-probabilities for {self._pairs[int(missing[0])].place}, "
                "since its run scored only the rows for its --max-steps; resume with the same --max-steps and "
                "--batch-size, or start again with --checkpoint, which scores all"
            )


def _key_of(pair: Pair) -> int:
    parts = [part for x in (pair.chosen, pair.rejected) for part in (x.ids, x.labels, x.source)]
    return xxhash.xxh3_64_intdigest(np.array([x for part in parts for x in (len(part), *part)], "<i4").tobytes())
