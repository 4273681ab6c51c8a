"""The pixels that a model gets, against transformers' PIL image processors."""

import json
import random

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

import claret
from claret import nn
from claret.session.data.image_processors import MODEL_TYPES, PROCESSOR_KEYS, PROCESSORS

SHAPES = [(37, 52), (61, 40), (30, 30), (9, 14)]


def processor_class(name):
    return getattr(transformers, f"{name}ImageProcessorPil")


def assert_same_pixels(folder, name):
    x = nn.Input("x", (None, 3, None, None))
    nn.build(x, nn.global_avg_pool(x)).save(folder / "model.onnx")
    (folder / "photos" / "a").mkdir(parents=True, exist_ok=True)
    for at, shape in enumerate(SHAPES):
        pixels = np.random.default_rng(at).integers(0, 256, (*shape, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "photos" / "a" / f"{at}.png")
    data = claret.data.ImageFolder(folder / "photos", folder)
    processor = processor_class(name).from_pretrained(folder)
    for at, file in enumerate(data.names):
        want = np.array(processor(Image.open(file))["pixel_values"])
        np.testing.assert_allclose(data.take(np.array([at]))[0]["x"], want, 1e-5, 1e-4, err_msg=str(processor))


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_processor_as_it_saves_itself_and_with_no_keys(tmp_path, name):
    processor_class(name)().save_pretrained(tmp_path)
    assert_same_pixels(tmp_path, name)
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"feature_extractor_type": f"{name}FeatureExtractor"})
    )
    assert_same_pixels(tmp_path, name)


@pytest.mark.parametrize("name", PROCESSORS)
def test_seeded_settings(tmp_path, name):
    choices = {
        "resample": range(6),
        "do_resize": [True, True, False],
        "do_center_crop": [False] if name == "ConvNext" else [True, False, None],
        "crop_pct": [0.875, 0.95, 1.0],
        "do_rescale": [True, False],
        "rescale_factor": [1 / 255, 1 / 127.5],
        "rescale_offset": [True, False],
        "include_top": [True, False],
        "do_normalize": [True, False, None],
        "image_mean": [0.3, [0.1, 0.2, 0.3]],
        "image_std": [0.7, [0.5, 0.6, 0.9]],
        "do_flip_channel_order": [True, False],
    }
    sizes = [21, {"shortest_edge": 28}]
    if name != "ConvNext":
        sizes += [{"height": 20, "width": 27}, {"height": 22, "width": 22}, [18, 25]]
    for seed in range(25):
        choose = random.Random(seed)
        settings = {key: choose.choice(values) for key, values in choices.items() if choose.random() < 0.7}
        settings["crop_size"] = choose.choice([17, 40, {"height": 16, "width": 21}])
        settings |= {"size": choose.choice(sizes), "image_processor_type": f"{name}ImageProcessor"}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
        assert_same_pixels(tmp_path, name)


@pytest.mark.parametrize("name", PROCESSORS)
def test_each_key_of_a_processor_is_classified(name):
    processor = processor_class(name)()
    keys = [*processor.to_dict(), *processor.valid_kwargs.__annotations__]
    assert [key for key in keys if key not in PROCESSOR_KEYS] == []


def test_model_types_get_the_processors_that_transformers_gives_them():
    theirs = {model_type: IMAGE_PROCESSOR_MAPPING_NAMES[model_type]["pil"] for model_type in MODEL_TYPES}
    assert theirs == {model_type: f"{name}ImageProcessorPil" for model_type, name in MODEL_TYPES.items()}
