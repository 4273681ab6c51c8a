"""Finds a model's file, given a folder or a name on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path, PurePosixPath

from claret.errors import ModelError
from claret.runtime.model.files import FilePath

# What a tokenizer and the runtimes read beside a model.
COMPANIONS = (
    "config.json", "genai_config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json", "vocab.json",
    "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "preprocessor_config.json",
    "sentence_bert_config.json", "1_Pooling/config.json",
)  # fmt: skip

_USUAL_NAMES = "model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"
_HUB_NAME = re.compile(r"hf:/+([^/]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?")  # a Path has only one slash after the colon


def locate(source: FilePath) -> Path:
    """Any other path is returned as it is."""
    path = _downloaded(*found.groups()) if (found := _HUB_NAME.fullmatch(os.fspath(source))) else Path(source)
    return _model_in(path, os.fspath(source)) if path.is_dir() else path


def encoder_beside(decoder: PurePosixPath | Path) -> str:
    """The file's name, as optimum and transformers.js write it."""
    return re.sub(r"decoder(_with_past)?_model(_merged)?", "encoder_model", decoder.name)


def _model_in(folder: Path, name: str) -> Path:
    usual = [place / file for place in (folder, folder / "onnx") for file in _USUAL_NAMES]
    if (settings := folder / "genai_config.json").is_file():
        try:
            usual.insert(0, folder / Path(json.loads(settings.read_bytes())["model"]["decoder"]["filename"]).name)
        except (ValueError, LookupError, TypeError) as error:
            raise ModelError(f"{settings} does not name a decoder's file: {error!r}") from error
    others = [
        x for x in sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]) if not x.name.startswith("encoder_")
    ]
    if found := next(filter(Path.is_file, usual), others[0] if len(others) == 1 else None):
        return found
    listed = ", ".join(str(x.relative_to(folder)) for x in others)
    advice = f"name one of its files: {listed}" if others else "name its file, or export it to ONNX first"
    raise ModelError(f"{name} has no model.onnx; {advice}")


def _downloaded(repository: str, revision: str | None, inside: str | None) -> Path:
    import huggingface_hub

    path = PurePosixPath(inside or "")
    models = [path] if path.suffix == ".onnx" else [x / y for x in (path, path / "onnx") for y in _USUAL_NAMES[:2]]
    models += [x.with_name(encoder_beside(x)) for x in models]
    patterns = [f"{x}*" for x in models] + [str(x / y) for x in {path, *path.parents} for y in COMPANIONS] + [str(path)]
    try:
        return Path(
            str(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns)), path
        )
    except Exception as error:  # its HTTP library's own are among them
        raise ModelError(f"cannot download {repository} from the Hugging Face hub: {str(error).strip()}") from error
