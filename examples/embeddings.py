"""Tunes all-MiniLM-L6-v2 on pairs, so that a description finds the SciPy function that it belongs to.

pip install scipy
python examples/embeddings.py
"""

import inspect

import numpy as np
from scipy import linalg, ndimage, optimize, signal, special, stats

import claret


def pairs():
    """Each function's name, with the first paragraph of its docstring."""
    found = {
        " ".join(inspect.getdoc(function).split("\n\n")[0].split()): f"{module.__name__}.{name}"
        for module in (linalg, ndimage, optimize, signal, special, stats)
        for name in sorted(module.__all__)
        if inspect.isfunction(function := getattr(module, name)) and function.__doc__
    }
    return [{"description": description, "name": name} for description, name in found.items()]


def share_found(encoder, rows):
    """How often a description's nearest name, among those of these rows, is its own."""
    descriptions, names = (encoder.embed([row[field] for row in rows]) for field in ("description", "name"))
    return np.mean((descriptions @ names.T).argmax(1) == np.arange(len(rows)))


if __name__ == "__main__":
    rows = pairs()
    held_out, seen = rows[::4], [row for at, row in enumerate(rows) if at % 4]
    with claret.text.TextEncoder("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx") as encoder:
        print(f"before: {share_found(encoder, held_out):.1%} of {len(held_out)} held-out names found")
        encoder.fit(seen, epochs=5, progress=True)
        print(f"after: {share_found(encoder, held_out):.1%}")
        encoder.save("scipy-search")
