"""Writes a model as a folder that transformers loads: its weights, labels, tokenizer and image settings."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model import sources
from claret.runtime.model.files import FilePath, make_folder, replacing
from claret.runtime.model.formats import pretrained
from claret.runtime.model.model import Model
from claret.session.architectures import saving
from claret.session.architectures.new_head import label_settings
from claret.session.data import image_settings
from claret.session.data.mask_legend import LEGEND_FILE, recorded_legend
from claret.session.data.model_settings import recorded_names
from claret.session.tasks.pipelines import scaling
from claret.session.tasks.pipelines.pipeline import head_config
from claret.session.tasks.text.folder import json_bytes
from claret.session.tasks.text.replacement import replacing_files
from claret.session.training.fit.batches import CLASSES, MASKS

_OWN_WEIGHTS = pretrained.WEIGHTS, pretrained.INDEX, "model-*-of-*.safetensors"
_OTHER_WEIGHTS = "pytorch_model*.bin", "tf_model.h5", "flax_model.msgpack", "*.gguf"


def check_target(model: Model, target: FilePath) -> None:
    """Refuse a place where saving would destroy other files, or leave one that could be taken for this model."""
    folder = Path(target)
    nearest = next(x for x in (folder, *folder.absolute().parents) if x.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write the folder {folder}: {nearest} is a file, or read-only")
    source = saving.source_folder(model)
    if source and folder.exists() and any(map(folder.samefile, (source, sources.top_folder(source)))):
        raise InputError(f"{folder} is the model's own folder; write the tuned one elsewhere")
    if others := sources.models_in(folder) + _files_like(folder, _OTHER_WEIGHTS):
        raise InputError(f"{folder} holds another model, {others[0].name}; choose an empty folder")
    if (settings := sources.companions(folder)) and not _files_like(folder, _OWN_WEIGHTS):
        raise InputError(f"{folder} has a {settings[0].name} of its own; choose an empty folder")
    for file in _files_like(folder, _OWN_WEIGHTS):
        model.extras.origin.check_unneeded(file)


def write(
    model: Model,
    target: FilePath,
    changes: Mapping[str, Mapping[str, Any]] | None = None,
    files: Mapping[Path, bytes] | None = None,
    storage: str | None = None,
) -> None:
    """Write the folder. It replaces an earlier checkpoint there whole.

    Args:
        changes: New entries for JSON files, by their names.
        files: Other contents for files, by their paths in the model's own folder.
        storage: The type of all weights. By default each has the one that it came in.
    """
    if storage not in (None, *saving.FLOAT_TYPES):
        raise InputError(f"transformers' weights are {', '.join(saving.FLOAT_TYPES)}, not {storage!r}")
    check_target(model, target)
    changes = dict(changes or {})
    settings = {**changes.pop(pretrained.CONFIG, {}), **_label_changes(model)}
    root = saving.source_folder(model)
    top = root and sources.top_folder(root)
    contents = _companion_contents(top, files or {}) if top else {}
    if source := (gguf := saving.source_gguf(model)) and sources.read_pretrained(gguf):
        contents = source.embedded_files()
    inside = root.relative_to(top) if root and top else Path()
    if root and _has_new_classifier(model, root):  # sentence-transformers' modules would follow its logits
        own = (place for place in contents if place.parent == inside and "sentence_" not in place.name)
        contents = {Path(place.name): contents[place] for place in own if place.name != sources.MODULES}
        inside = Path()
    for name, entries in changes.items():
        place = Path(name) if Path(name) in contents else inside / name
        contents[place] = json_bytes(json.loads(contents.get(place, b"{}")) | dict(entries))
    if processor := image_settings.processor_for(model):
        if MASKS in model.metadata and (legend := recorded_legend(model)):
            processor["do_reduce_labels"] = legend.is_reduced
            contents[inside / LEGEND_FILE] = legend.to_json().encode()
        contents.pop(inside / "processor_config.json", None)
        contents[inside / "preprocessor_config.json"] = json_bytes(processor)

    folder = Path(target)
    with replacing_files(folder, _files_like(folder, _OWN_WEIGHTS) + sources.companions(folder)) as draft:
        make_folder(draft / inside)
        with replacing(draft / inside / pretrained.WEIGHTS) as file:
            config = saving.write_weights(file, scaling.fold_output_scale(model), settings, storage)
        for place, content in (contents | {inside / pretrained.CONFIG: json_bytes(config)}).items():
            make_folder((draft / place).parent)
            with replacing(draft / place) as file:
                file.write(content)


def _companion_contents(top: Path, files: Mapping[Path, bytes]) -> dict[Path, bytes]:
    """By their places in the folder. Those of an ONNX export beside the checkpoint stay behind."""
    own = (x for x in sources.companions(top) if x.parent != top / "onnx" and x.name != "genai_config.json")
    contents = {path: path.read_bytes() for path in own} | dict(files)
    return {Path(os.path.relpath(path, top)): content for path, content in contents.items()}


def _has_new_classifier(model: Model, root: Path) -> bool:
    (architecture,) = saving.settings_of(model)["architectures"]
    return architecture.endswith("Classification") and [architecture] != pretrained.read_config(root).get(
        "architectures"
    )


def _label_changes(model: Model) -> dict[str, Any]:
    """The entries of config.json for the head as it has been trained. It has a label for each output."""
    published = saving.settings_of(model)
    segments = published["architectures"][0].endswith("Segmentation")
    if not (segments or published["architectures"][0].endswith("Classification")):
        return {}
    count = next((spec.shape[1 if segments else -1] for spec in model.outputs if spec.shape), None)
    entries = head_config(model, {})
    names = list(entries.get("id2label", {}).values())
    if not isinstance(count, int):
        count = len(names or published.get("id2label") or range(2))
    has_same_count = count == (len(published.get("id2label") or ()) or published.get("num_labels") or 2)
    if not names and has_same_count and recorded_names(model, CLASSES) != []:
        return {}
    if len(names) != count:
        placeholders = label_settings(count)["label2id"]
        names = names[-count:] + list(placeholders)[len(names) :]  # a lone logit is that of the second of two classes
        entries |= {
            "id2label": {str(at): name for at, name in enumerate(names)},
            "label2id": {name: at for at, name in enumerate(names)},
        }
        if count == 1 or "problem_type" not in entries:
            entries["problem_type"] = None
    if "pixel_values" in (spec.name for spec in model.inputs):
        entries.pop("sentence_transformers", None)
    if segments:
        entries.pop("problem_type", None)
    return entries | {key: count for key in ("num_labels", "_num_labels") if key in published}


def _files_like(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [file for pattern in patterns for file in sources.transformer_folder(folder).glob(pattern)]
