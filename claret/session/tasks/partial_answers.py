"""Keeps the answers of a long run as they come, so that one that is stopped can go on."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from claret.errors import InputError, warn
from claret.runtime.model.files import FilePath, make_folder
from claret.session.tasks.answer_files import to_json
from claret.session.tasks.answers import Answers

_Fields = Mapping[str, Any]

CHECKSUM = "claret.checksum"  # in a kept line: that of its file or its batch, since names may repeat and data change

_RUN = "claret.run"  # the key of the first line
_REMEDY = "move or delete that file to start again"


class PartialFile:
    """A JSONL file that grows as a run goes on. Its first line says what the answers depend on.

    Attributes:
        path: Without one, nothing is kept.
        describe_run: Gives that line's settings. Only a run that reads or writes the file waits for it.
        is_used: Whether this run has taken the file as its own.
    """

    describe_run: Callable[[], _Fields]

    def __init__(self, path: Path | None = None, resumes: bool = False) -> None:
        self.path = path
        self.is_used = False
        self._resumes = resumes

    @property
    def exists(self) -> bool:
        return bool(self.path and self.path.exists())

    def read(self, take: Callable[[Any], None]) -> None:
        """Give `take` each record of an earlier run."""
        self.is_used = True
        if not self.path or not self.exists:
            return
        if not self._resumes:
            raise InputError(f"{self.path} has the answers of a run that was stopped; pass --resume, or {_REMEDY}")
        with self.path.open("r+b") as file:
            whole = 0
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # a run that was killed may have left half a line
                    break
                whole += len(line)
                if number == 1:
                    self._check_run(line)
                    continue
                try:
                    take(json.loads(line))
                except (ValueError, TypeError, LookupError):
                    raise InputError(f"{self.path}: line {number} is for other input or options; {_REMEDY}") from None
            file.truncate(whole)

    def append(self, lines: Iterable[str]) -> None:
        if not self.path:
            return
        make_folder(self.path.parent)
        first = [] if self.exists and self.path.stat().st_size else [json.dumps({_RUN: self.describe_run()})]
        text = "".join(f"{line}\n" for line in (*first, *lines))
        try:
            with self.path.open("ab") as file:
                file.write(text.encode(errors="backslashreplace"))
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror or error}") from error

    def remove(self) -> None:
        """A task that keeps nothing leaves what another has kept."""
        if self.path and self.is_used:
            self.path.unlink(missing_ok=True)

    def _check_run(self, line: bytes) -> None:
        now = self.describe_run()
        try:
            change = _find_change(json.loads(line)[_RUN], now)
        except (ValueError, TypeError, LookupError):
            raise InputError(f"{self.path} does not say which model and options answered it; {_REMEDY}") from None
        if change:
            raise InputError(f"cannot resume: {self.path} was answered {change}; repeat that command, or {_REMEDY}")


class PartialAnswers(PartialFile):
    """The rows with their results, in the order in which they were answered."""

    def restore(self, rows: Sequence[_Fields], names: Sequence[str]) -> dict[int, dict[str, Any]]:
        """The results of these names that an earlier run has left, by the places of their rows."""
        blank = dict.fromkeys(names)
        places = defaultdict(list)
        for at in reversed(range(len(rows) if self.exists else 0)):
            places[to_json(_join(rows[at], blank))].append(at)
        results = {}

        def take(record: Any) -> None:
            results[places[to_json(record | blank)].pop()] = {name: record[name] for name in names}

        self.read(take)
        return results

    def add(self, answered: Sequence[tuple[_Fields, _Fields]]) -> None:
        """Keep some rows with their results."""
        self.append(to_json(_join(row, results)) for row, results in answered)


def check_resumable(resume: bool, output: FilePath | None) -> None:
    if resume and not output:
        raise InputError("--resume needs the --output of the run that was stopped")


@contextlib.contextmanager
def keeping(partials: Sequence[PartialFile]) -> Iterator[None]:
    """The files go only once the block has written the output."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if kept := next((x.path for x in partials if x.is_used and x.exists), None):
            warn(f"the answers so far are in {kept}; to go on, run the same command with --resume")
        raise
    for partial in partials:
        partial.remove()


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
