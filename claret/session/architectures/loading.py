"""Builds the Model that a checkpoint's settings describe, with the checkpoint's tensors as its weights."""

import dataclasses
import fnmatch
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, ModelError, suggest, warn
from claret.geometry import Array, Shape
from claret.runtime.model import sources
from claret.runtime.model.declarations import set_property
from claret.runtime.model.extras import Extras
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.pretrained import CONFIG, METADATA, WEIGHTS, Pretrained
from claret.runtime.model.mapping import release_pages
from claret.runtime.model.model import Model
from claret.runtime.model.origins import origin_at
from claret.runtime.model.payloads import Fetched
from claret.session.architectures.family import Family, Graph, untied_settings
from claret.session.architectures.table import FAMILIES, family_named
from claret.session.nn import graph as graphs
from claret.session.nn.expression import WEIGHT, Scope, expressions_behind
from claret.session.nn.tensor import expression_of
from claret.session.nn.weights import Weights

_THROUGH_ONNX = "export it to ONNX, as with `optimum-cli export onnx --model NAME FOLDER`, and pass that folder"
_COUNTS_LAYERS = re.compile(r"(^n_|^num_).*(layers?|stages)$|^depths$")
_CLASS_NAME = re.compile(r"(?P<stem>.+?)(?P<ending>For[A-Z]\w+|Model)")
_CHUNK = 1 << 20  # values that are compared at once


def find_class(settings: Mapping[str, Any], file: FilePath) -> tuple[Family, str]:
    """The family and the class that config.json names. Without a name, it is the class that has no head."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        what = f"is of the family {model_type!r}, which claret does not build" if model_type else "has no model_type"
        raise ModelError(f"{file} {what}; {_THROUGH_ONNX}. The families are {', '.join(FAMILIES)}")
    family = family_named(model_type)
    named = settings.get("architectures") or [family.base]
    name = str(named[0] if isinstance(named, list) else named)
    if name not in family.classes:
        name = _own_class_like(name, family) or name
    if name not in family.classes:
        raise ModelError(
            f"{file} names the class {name}, which claret does not build; {_THROUGH_ONNX}. "
            f"The classes of {model_type} are {', '.join(family.classes)}"
        )
    return family, name


def _own_class_like(name: str, family: Family) -> str | None:
    """transformers goes by model_type, so published files get away with LLaMAForCausalLM, or another family's class."""
    parts = _CLASS_NAME.fullmatch(name)
    stems = {re.sub("[-_]", "", model_type) for model_type in FAMILIES}
    return family.class_for(parts["ending"]) if parts and parts["stem"].lower() in stems else None


def class_of(source: Pretrained) -> tuple[Family, str]:
    """The checkpoint's family and class. sentence-transformers leaves out a head that config.json may still name."""
    family, name = find_class(source.config, _settings_file(source))
    is_listed = (sources.top_folder(source.folder) / sources.MODULES).is_file()
    is_bare = is_listed and not any(key.startswith(f"{family.prefix}.") for key in source.tensors)
    return family, family.base if is_bare and not name.endswith("Model") else name


def build(source: Pretrained, with_caches: bool = False) -> Model:
    """The checkpoint's model. `with_caches` gives the form that generates text."""
    return _build(source, with_caches, None, 0)[0]


def build_as(source: Pretrained, architecture: str, seed: int = 0) -> tuple[Model, list[str]]:
    """The checkpoint's network as another class of its family, and the weights of that one's head that are new."""
    return _build(source, False, architecture, seed)


def _build(source: Pretrained, with_caches: bool, architecture: str | None, seed: int) -> tuple[Model, list[str]]:
    file = _settings_file(source)
    family, own = class_of(source)
    family.check_keys(source.config, file)
    _check_depth(source, file)
    config = family.read_config(source.config, file)
    names = _current_names(source, family)
    name = architecture or own
    settings = {**source.config, "architectures": [name]}
    if getattr(config, "tie_word_embeddings", False) and _differing_copies(source, family, names, names):
        settings |= untied_settings(config)
        config = dataclasses.replace(config, tie_word_embeddings=False)
    graph = make_graph(family, name, config, with_caches, file)
    if name == family.base and _lacks_pooler(graph, names):
        graph = graph._replace(outputs={key: x for key, x in graph.outputs.items() if key != "pooler_output"})

    shapes = weight_shapes(graph)
    lookup = family if getattr(config, "tie_word_embeddings", False) else _without_head_ties(family, shapes)
    keys = {weight: key for weight in shapes if (key := find_key(weight, names, lookup))}
    missing = [weight for weight in shapes if weight not in keys]
    new = [weight for weight in missing if architecture and _is_in_head(weight, family, name)]
    unused = names.keys() - keys.values()
    in_backbone = _in_backbone(unused, shapes, family)
    suspects = in_backbone if architecture else unused  # another class leaves out the checkpoint's head on purpose
    copies = _differing_copies(source, family, names, suspects)
    if inner := [copy for copy in copies if copy in in_backbone]:
        raise ModelError(f"{source.path} has other values in {inner[0]!r} than in the table that claret ties it to")
    _check_missing([weight for weight in missing if weight not in new], unused, source)
    _warn_of_unused([*copies, *(key for key in suspects if not _is_expected(key, family))], source)
    tensors = Fetched.by(lambda weight: source.tensors[names[keys[weight]]], keys)
    try:
        model = graphs.build(graph.inputs, graph.outputs, seed, weights=Weights(tensors, new), caches=graph.caches)
    except ModelError as error:
        problem = re.sub(r"'([\w.]+)'", lambda quoted: source.describe(quoted[1]), str(error), count=1)
        raise ModelError(f"{source.path} does not fit its settings: {problem}") from error

    for key in "_name_or_path", "auto_map":  # a path on the maker's machine, and code that is not saved again
        settings.pop(key, None)
    set_property(model.skeleton, METADATA, json.dumps(settings))
    model.extras = Extras(origin=dataclasses.replace(origin_at(source.path, source.shards), folder=source.folder))
    return model, new


def make_graph(family: Family, name: str, config: Any, with_caches: bool, file: FilePath) -> Graph:
    try:
        return family.classes[name](config).graph(with_caches)
    except (InputError, ValueError, ArithmeticError, LookupError, TypeError) as error:
        raise ModelError(f"{file} describes no network that claret can build: {error}") from error


def weight_shapes(graph: Graph) -> dict[str, Shape]:
    """The weights that a network needs, in the order of their use."""

    def path(scope: Scope | None) -> str:
        return ".".join(filter(None, [path(scope.parent), scope.name])) if scope else ""

    expressions = expressions_behind(map(expression_of, graph.outputs.values()))
    return {path(x.scope): tuple(x.dims) for x in expressions if x.op_type == WEIGHT}  # type: ignore[arg-type]


def find_key(weight: str, names: Collection[str], family: Family) -> str | None:
    """A checkpoint may have been saved with a head or without, and a tied weight under either of its names."""
    for name in weight, *(copy for copy, original in family.ties.items() if _is_same(original, weight, family)):
        for key in name, name.removeprefix(f"{family.prefix}."), f"{family.prefix}.{name}":
            if key in names:
                return key
    return None


def _without_head_ties(family: Family, weights: Collection[str]) -> Family:
    """An untied head cannot stand in for embeddings that are missing, but T5's copies of them still can."""
    inner = _in_backbone(family.ties.keys() - set(weights), weights, family)
    return dataclasses.replace(family, ties={copy: x for copy, x in family.ties.items() if copy in inner})


def _is_same(first: str, second: str, family: Family) -> bool:
    return first.removeprefix(f"{family.prefix}.") == second.removeprefix(f"{family.prefix}.")


def _is_in_head(weight: str, family: Family, architecture: str) -> bool:
    """A pooler counts, since a checkpoint with another head may have none."""
    is_outside = architecture != family.base and not weight.startswith(f"{family.prefix}.")
    return is_outside or is_pooler(weight)


def _in_backbone(keys: Collection[str], weights: Collection[str], family: Family) -> set[str]:
    """Those of a checkpoint's names that are in no head. Without the prefix, the network's `weights` tell them."""
    prefix = f"{family.prefix}."
    own = [weight.removeprefix(prefix) for weight in weights if weight.startswith(prefix)] or weights
    starts = prefix, *{weight.partition(".")[0] + "." for weight in own}
    return {key for key in keys if key.startswith(starts) and not is_pooler(key)}


def is_pooler(weight: str) -> bool:
    return "pooler" in weight.split(".")


def _lacks_pooler(graph: Graph, names: Collection[str]) -> bool:
    """A network that was saved without its pooler gives no pooler_output, where transformers makes one up."""
    return any(map(is_pooler, weight_shapes(graph))) and not any(map(is_pooler, names))


def _settings_file(source: Pretrained) -> Path:
    return source.path.with_name(CONFIG) if source.path.name.startswith(WEIGHTS) else source.path


def _current_names(source: Pretrained, family: Family) -> dict[str, str]:
    """The checkpoint's name for each weight. A tied bias may have either of two, and transformers adds the copy."""
    names = {family.current_name(key): key for key in source.tensors}
    for copy, original in family.ties.items():
        if copy.endswith(".bias") and (key := names.get(copy) or names.get(original)):
            names[copy] = names[original] = key
    return names


def _differing_copies(
    source: Pretrained, family: Family, names: Mapping[str, str], among: Collection[str]
) -> list[str]:
    """transformers ties no two weights that a checkpoint holds with different values."""
    found = []
    for copy, original in family.ties.items():
        own = find_key(copy, among, dataclasses.replace(family, ties={}))
        other = find_key(original, names, family)
        if own and other and own != other and not _are_equal(source.tensors[names[own]], source.tensors[names[other]]):
            found.append(own)
    return found


def _are_equal(first: Array, second: Array) -> bool:
    """In chunks, which leave memory again, since a table may take gigabytes."""
    if first.shape != second.shape or not first.shape:
        return False
    step = max(1, _CHUNK // max(1, math.prod(first.shape[1:])))
    for start in range(0, first.shape[0], step):
        parts = [np.asarray(x[start : start + step]) for x in (first, second)]
        if not np.array_equal(parts[0], parts[1]):
            return False
        for part in parts:
            release_pages(part)
    return True


def _check_depth(source: Pretrained, file: FilePath) -> None:
    """Each layer has a weight, so a count beyond them is refused before anything is built."""
    for key, value in source.config.items():
        counts = value if isinstance(value, list) else [value]
        if _COUNTS_LAYERS.search(key) and any(isinstance(n, int) and n > len(source.tensors) for n in counts):
            raise ModelError(f"{file} sets {key} to {value}, but there are only {len(source.tensors):,} weights")


def _check_missing(missing: list[str], unused: Collection[str], source: Pretrained) -> None:
    if missing:
        more = f" and {len(missing) - 1:,} more" if missing[1:] else ""
        hint = f"; of those that it has beside, {suggest(missing[0], sorted(unused))}" if unused else ""
        raise ModelError(f"{source.path} lacks the weight {source.describe(missing[0])}{more}{hint}")


def _is_expected(name: str, family: Family) -> bool:
    """Whether a tensor may go unused."""
    spellings = name, name.removeprefix(f"{family.prefix}."), f"{family.prefix}.{name}"
    return any(fnmatch.filter(spellings, pattern) for pattern in (*family.ignored_weights, *family.ties))


def _warn_of_unused(unused: Collection[str], source: Pretrained) -> None:
    if strays := sorted(unused):
        listed = ", ".join(strays[:8]) + (", ..." if strays[8:] else "")
        warn(f"{source.path} has {len(strays):,} weight(s) that its network does not use: {listed}")
