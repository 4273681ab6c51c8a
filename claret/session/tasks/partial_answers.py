"""Keeps the answers of a long run as they come, so that one that is stopped can go on."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model.files import make_folder
from claret.session.tasks.answer_files import partial_file, to_json
from claret.session.tasks.answers import Answers

_Fields = Mapping[str, Any]


class PartialAnswers:
    """A JSONL file beside the output or in its folder, with the rows in the order in which they were answered.

    Without an output, nothing is kept.
    """

    def __init__(self, output: Path | None = None, resumes: bool = False) -> None:
        if resumes and not output:
            raise InputError("--resume needs the --output of the run that was stopped")
        self.path = output and partial_file(output)
        self._resumes = resumes
        self._is_used = False

    @property
    def exists(self) -> bool:
        return bool(self.path and self.path.exists())

    def restore(self, rows: Sequence[_Fields], names: Sequence[str]) -> dict[int, dict[str, Any]]:
        """The results of these names that an earlier run has left, by the places of their rows."""
        self._is_used = True
        if not self.path or not self.exists:
            return {}
        remedy = "delete that file to start again"
        if not self._resumes:
            raise InputError(f"{self.path} has the answers of a run that was stopped; pass --resume, or {remedy}")
        blank = dict.fromkeys(names)
        places = defaultdict(list)
        for at in reversed(range(len(rows))):
            places[to_json(_join(rows[at], blank))].append(at)
        results = {}
        with self.path.open("r+b") as file:
            whole = file.read().rpartition(b"\n")[0]  # a run that was killed may have left half a line
            for number, line in enumerate(whole.splitlines(), 1):
                try:
                    record = json.loads(line)
                    results[places[to_json(record | blank)].pop()] = {name: record[name] for name in names}
                except (ValueError, TypeError, LookupError):
                    raise InputError(f"{self.path}: line {number} is for other input or options; {remedy}") from None
            file.truncate(len(whole) + bool(whole))
        return results

    def add(self, answered: Sequence[tuple[_Fields, _Fields]]) -> None:
        """Keep some rows with their results."""
        if not self.path:
            return
        text = "".join(f"{to_json(_join(row, results))}\n" for row, results in answered)
        make_folder(self.path.parent)
        try:
            with self.path.open("ab") as file:
                file.write(text.encode(errors="backslashreplace"))
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror or error}") from error

    def remove(self) -> None:
        """A task that keeps no answers leaves those of another."""
        if self.path and self._is_used:
            self.path.unlink(missing_ok=True)


def _join(row: _Fields, results: _Fields) -> dict[str, Any]:
    return next(Answers({}, rows=[row]).join({name: [value] for name, value in results.items()}))
