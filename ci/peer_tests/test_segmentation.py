"""Segmentation, against transformers' SegFormer and its processor, and on heads as PyTorch exports them."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as tf
from PIL import Image

import claret

SIZES = [(40, 56), (67, 45), (33, 90)]
TINY = {
    "num_encoder_blocks": 2,
    "depths": [1, 1],
    "hidden_sizes": [8, 16],
    "sr_ratios": [2, 1],
    "decoder_hidden_size": 8,
}


@pytest.fixture(autouse=True)
def _data(monkeypatch, tmp_path):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    for part in "images", "masks":
        Path("data", part).mkdir(parents=True)
    for at, size in enumerate(SIZES):
        mask = Image.fromarray(np.uint8([0, 1, 2, 3, 255])[random.integers(5, size=(4, 5))]).resize(size[::-1], 0)
        mask.save(f"data/masks/{at}.png")
        Image.fromarray(random.integers(256, size=(256, 3), dtype=np.uint8)[mask]).save(f"data/images/{at}.png")


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize("kind", [tf.SegformerForSemanticSegmentation, tf.SegformerForImageClassification])
def test_a_tuned_segformer_gives_the_same_in_transformers(kind, reduces):
    kind(tf.SegformerConfig(**TINY, num_labels=7)).save_pretrained("base")
    tf.SegformerImageProcessorPil(size={"height": 32, "width": 48}, do_reduce_labels=reduces).save_pretrained("base")
    options = {"replace_head": True, "lr": 0.02, "epochs": 8, "validation_share": 0, "progress": False}
    claret.train("base", "data", output="tuned", **options)
    network, loaded = tf.AutoModelForSemanticSegmentation.from_pretrained("tuned", output_loading_info=True)
    assert not any(loaded.values())
    assert network.config.num_labels == 4 - reduces
    processor = tf.SegformerImageProcessorPil.from_pretrained("tuned")
    images, masks = ([Image.open(f"data/{part}/{at}.png").copy() for at in range(3)] for part in ("images", "masks"))
    result = network.eval()(**processor(images, masks, return_tensors="pt"))

    claret.run("tuned", "data", "out")
    counts = np.zeros((network.config.num_labels,) * 2)
    for at, found in enumerate(processor.post_process_semantic_segmentation(result, SIZES)):
        assert np.mean(np.asarray(Image.open(f"out/masks/{at}.png")) == found.numpy()) > 0.999
        mask = processor.reduce_label(np.array(masks[at])) if reduces else np.array(masks[at])
        np.add.at(counts, (mask[mask < 255], found.numpy()[mask < 255]), 1)
    iou = np.mean(counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal()))
    report = claret.evaluate("tuned", "data")
    assert (report["loss"], report["iou"]) == pytest.approx((result.loss.item(), iou), 1e-3)


class TwoHeads(torch.nn.Module):
    """As torchvision's models: LR-ASPP's sum of two layers, and an auxiliary output."""

    def __init__(self):
        super().__init__()
        self.body = torch.nn.Conv2d(3, 8, 3, 2, 1)
        self.low, self.high, self.aux = (torch.nn.Conv2d(8, 21, 1) for _ in range(3))

    def forward(self, x):
        y = self.body(x).relu()
        scores = self.low(y) + self.high(y * y), self.aux(y)
        return tuple(torch.nn.functional.interpolate(each, x.shape[-2:], mode="bilinear") for each in scores)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_new_head_before_an_exported_resize(dynamo, is_free):
    axes = {"dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}} if is_free else {}
    example = (torch.zeros(2, 3, 32, 48),)
    names = {"input_names": ["x"], "output_names": ["out", "aux"]}
    torch.onnx.export(TwoHeads().eval(), example, "model.onnx", dynamo=dynamo, **names, **axes)
    claret.train("model.onnx", "data", replace_head=True, epochs=1, output="tuned.onnx", progress=False)
    served = onnxruntime.InferenceSession("tuned.onnx").run(None, {"x": example[0].numpy()})
    assert [x.shape for x in served] == [(2, 4, 32, 48)]
    assert claret.evaluate("tuned.onnx", "data")["task"] == "segmentation"
