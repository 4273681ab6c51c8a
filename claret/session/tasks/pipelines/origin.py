"""What PEFT must be told of the PyTorch model that a text model was exported from."""

import os
from pathlib import Path

from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.lora.parameters import ATTACHED_HEAD
from claret.runtime.model.transforms.lora.to_peft import Origin
from claret.session.architectures.saving import is_pretrained, settings_of
from claret.session.tasks.generation.decoder import ENCODER_FEATURES, ENCODER_IDS
from claret.session.tasks.text.folder import Folder

_PYTORCH_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def family_of(folder: Folder) -> str:
    return str(folder.setting("model_type", "type") or "")


def origin_of(folder: Folder, model: Model, base_name: FilePath | None) -> Origin:
    """Without a `base_name`, the folder is asked for one."""
    config = {"base_model_name_or_path": os.fspath(base_name)} if base_name else _base_of(folder)
    architecture = (
        settings_of(model)["architectures"] if is_pretrained(model) else folder.setting("architectures") or [""]
    )[0]
    if any(spec.name == ENCODER_FEATURES for spec in model.inputs):  # PEFT's tasks all pass input_ids
        mapping = {"base_model_class": "WhisperForConditionalGeneration", "parent_library": "transformers"}
        return Origin(family_of(folder), architecture, None, {**config, "auto_mapping": mapping})
    task = _task_of(model, architecture)
    return Origin(family_of(folder), architecture or "AutoModelForSequenceClassification", task, config)


def _task_of(model: Model, architecture: str) -> str:
    """No class of transformers has the head that claret attaches, so for PEFT that model ends before it."""
    logits = next((spec for spec in model.outputs if spec.name == "logits"), None)
    if not logits or any(name.startswith(f"{ATTACHED_HEAD}.classifier.") for name in model.weights):
        return "FEATURE_EXTRACTION"
    if len(logits.shape or ()) == 2:
        return "SEQ_CLS"
    if architecture.endswith("ForTokenClassification"):
        return "TOKEN_CLS"
    return "SEQ_2_SEQ_LM" if any(spec.name == ENCODER_IDS for spec in model.inputs) else "CAUSAL_LM"


def _base_of(folder: Folder) -> dict[str, str]:
    """PyTorch's weights beside the model count first: a tuned model's _name_or_path is often that of its own base."""
    if on_hub := _hub_base(folder.top):
        return on_hub
    has_weights = any((folder.root / name).is_file() for name in _PYTORCH_WEIGHTS)
    named = None if has_weights else folder.setting("_name_or_path")
    return {"base_model_name_or_path": named or os.path.abspath(folder.root)}


def _hub_base(top: Path) -> dict[str, str] | None:
    """The repository that this folder of the hub's cache comes from, if that has PyTorch's weights."""
    kind, _, name = top.parent.parent.name.partition("--")
    if kind != "models" or top.parent.name != "snapshots":
        return None
    import huggingface_hub

    repository = name.replace("--", "/")
    try:
        files = [entry.path for entry in huggingface_hub.get_cached_repo_tree(repository, revision=top.name)]
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        files = os.listdir(top)
    if set(files).isdisjoint(_PYTORCH_WEIGHTS):
        return None
    return {"base_model_name_or_path": repository, "revision": top.name}
