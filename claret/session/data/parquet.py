"""Reads Parquet files, and the Arrow files that Hugging Face's datasets saves."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from claret.errors import InputError, missing_extra
from claret.session.data.csv_layout import BETWEEN_CELLS
from claret.session.data.csv_table import Table

SUFFIXES = (".parquet", ".arrow")

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def read_records(path: Path) -> Iterator[tuple[dict[str, Any], dict[str, list[str]]]]:
    """Each row's fields, and the names of the classes by column. A class's number is replaced by its name."""
    for batch, classes in _read_batches(path):
        for fields in batch.to_pylist():
            yield fields | {name: _name_classes(fields[name], names) for name, names in classes.items()}, classes


def read_parquet_table(paths: Sequence[Path]) -> Table:
    """The shards as one CSV file would hold them, so that both get the same checks and messages."""
    header: list[str] = []
    records: list[str] = []
    for path in paths:
        for batch, classes in _read_batches(path):
            if header and header != batch.column_names:
                raise InputError(f"{path} has other columns than {paths[0]}")
            header = batch.column_names
            columns = (_as_text(column, classes.get(name)) for name, column in zip(header, batch.columns, strict=True))
            records += map(BETWEEN_CELLS.join, zip(*columns, strict=True))
    whole = paths[0] if len(paths) == 1 else Path(f"{paths[0]} to {paths[-1].name}")
    if not records:
        raise InputError(f"{whole} holds no rows")
    return Table(whole, header, records, ",", range(1, len(records) + 1), list(range(len(header))), classes)


def _read_batches(path: Path) -> Iterator[tuple[Any, dict[str, list[str]]]]:
    """A few rows at a time, without the row numbers that pandas adds."""
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra("parquet", f"reading {path}") from error
    is_arrow = path.suffix.lower() == ".arrow"
    try:
        with path.open("rb") as file:
            if is_arrow:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            else:
                reader = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                batches = reader.iter_batches(_BATCH_ROWS, use_threads=False)
                schema = reader.schema_arrow
            classes = _find_classes(schema)
            kept = [at for at, name in enumerate(schema.names) if not re.fullmatch(r"__index_level_\d+__", name)]
            binary = [at for at, kind in enumerate(schema.types) if kind in (pa.binary(), pa.large_binary())]
            for batch in batches:
                batch.validate(full=True)
                for at in binary:  # some writers do not mark text as such
                    with contextlib.suppress(pa.ArrowInvalid):
                        batch = batch.set_column(at, schema.names[at], batch.column(at).cast(pa.large_string()))
                yield batch.select(kept), classes
    except (OSError, ValueError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as {'Arrow' if is_arrow else 'Parquet'}: {cause}") from error


def _find_classes(schema: Any) -> dict[str, list[str]]:
    """The names of each ClassLabel column, or column of lists of them, as datasets records its features."""
    classes = {}
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(inner, dict) and inner.get("_type") == "ClassLabel" and name in schema.names:
                classes[name] = list(map(str, inner["names"]))
    return classes


def _name_classes(value: Any, names: list[str]) -> Any:
    """-1 stands for no label."""
    if isinstance(value, list):
        return [_name_classes(item, names) for item in value]
    return None if value == -1 else names[value] if isinstance(value, int) and 0 <= value < len(names) else value


def _as_text(column: Any, classes: list[str] | None) -> list[str]:
    if not classes:
        with contextlib.suppress(NotImplementedError, ValueError):  # such as lists
            cells: list[str] = column.cast("string").fill_null("").to_pylist()
            if BETWEEN_CELLS not in "".join(cells):
                return cells
    values = _name_classes(column.to_pylist(), classes) if classes else column.to_pylist()
    return ["" if value is None else str(value).replace(BETWEEN_CELLS, "\ufffd") for value in values]
