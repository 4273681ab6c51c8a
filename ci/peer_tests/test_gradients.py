"""Two training steps from the files of PyTorch's two exporters, against the same steps in PyTorch."""

import io
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import claret
from claret import losses, optim


class Between(nn.Module):
    """`function(z, self)` between two layers."""

    def __init__(self, function):
        super().__init__()
        self.first, self.other, self.last = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.codes, self.function = nn.Embedding(5, 4), function

    def forward(self, x):
        return self.last(self.function(self.first(x), self))


class Padded(nn.Module):
    def __init__(self, row, is_tied=False):
        super().__init__()
        self.table, self.head = nn.Embedding(6, 4, padding_idx=row), nn.Linear(4, 6)
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.table(x).tanh())


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 4)

    def forward(self, x):
        state = torch.zeros(x.shape[0], 4)
        for _ in range(2):
            state = self.cell(x, state)
        return state


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4, batch_first=True)

    def forward(self, x):
        return self.lstm(x[..., None])[0][:, -1]


def nearest_code(z, net):
    code = net.codes((z[:, None] - net.codes.weight).square().sum(-1).argmin(-1))
    return z + (code - z).detach()


def scaled_rounding(z, _):
    scale = z.abs().amax(-1, keepdim=True) / 7
    return z + ((z / scale).round() * scale - z).detach()


def clipped_sign(z, _):
    clipped = z.clamp(-1, 1)
    return z.sign().detach() - clipped.detach() + clipped


def attention_to_detached_keys(z, net):
    query, key, value = (x[None, None] for x in (net.other(z), z, z.tanh()))
    return nn.functional.scaled_dot_product_attention(query, key.detach(), value)[0, 0]


BY_BOTH = {
    "padding": lambda: Padded(0),
    "padding-last-tied": lambda: Padded(-1, is_tied=True),
    "no-padding": lambda: Padded(None),
    "lstm": Recurrent,
    "rounding": lambda: Between(lambda z, _: z + (z.round() - z).detach()),
    "rounding-first": lambda: Between(lambda z, _: z.round() + (z - z.detach())),
    "scaled-rounding": lambda: Between(scaled_rounding),
    "clipped-sign": lambda: Between(clipped_sign),
    "nearest-code": lambda: Between(nearest_code),
}
BY_DYNAMO = {
    "frozen-features": lambda: Between(lambda z, _: z.detach()),
    "gate": lambda: Between(lambda z, _: z * z.detach().sigmoid()),
    "own-product": lambda: Between(lambda z, _: z.detach() * z),
    "branch": lambda: Between(lambda z, net: z + net.other(z.detach())),
    "detached-weight": lambda: Between(lambda z, net: net.other(z) + z @ net.other.weight.detach()),
    "joined": lambda: Between(lambda z, _: torch.cat([z[:, :2].detach(), z[:, 2:]], 1)),
    "viewed": lambda: Between(lambda z, _: z + z.detach().reshape(-1, 4).float().tanh()),
    "statistics": lambda: Between(lambda z, _: (z - z.mean(1, keepdim=True).detach()) / z.norm().detach()),
    "clamped": lambda: Between(lambda z, _: z + z.detach().clamp(-1, 1) * (1 - z.detach())),
    "literal-bound": lambda: Between(lambda z, _: torch.maximum(z.clone(), torch.tensor(0.5))),
    "literal-fill": lambda: Between(lambda z, _: z.clone().masked_fill(z > 1, torch.tensor(0.5))),
    "larger": lambda: Between(lambda z, net: torch.maximum(net.other(z).clone(), z.detach())),
    "stacked": lambda: Between(lambda z, net: torch.stack([z.detach(), net.other(z)]).sum(0)),
    "einsum": lambda: Between(lambda z, net: torch.einsum("ij,ij->ij", z.detach(), net.other(z).clone())),
    "scaled-sum": lambda: Between(lambda z, net: torch.add(net.other(z), z.detach(), alpha=2)),
    "attention": lambda: Between(attention_to_detached_keys),
    "plain-residual": lambda: Between(lambda z, net: z + (net.other(z) - z)),
}
CASES = [
    *((name, exporter) for name in BY_BOTH for exporter in ("older", "dynamo")),
    *((name, "dynamo") for name in BY_DYNAMO),
    *((name, "unoptimized") for name in ("padding", "rounding", "branch", "viewed", "detached-weight")),
    ("unrolled", "older"),
    ("unrolled", "unoptimized"),  # the optimizer folds the first step's layer into a tensor, which a warning names
]


def export(net, x, exporter):
    if exporter == "older":
        torch.onnx.export(net, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
        return file.getvalue()
    program = torch.onnx.export(net, (x,), input_names=["x"], verbose=False, optimize=exporter == "dynamo")
    return program.model_proto.SerializeToString()


@pytest.mark.parametrize(("name", "exporter"), CASES)
def test_steps_match(name, exporter):
    torch.manual_seed(0)
    net = (BY_BOTH | BY_DYNAMO | {"unrolled": Unrolled})[name]().eval()
    x = torch.tensor([[3, 0, 5], [4, 5, 0]]) if isinstance(net, Padded) else 3 * torch.randn(8, 3)
    with warnings.catch_warnings(action="ignore"):
        trainer = claret.TrainSession(export(net, x, exporter), losses.MSE(), optim.SGD(0.05), device="cpu")
        for _ in range(2):
            net.zero_grad()
            ((y := net(x)) - 1).square().mean().backward()
            torch.optim.SGD(net.parameters(), 0.05).step()
            trainer.step(x.numpy(), np.ones(y.shape, np.float32))
    (got,) = onnxruntime.InferenceSession(trainer.export()).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(got, net(x).detach(), atol=1e-4)
