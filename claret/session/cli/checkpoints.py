"""The part of `claret convert` that writes a checkpoint as a folder."""

from pathlib import Path

import claret
from claret.runtime.model.files import FOLDER_FORMAT
from claret.session.tasks.pipelines import checkpoint_folder, onnx_folder


def convert_checkpoint(source: Path, target: Path, format: str, weights: str | None) -> None:
    if format == FOLDER_FORMAT:
        checkpoint_folder.write(claret.load(source), target, storage=weights)
    else:
        onnx_folder.write(source, target, weights)
    print(f"wrote {target}: {sum(x.stat().st_size for x in target.rglob('*') if x.is_file()):,} bytes")
