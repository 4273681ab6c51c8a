"""The part of `claret convert` that writes a checkpoint as a folder, or as a GGUF file."""

from pathlib import Path

import claret
from claret.runtime.model.files import FOLDER_FORMAT
from claret.session.tasks.pipelines import checkpoint_folder, gguf_output, onnx_folder


def convert_checkpoint(source: Path, target: Path, format: str, weights: str | None) -> None:
    if format == FOLDER_FORMAT:
        checkpoint_folder.write(claret.load(source), target, storage=weights)
    elif format == "gguf":
        gguf_output.write(claret.load(source), target, weights)
    else:
        onnx_folder.write(source, target, weights)
    print(f"wrote {target}: {sum(x.stat().st_size for x in (target, *target.rglob('*')) if x.is_file()):,} bytes")
