"""Other kinds of network, at odd sizes: python benchmarks/race.py --workloads other_workloads"""

import torch
from torch import nn
from workloads import Residual, Workload, classifier, conv_bn, encoder, resnet18


class Joined(nn.Module):
    """Its branches' results, side by side."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


class Gated(nn.Module):
    def __init__(self, width: int, narrow: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, narrow, 1), nn.SiLU(), nn.Conv2d(narrow, width, 1), nn.Sigmoid()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gate(x)


class Permuted(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(self.axes)


class LastState(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(x)[0][:, -1]


def relu_conv(cin: int, cout: int, k: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(cin, cout, k, stride, k // 2), nn.ReLU())


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 1000), nn.ReLU(), nn.Linear(1000, 500), nn.Tanh(), nn.Linear(500, 10)
    )


def vgg() -> nn.Module:
    layers, cin = [], 3
    for cout in (40, 72, 136):
        layers += [relu_conv(cin, cout, 3), relu_conv(cout, cout, 3), nn.MaxPool2d(2)]
        cin = cout
    return nn.Sequential(*layers, *classifier(cin))


def bottlenecks() -> nn.Module:
    layers, cin = [conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for mid, stride in (64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2):
        body = [conv_bn(cin, mid, 1), nn.ReLU(), conv_bn(mid, mid, 3, stride), nn.ReLU(), conv_bn(mid, 4 * mid, 1)]
        skip = conv_bn(cin, 4 * mid, 1, stride) if cin != 4 * mid else None
        layers += [Residual(nn.Sequential(*body), skip), nn.ReLU()]
        cin = 4 * mid
    return nn.Sequential(*layers, *classifier(cin))


def squeezenet() -> nn.Module:
    layers, cin = [relu_conv(3, 64, 3, 2)], 64
    for narrow in 16, 32, 48:
        layers.append(nn.MaxPool2d(3, 2))
        for _ in range(2):
            wide = Joined(relu_conv(narrow, 4 * narrow, 1), relu_conv(narrow, 4 * narrow, 3))
            layers += [relu_conv(cin, narrow, 1), wide]
            cin = 8 * narrow
    net = nn.Sequential(*layers, *classifier(cin))
    for layer in net.modules():  # by default its gradients vanish, and its updates are lost in rounding
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return net


def densenet() -> nn.Module:
    layers, cin = [conv_bn(3, 48, 7, 2), nn.ReLU()], 48
    for _ in range(3):
        layers += [nn.BatchNorm2d(cin), nn.ReLU(), nn.Conv2d(cin, cin := cin // 2, 1), nn.AvgPool2d(2)]
        for _ in range(4):
            new = [nn.BatchNorm2d(cin), nn.ReLU(), conv_bn(cin, 96, 1), nn.ReLU(), nn.Conv2d(96, 24, 3, 1, 1)]
            layers.append(Joined(nn.Identity(), nn.Sequential(*new)))
            cin += 24
    return nn.Sequential(*layers, *classifier(cin))


def efficientnet() -> nn.Module:
    layers, cin = [conv_bn(3, 16, 3, 2), nn.SiLU()], 16
    for cout, k, stride in (24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 5, 1), (80, 3, 2), (112, 5, 1), (192, 5, 2):
        mid = 6 * cin
        wide = [conv_bn(cin, mid, 1), nn.SiLU(), conv_bn(mid, mid, k, stride, mid), nn.SiLU(), Gated(mid, cin // 4)]
        body = nn.Sequential(*wide, conv_bn(mid, cout, 1))
        layers.append(Residual(body) if cin == cout else body)
        cin = cout
    return nn.Sequential(*layers, *classifier(cin))


def convnext() -> nn.Module:
    layers, cin = [], 3
    for width, patch in (48, 4), (96, 2), (192, 2):
        layers.append(nn.Conv2d(cin, width, patch, patch))
        for _ in range(2):
            mixer = [nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
            spatial = nn.Conv2d(width, width, 7, 1, 3, groups=width)
            layers.append(Residual(nn.Sequential(spatial, Permuted(0, 2, 3, 1), *mixer, Permuted(0, 3, 1, 2))))
        cin = width
    return nn.Sequential(*layers, *classifier(cin))


def unet() -> nn.Module:
    def level(width: int, depth: int) -> nn.Module:
        if not depth:
            return relu_conv(width, width, 3)
        down = [nn.MaxPool2d(2), relu_conv(width, 2 * width, 3), nn.GroupNorm(4, 2 * width)]
        up = nn.ConvTranspose2d(2 * width, width, 2, 2) if depth % 2 else nn.Upsample(scale_factor=2, mode="bilinear")
        inner = nn.Sequential(*down, level(2 * width, depth - 1), up)
        return nn.Sequential(Joined(nn.Identity(), inner), relu_conv((3 - depth % 2) * width, width, 3))

    return nn.Sequential(relu_conv(3, 16, 3), level(16, 3), *classifier(16))


def lstm() -> nn.Module:
    return nn.Sequential(nn.Embedding(30000, 200), LastState(200), nn.Linear(200, 10))


_NETWORKS = {  # with the input's shape for inference and for training
    "mlp": (mlp, (7, 1, 28, 28), (100, 1, 28, 28)),
    "vgg": (vgg, (1, 3, 150, 110), (12, 3, 44, 44)),
    "resnet18-odd": (resnet18, (3, 3, 131, 167), (7, 3, 75, 101)),
    "bottlenecks": (bottlenecks, (1, 3, 200, 200), (8, 3, 80, 80)),
    "squeezenet": (squeezenet, (1, 3, 227, 227), (8, 3, 113, 113)),
    "densenet": (densenet, (1, 3, 192, 192), (8, 3, 80, 80)),
    "efficientnet": (efficientnet, (1, 3, 240, 240), (8, 3, 100, 100)),
    "convnext": (convnext, (1, 3, 208, 208), (8, 3, 96, 96)),
    "unet": (unet, (1, 3, 136, 168), (4, 3, 72, 88)),
    "lstm": (lstm, (1, 50), (20, 35)),
    "encoder-long": (lambda: encoder(200, 4, 3), (1, 500), (3, 211)),
    "encoder-short": (lambda: encoder(512, 8, 4), (1, 11), (5, 13)),
}
WORKLOADS = {f"infer-{name}": Workload(build, shape) for name, (build, shape, _) in _NETWORKS.items()}
WORKLOADS |= {f"train-{name}": Workload(build, shape, "SGD") for name, (build, _, shape) in _NETWORKS.items()}
