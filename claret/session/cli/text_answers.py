"""`claret run` on a text model: a label, an embedding or an answer for each row."""

import csv
import io
import sys
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model.files import replacing
from claret.runtime.model.formats.text_files import as_cell, folded
from claret.session.cli import reports
from claret.session.data import arrays, loading
from claret.session.data.rows import Row, text_fields
from claret.session.tasks.language_model import LanguageModel
from claret.session.tasks.text_encoder import TextEncoder
from claret.session.training.fit.batches import COLUMNS

_TABLES, _ARRAYS = (".csv", ".tsv"), (".npy", ".npz")


def answer_rows(
    model: TextEncoder | LanguageModel, rows: list[Row], text: list[str], output: Path | None, batch_size: int | None
) -> None:
    suffix = output.suffix.lower() if output else ".csv"
    is_encoder = isinstance(model, TextEncoder)
    if suffix not in (allowed := _TABLES + _ARRAYS if is_encoder else _TABLES):
        raise InputError(f"cannot tell a format from the name {output}: end it in {' or '.join(allowed)}")
    usual = (loading.stored(model.model, COLUMNS) or []) if is_encoder else ["prompt"]
    fields = text_fields(rows[0], text or (usual if all(map(rows[0].has, usual)) else []), 1, ["label"])
    if len(fields) > (2 if is_encoder else 1):
        raise InputError(f"this model takes {'one or two texts' if is_encoder else 'one text'} a row, not {fields}")
    results: dict[str, Any]
    if isinstance(model, LanguageModel):
        results = {"answer": model.generate([row.text(fields[0]) for row in rows], batch_size=batch_size or 8)}
    else:
        values, results = model.answers(rows, fields, batch_size or 32)
        if output and suffix in _ARRAYS:
            arrays.write_arrays(output, {"logits" if model.has_head else "embedding": values})
            print(f"wrote {output}")
            return
    table = _table(rows, results, "\t" if suffix == ".tsv" else ",")
    if not output:
        print("\n".join(map(reports.printable, table.splitlines())) if sys.stdout.isatty() else table.rstrip())
        return
    with replacing(output) as file:
        file.write(table.encode())
    print(f"wrote {output}")


def _table(rows: list[Row], results: dict[str, Any], delimiter: str) -> str:
    """The rows' own fields come first. One that has a result's name is kept under another."""
    own = list(dict.fromkeys(name for row in rows for name in row.fields))
    taken = set(map(folded, results))
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerow(map(as_cell, [*(f"given_{name}" if folded(name) in taken else name for name in own), *results]))
    for at, row in enumerate(rows):
        cells = [*(row.fields.get(name, "") for name in own), *(column[at] for column in results.values())]
        writer.writerow(as_cell(str(cell)) for cell in cells)
    return text.getvalue()
