"""A training step of recurrent layers at varying lengths, beside PyTorch: python benchmarks/recurrent_race.py

Each batch has a length of its own. harness.py has the method. Needs claret and torch.
"""

import argparse
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import harness
import numpy as np

FEATURES, CLASSES, STEPS, LEARNING_RATE = 64, 10, 40, 0.01
NETWORKS = {  # the kind of layer, its width, the layers, whether they run both ways, and the batch
    "lstm": ("LSTM", 256, 2, False, 32),
    "lstm-two-way": ("LSTM", 128, 1, True, 8),
    "gru": ("GRU", 128, 1, False, 16),
}


def batches(name):
    random, batch = np.random.default_rng(0), NETWORKS[name][-1]
    for length in random.integers(20, 200, STEPS):
        yield random.standard_normal((batch, length, FEATURES), np.float32), random.integers(0, CLASSES, batch)


def network(name):
    import torch

    kind, width, layers, both_ways, _ = NETWORKS[name]

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = getattr(torch.nn, kind)(FEATURES, width, layers, batch_first=True, bidirectional=both_ways)
            self.head = torch.nn.Linear(width * (1 + both_ways), CLASSES)

        def forward(self, x):
            return self.head(self.layers(x)[0].mean(1))

    torch.manual_seed(0)
    return Classifier()


def export(name, path):
    import torch

    example, axes = (torch.zeros(1, 3, FEATURES),), {"x": {0: "batch", 1: "time"}}
    torch.onnx.export(network(name), example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)


def in_claret(name, path):
    import claret

    session = claret.TrainSession(path, claret.losses.CrossEntropy(), claret.optim.SGD(LEARNING_RATE))
    for x, labels in batches(name):
        yield partial(session.step, x, labels)


def in_pytorch(name):
    import torch

    model = network(name)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def step(x, labels):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    for x, labels in batches(name):
        yield partial(step, torch.from_numpy(x), torch.from_numpy(labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=float, default=np.inf, help="fail if a row's ratio is higher")
    most = parser.parse_args().most
    ratios = []
    for name in NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            export(name, path := Path(folder) / "model.onnx")
            engines = {"claret": partial(in_claret, name, path), "pytorch": partial(in_pytorch, name)}
            ours, peer = harness.race(engines).values()
        np.testing.assert_allclose(ours.results, peer.results, 1e-4)
        print(f"train-{name:14} {harness.describe(ours, peer)}", flush=True)
        ratios.append(ours.seconds / peer.seconds)
    return int(max(ratios) > most)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main())
