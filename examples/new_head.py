"""A new head on a pretrained ResNet-18, trained on scikit-learn's handwritten digits.

pip install huggingface_hub scikit-learn
python examples/new_head.py
"""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy import ndimage
from sklearn.datasets import load_digits

import claret
from claret import callbacks, metrics, nn, optim


def normalized_conv(x, channels, size, stride, names):
    x = nn.Conv2d(channels, size, stride, size // 2, bias=False, name=names[0])(x)
    return nn.BatchNorm(name=names[1])(x)


def resnet18():
    """The hub has only its weights. Any ONNX file would serve as a backbone in the same way."""
    image = nn.Input("image", (None, 3, 64, 64))
    x = nn.MaxPool2d(3, 2, 1)(nn.relu(normalized_conv(image, 64, 7, 2, ("conv1", "bn1"))))
    for block in range(8):
        name, channels = f"layer{block // 2 + 1}.{block % 2}", 64 << block // 2
        stride = channels // x.shape[1]
        y = nn.relu(normalized_conv(x, channels, 3, stride, (f"{name}.conv1", f"{name}.bn1")))
        y = normalized_conv(y, channels, 3, 1, (f"{name}.conv2", f"{name}.bn2"))
        x = nn.relu(
            y
            + (
                x
                if stride == 1
                else normalized_conv(x, channels, 1, 2, (f"{name}.downsample.0", f"{name}.downsample.1"))
            )
        )
    features = nn.global_avg_pool(x)
    model = nn.build(image, {"logits": nn.Dense(1000, name="fc")(features), "features": features})
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return model.with_weights({name: weights[name] for name in model.weights if name in weights})


def digits():
    pixels, labels = load_digits(return_X_y=True)
    images = ndimage.zoom(pixels.reshape(-1, 1, 8, 8) / 8 - 1, (1, 1, 8, 8), order=1).astype(np.float32).repeat(3, 1)
    order = np.random.default_rng(0).permutation(len(labels))
    return [(images[rows], labels[rows]) for rows in (order[:1400], order[1400:])]


if __name__ == "__main__":
    model = nn.attach(resnet18(), nn.Sequential(nn.BatchNorm(), nn.Dense(10)), at="features")
    learn, test = digits()
    with claret.TrainSession(model, optimizer=optim.AdamW(lr=5e-3), trainable=["head.*"]) as trainer:
        trainer.fit(
            *learn, 3, validation=test, metrics=[metrics.Accuracy()], callbacks=[callbacks.CosineLR(10)], progress=True
        )
        trainer.export("digits_resnet18.onnx")
