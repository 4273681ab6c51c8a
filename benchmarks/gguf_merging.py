"""How much of an adapter's change survives in a merged GGUF file, for each type of weights.

    python benchmarks/gguf_merging.py BASE.gguf ADAPTER.gguf

"kept" is the part of the change that the file has, and "noise" the size of what rounding adds, in sizes of the change.
"""

import sys

import numpy as np

import claret
from claret.runtime.model.transforms.lora.record import changes_of
from claret.session.architectures.gguf_weights import GgufWeights

SAMPLE = 11  # every so-manyth layer is measured


def main(base: str, adapter: str) -> None:
    model = claret.text.LanguageModel(base, adapter, device="cpu").model
    exact = GgufWeights(model, "float32").entries()
    before = GgufWeights(claret.load(base), "float32").entries()
    layers = [name for name, entry in exact.items() if name.startswith("blk.") and len(entry.shape) == 2][::SAMPLE]
    print(f"{len(layers)} matrices, of {len(changes_of(model))} with adapters")
    for storage in None, "Q5_0", "Q4_0":
        entries = GgufWeights(model, storage).entries()
        wanted, got = (
            np.concatenate([(np.asarray(x[name].fetch()) - before[name].fetch()).ravel() for name in layers])
            for x in (exact, entries)
        )
        kept = np.vdot(got, wanted) / np.vdot(wanted, wanted)
        noise = np.linalg.norm(got - kept * wanted) / np.linalg.norm(wanted)
        print(f"{storage or 'default':8} kept {kept:.0%}, noise {noise:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
