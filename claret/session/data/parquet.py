"""Reads Parquet files."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from claret.errors import InputError
from claret.session.data.arrow import from_texts
from claret.session.data.csv_table import Table


def read_parquet(path: Path) -> pa.Table:
    """The file's columns, without the row numbers that pandas adds."""
    try:
        with path.open("rb") as file:
            columns = pyarrow.parquet.ParquetFile(file).read(use_threads=False)
        columns.validate(full=True)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {getattr(error, 'strerror', None) or error}") from error
    if not columns.num_rows:
        raise InputError(f"{path} holds no rows")
    for at, field in enumerate(columns.schema):
        if field.type in (pa.binary(), pa.large_binary()):  # some writers do not mark text as such
            with contextlib.suppress(pa.ArrowInvalid):
                columns = columns.set_column(at, field.name, columns.column(at).cast(pa.large_string()))
    names = columns.column_names
    return columns.select([at for at, name in enumerate(names) if not re.fullmatch(r"__index_level_\d+__", name)])


def read_parquet_table(path: Path) -> Table:
    """The file as a CSV file would hold it, so that both get the same checks and messages."""
    columns = read_parquet(path)
    cells = pa.table([_as_text(column) for column in columns.columns], columns.column_names)
    rows = np.arange(1, cells.num_rows + 1)
    return Table(path, columns.column_names, cells, ",", rows, list(range(1, cells.num_columns + 1)))


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(pa.string()).fill_null("")
    except pa.ArrowException:  # such as lists
        return pa.chunked_array([from_texts(["" if value is None else str(value) for value in column.to_pylist()])])
