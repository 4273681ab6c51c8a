"""Corrections for the classifiers on which onnx's reference disagrees with onnxruntime and scikit-learn."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from claret.geometry import OBJECT, Array
from claret.runtime.model.cutting import keep_only

Correction = Callable[[Array, Array], list[Array]]  # of the reference's labels and scores

_LEAST_PAIRWISE_PROBABILITY = 1e-7
_MOST_ROUNDS, _TOLERANCE = 100, 0.005  # as in libsvm


def correct_svm(node: onnx.NodeProto, attributes: Mapping[str, Any]) -> Correction:
    """The reference swaps two classes that have text labels, and miscomputes the probabilities of more than two.

    So `node` is changed to give only the positions of classes, and pairwise scores.
    """
    classes = _classes(attributes)
    couples = len(attributes.get("prob_a", ())) > 1
    dropped = ("classlabels", "prob_") if couples else ("classlabels",)
    keep_only(node.attribute, lambda attribute: not attribute.name.startswith(dropped))
    node.attribute.append(helper.make_attribute("classlabels_ints", range(len(classes))))

    def correct(positions: Array, scores: Array) -> list[Array]:
        if not any(attributes.get("vectors_per_class", ())):  # a score for each class, which it takes for pairs' votes
            positions = scores.argmax(1)
        if couples:
            first_wins = np.exp(-np.logaddexp(0, scores * attributes["prob_a"] + attributes["prob_b"]))
            scores = _class_probabilities(first_wins, len(classes))
        return [classes[positions], scores]

    return correct


def correct_trees(_: onnx.NodeProto, attributes: Mapping[str, Any]) -> Correction:
    """The reference takes the one raw score of a binary classifier for a probability, even if it can be negative."""
    classes = _classes(attributes)
    is_binary = len(classes) == 2 and set(attributes["class_ids"]) == {0}
    is_raw = attributes.get("post_transform", "NONE") == "NONE" and min(attributes.get("class_weights") or [0]) < 0

    def correct(labels: Array, scores: Array) -> list[Array]:
        if not (is_binary and is_raw):
            return [labels, scores]
        margins = scores[:, 1]
        return [classes[(margins > 0).astype(int)], np.stack([-margins, margins], 1)]

    return correct


CORRECTIONS = {"SVMClassifier": correct_svm, "TreeEnsembleClassifier": correct_trees}


def _classes(attributes: Mapping[str, Any]) -> Array:
    if texts := attributes.get("classlabels_strings"):
        return np.array(texts, OBJECT)
    return np.array(attributes.get("classlabels_ints") or attributes["classlabels_int64s"], np.int64)


def _class_probabilities(first_wins: Array, count: int) -> Array:
    """Wu, Lin and Weng's pairwise coupling. It stops where libsvm does, which is short of the exact answer."""
    first, second = np.triu_indices(count, 1)
    beats = np.zeros((len(first_wins), count, count))
    beats[:, first, second] = np.clip(first_wins, _LEAST_PAIRWISE_PROBABILITY, 1 - _LEAST_PAIRWISE_PROBABILITY)
    beats[:, second, first] = 1 - beats[:, first, second]
    form = np.eye(count) * (beats**2).sum(1, keepdims=True) - beats * beats.swapaxes(1, 2)
    probabilities = np.full(beats.shape[:2], 1 / count)

    def residuals() -> Array:
        products = np.einsum("nij,nj->ni", form, probabilities)
        return np.asarray((probabilities * products).sum(1, keepdims=True) - products)

    for _ in range(max(_MOST_ROUNDS, count)):
        unsettled = np.abs(residuals()).max(1) >= _TOLERANCE / count
        if not unsettled.any():
            break
        for at in range(count):
            probabilities[:, at] += unsettled * residuals()[:, at] / form[:, at, at]
            probabilities /= probabilities.sum(1, keepdims=True)
    return probabilities
