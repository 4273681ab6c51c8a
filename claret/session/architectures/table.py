"""The families that claret builds, by config.json's `model_type`."""

import pkgutil

from claret.session.architectures.family import Family

# A file of this folder, and the Family in it. Only the one that is asked for gets imported.
FAMILIES = {
    "llama": "llama:FAMILY",
    "mistral": "mistral:FAMILY",
    "qwen2": "qwen:QWEN2",
    "qwen3": "qwen:QWEN3",
    "gemma2": "gemma:GEMMA2",
    "gemma3_text": "gemma:GEMMA3",
    "phi3": "phi3:FAMILY",
    "smollm3": "smollm3:FAMILY",
    "gpt2": "gpt2:FAMILY",
    "bert": "bert:FAMILY",
    "roberta": "roberta:ROBERTA",
    "xlm-roberta": "roberta:XLM_ROBERTA",
    "distilbert": "distilbert:FAMILY",
    "mpnet": "mpnet:FAMILY",
    "modernbert": "modernbert:FAMILY",
    "t5": "t5:FAMILY",
    "whisper": "whisper:FAMILY",
    "vit": "vit:FAMILY",
    "dinov2": "dinov2:FAMILY",
    "resnet": "resnet:FAMILY",
    "convnext": "convnext:FAMILY",
    "segformer": "segformer:FAMILY",
}


def family_named(model_type: str) -> Family:
    family: Family = pkgutil.resolve_name(f"{__package__}.{FAMILIES[model_type]}")
    return family
