"""Keeps the answers of a long run as they come, so that one that is stopped can go on."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model.files import make_folder
from claret.session.tasks.answer_files import partial_file, to_json
from claret.session.tasks.answers import Answers

_Fields = Mapping[str, Any]

_RUN = "claret.run"  # the key of the first line
_REMEDY = "move or delete that file to start again"


class PartialAnswers:
    """A JSONL file beside the output or in its folder, with the rows in the order in which they were answered.

    Its first line says what the answers depend on. Without an output, nothing is kept.

    Attributes:
        describe_run: Gives that line's settings. Only a task that keeps answers waits for it.
    """

    describe_run: Callable[[], _Fields]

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
        if not self.path:
            return {}
        self._run = self.describe_run()
        if not self.exists:
            return {}
        if not self._resumes:
            raise InputError(f"{self.path} has the answers of a run that was stopped; pass --resume, or {_REMEDY}")
        blank = dict.fromkeys(names)
        places = defaultdict(list)
        for at in reversed(range(len(rows))):
            places[to_json(_join(rows[at], blank))].append(at)
        results = {}
        with self.path.open("r+b") as file:
            whole = file.read().rpartition(b"\n")[0]  # a run that was killed may have left half a line
            lines = whole.splitlines()
            if lines:
                self._check_run(lines[0])
            for number, line in enumerate(lines[1:], 2):
                try:
                    record = json.loads(line)
                    results[places[to_json(record | blank)].pop()] = {name: record[name] for name in names}
                except (ValueError, TypeError, LookupError):
                    raise InputError(f"{self.path}: line {number} is for other input or options; {_REMEDY}") from None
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
                first = "" if file.tell() else f"{json.dumps({_RUN: self._run})}\n"
                file.write((first + text).encode(errors="backslashreplace"))
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror or error}") from error

    def remove(self) -> None:
        """A task that keeps no answers leaves those of another."""
        if self.path and self._is_used:
            self.path.unlink(missing_ok=True)

    def _check_run(self, line: bytes) -> None:
        try:
            change = _find_change(json.loads(line)[_RUN], self._run)
        except (ValueError, TypeError, LookupError):
            raise InputError(f"{self.path} does not say which model and options answered it; {_REMEDY}") from None
        if change:
            raise InputError(f"cannot resume: {self.path} was answered {change}; repeat that command, or {_REMEDY}")


def _find_change(then: _Fields, now: _Fields) -> str | None:
    """How an earlier run differs, in words that follow "was answered"."""
    if then["model"] != now["model"]:
        return "by another model"
    if then["adapter"] != now["adapter"]:
        kind = "without an" if not then["adapter"] else "with another" if now["adapter"] else "with an"
        return f"{kind} --adapter"
    if name := _first_difference(then["files"], now["files"]):
        return f"by the model with another {name}"
    if name := _first_difference(then["options"], now["options"]):
        return f"{_describe_option(name, then['options'])}, but this run is {_describe_option(name, now['options'])}"
    return None


def _first_difference(first: _Fields, second: _Fields) -> str | None:
    return next((name for name in {**first, **second} if first.get(name) != second.get(name)), None)


def _describe_option(name: str, options: _Fields) -> str:
    flag = name.replace("_", "-")
    if isinstance(value := options.get(name), bool):
        return f"with --{flag}" if value else f"with --no-{flag}"
    return f"without --{flag}" if value is None else f"with --{flag} {value!r:.80}"


def _join(row: _Fields, results: _Fields) -> dict[str, Any]:
    return next(Answers({}, rows=[row]).join({name: [value] for name, value in results.items()}))
