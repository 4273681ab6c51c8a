"""The workloads of `workloads.py`, and the same networks at sizes that fill a GPU."""

import functools

import workloads
from workloads import Workload, encoder, mobilenet_v2, resnet18

_IMAGES, _BERT = (64, 3, 224, 224), functools.partial(encoder, 768, 12, 12)

WORKLOADS = {
    **workloads.WORKLOADS,
    "infer-resnet18-x64": Workload(resnet18, _IMAGES),
    "infer-bert-x32": Workload(_BERT, (32, 128)),
    "train-resnet18-x64": Workload(resnet18, _IMAGES, "SGD"),
    "train-mobilenet-x64": Workload(mobilenet_v2, _IMAGES, "SGD"),
    "train-bert-x32": Workload(_BERT, (32, 128), "AdamW"),
    "train-long-x4": Workload(functools.partial(encoder, 768, 12, 4), (4, 1024), "AdamW"),
}
