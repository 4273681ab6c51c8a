"""Leaves out of a checkpoint the tensors that its base model's file has, and puts them back."""

import json
import os
from collections import ChainMap
from pathlib import Path

import onnx

from claret.errors import ModelError
from claret.runtime.model import payloads as stores
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.files import FilePath
from claret.runtime.model.payloads import Payloads

_METADATA = "claret.base"


def without(skeleton: onnx.ModelProto, base: Payloads, path: str) -> onnx.ModelProto:
    """Each such tensor is left empty, with its shape and its hash in the metadata."""
    result, missing = stores.copy_proto(skeleton), {}
    for at, tensor in enumerate(stores.tensors_in(result)):
        if (key := stores.key_of(tensor)) and key in base:
            missing[at] = key, list(tensor.dims)
            tensor.dims[:] = [0]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    result.metadata_props.add(key=_METADATA, value=json.dumps({"path": path, "tensors": missing}))
    return result


def name_for(base: FilePath, checkpoint: FilePath | None) -> str:
    """The base's path as the checkpoint records it: relative to itself, so that the two can move together."""
    if os.fspath(base).startswith("hf:"):
        return os.fspath(base)
    path = Path(base).absolute()
    path = path.parent.resolve() / path.name  # a link in the hub's cache has a better name than its target
    if checkpoint is None or path.anchor != Path(checkpoint).resolve().anchor:
        return str(path)
    return Path(os.path.relpath(path, Path(checkpoint).resolve().parent)).as_posix()


def path_of(skeleton: onnx.ModelProto, checkpoint: Path | None) -> str | None:
    """The base's path, if the file has one. It starts at the file's real folder, or else at that of a link to it."""
    if not (record := next((x.value for x in skeleton.metadata_props if x.key == _METADATA), None)):
        return None
    path = str(json.loads(record)["path"])
    if path.startswith("hf:") or checkpoint is None:
        return path
    beside_target = checkpoint.resolve().parent / path
    return str(beside_target if beside_target.exists() else checkpoint.parent / path)


def restore(skeleton: onnx.ModelProto, payloads: Payloads, base: Payloads, name: str) -> Payloads:
    record = json.loads(next(x.value for x in skeleton.metadata_props if x.key == _METADATA))
    for at, tensor in enumerate(stores.tensors_in(skeleton)):
        if found := record["tensors"].get(str(at)):
            if found[0] not in base:
                raise ModelError(f"{name} needs {tensor.name!r} from {record['path']}, but that has other values now")
            tensor.dims[:] = found[1]
            tensor.ClearField("raw_data")
            stores.mark(tensor, found[0])
    keep_only(skeleton.metadata_props, lambda entry: entry.key != _METADATA)
    return stores.used_by(skeleton, ChainMap(payloads, base))  # type: ignore[arg-type]
