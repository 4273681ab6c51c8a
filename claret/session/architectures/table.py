"""The families that claret builds, by config.json's `model_type`."""

import pkgutil

from claret.session.architectures.family import Family

# A file of this folder, and the Family in it. Only the one that is asked for gets imported.
FAMILIES = {
    "llama": "llama:FAMILY",
}


def family_named(model_type: str) -> Family:
    family: Family = pkgutil.resolve_name(f"{__package__}.{FAMILIES[model_type]}")
    return family
