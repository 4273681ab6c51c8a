"""Trains small networks in PyTorch, in float64, and records what test_pytorch_cases.py compares with.

python ci/record_pytorch.py    # needs torch
"""

import copy
import json
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).parents[1] / "tests" / "session" / "training" / "pytorch_cases"
STEPS = 6
BATCH = 4
LOSSES = {"CrossEntropy": nn.CrossEntropyLoss(), "MSE": nn.MSELoss(), "BinaryCrossEntropy": nn.BCELoss()}
TRAINING = {
    "mlp": ("BinaryCrossEntropy", "SGD", {"lr": 0.1, "momentum": 0.8}),
    "residual_cnn": ("CrossEntropy", "Adam", {"lr": 0.004}),
    "mobile_block": ("CrossEntropy", "SGD", {"lr": 0.04, "momentum": 0.9, "nesterov": True, "weight_decay": 0.02}),
    "unet": ("MSE", "Adam", {"lr": 0.004, "amsgrad": True}),
    "lstm": ("CrossEntropy", "SGD", {"lr": 0.2}),
    "tied_transformer": ("CrossEntropy", "AdamW", {"lr": 0.004, "weight_decay": 0.1}),
}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(2, 4, 3, padding=1)
        self.down = nn.Conv2d(4, 5, 3, padding=1)
        self.up = nn.ConvTranspose2d(5, 3, 2, stride=2)
        self.last = nn.Conv2d(7, 1, 1)

    def forward(self, x):
        skip = functional.leaky_relu(self.first(x))
        deep = functional.silu(self.down(functional.max_pool2d(skip, 2)))
        return self.last(torch.cat([skip, self.up(deep)], 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0].mean(1))


class TiedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.qkv = nn.Linear(8, 24, bias=False)
        self.norm = nn.LayerNorm(8)
        self.mlp = Residual(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
        x = x + ((q @ k.transpose(2, 3) / 2).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return self.norm(self.mlp(x)).mean(1) @ self.embedding.weight.T


def conv_with_norm(inputs, outputs, size, activation, **options):
    return (
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options),
        nn.BatchNorm2d(outputs),
        activation,
    )


def classifier(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3)


def networks():
    """Each with its name, and a sample's shape."""
    yield "mlp", nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 2), nn.Sigmoid()), (7,)
    block = Residual(*conv_with_norm(5, 5, 3, nn.ReLU()))
    yield "residual_cnn", nn.Sequential(*conv_with_norm(2, 5, 3, nn.ReLU(), stride=2), block, *classifier(5)), (2, 9, 7)
    layers = *conv_with_norm(2, 8, 1, nn.Hardswish()), *conv_with_norm(8, 8, 3, nn.ReLU6(), stride=2, groups=8)
    yield "mobile_block", nn.Sequential(*layers, *classifier(8)), (2, 8, 8)
    yield "unet", UNet(), (2, 6, 8)
    yield "lstm", Recurrent(), (5, 3)
    yield "tied_transformer", TiedTransformer(), (6,)


def record(name, network, shape):
    loss, optimizer_name, settings = TRAINING[name]
    for weight in network.parameters():  # unequal, so that the exporter merges none
        weight.data += torch.randn_like(weight) / 10
    size = (STEPS, BATCH, *shape)
    x = torch.randint(11, size) if isinstance(network, TiedTransformer) else torch.randn(size)
    network.train()(x[0])  # moves the BatchNorm statistics off their first values
    options = {"input_names": ["x"], "output_names": ["y"], "do_constant_folding": False, "dynamo": False}
    torch.onnx.export(network.eval(), (x[0],), FOLDER / f"{name}.onnx", **options)

    wide = copy.deepcopy(network).double()
    inputs = x.double() if x.is_floating_point() else x
    result = wide(inputs[0]).shape
    labels = torch.randint(result[1], (STEPS, BATCH)) if loss == "CrossEntropy" else torch.rand(STEPS, *result)
    optimizer = getattr(torch.optim, optimizer_name)(wide.parameters(), **settings)
    losses = []
    gradients = {}
    for batch, truth in zip(inputs, labels.double() if labels.is_floating_point() else labels, strict=True):
        optimizer.zero_grad()
        losses.append(LOSSES[loss](wide.train()(batch), truth))
        losses[-1].backward()
        gradients = gradients or {f"grad:{key}": weight.grad.clone() for key, weight in wide.named_parameters()}
        optimizer.step()
    arrays = {"x": x, "labels": labels, "losses": torch.stack(losses), "output_after": wide.eval()(inputs[0])}
    case = json.dumps({"loss": loss, "optimizer": optimizer_name, "settings": settings})
    np.savez_compressed(
        FOLDER / name, case=case, **{key: x.detach().numpy() for key, x in (arrays | gradients).items()}
    )


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    for row in networks():
        record(*row)
