"""Prints the answers of `claret run`."""

import sys

from claret.session.cli import reports
from claret.session.tasks.answer_files import format_table
from claret.session.tasks.answers import Answers


def print_answers(answers: Answers, is_written: bool) -> None:
    """A line for each input, or else a table, or else the outputs. Only files get lines once answers are written."""
    for note in answers.notes:
        print(reports.printable(note))
    if answers.lines is not None and (answers.names or not is_written):
        for at, line in enumerate(answers.lines):
            print(reports.printable(f"{answers.names[at] if answers.names else f'row {at + 1}'}: {line}"))
    elif not answers.rows:
        reports.print_outputs(answers.outputs, with_values=not is_written)
    elif not is_written:
        table = "".join(format_table(answers, ","))
        print("\n".join(map(reports.printable, table.splitlines())) if sys.stdout.isatty() else table.rstrip())
