"""Whisper against transformers and PEFT: features, transcripts, labels and adapters. It needs espeak-ng."""

import json
import shutil
import subprocess

import numpy as np
import peft
import pytest
import soundfile
import soxr
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import claret
from claret.session.data.audio_files import Waveform
from claret.session.data.log_mel import LogMel, Spectrogram
from claret.session.tasks.speech.languages import language_code
from claret.speech import SpeechModel

NAME = "openai/whisper-tiny"
STORY = (
    "The ship left the harbour early in the morning. Nobody on board knew where it was going. After three days the "
    "wind fell, and the sea lay still. The captain opened a letter, and read it twice. Then he called the crew "
    "together. We are going north, he said, and we will not be home before the winter. Some of the men were glad to "
    "hear it. Others thought of their children. That night the first snow came down on the deck. "
    "In the morning they saw ice ahead of them, and the captain gave the order to turn west."
)

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


def spoken(text, file, voice="en"):
    subprocess.run(["espeak-ng", "-s", "140", "-v", voice, "-w", file, text], check=True)
    samples, rate = soundfile.read(file, dtype="float32")
    return soxr.resample(samples, rate, 16000)


@pytest.fixture(scope="module")
def ours():
    with SpeechModel(f"hf://{NAME}") as model:
        yield model


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoProcessor.from_pretrained(NAME), transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
        NAME
    )


def features_of(extractor, samples):
    whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    return extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt", **whole).input_features


@pytest.mark.parametrize("count", [1, 5000, 479_999, 480_000, 480_160, 1_100_123])
@pytest.mark.parametrize("bands", [80, 128])
def test_features(bands, count):
    random = np.random.default_rng(count)
    samples = np.float32(random.normal(size=count) * np.geomspace(1e-5, 0.3, count))
    wanted = features_of(transformers.WhisperFeatureExtractor(bands), samples)[0].numpy()
    spectrogram = Spectrogram(Waveform(samples, 16000), LogMel(bands))
    assert spectrogram.frames == wanted.shape[1]
    for start in range(0, spectrogram.frames, 2222):
        part = wanted[:, start : start + 3000]
        np.testing.assert_allclose(
            spectrogram.window(start), np.pad(part, [(0, 0), (0, 3000 - part.shape[1])]), atol=1e-4
        )


def test_the_names_of_languages():
    assert {name: language_code(name) for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE


@needs_espeak
@pytest.mark.parametrize(
    ("text", "voice", "settings"),
    [
        ("Guten Morgen, wie geht es dir heute?", "de", {}),
        ("Buenos días, ¿cómo estás hoy?", "es", {"language": "Spanish", "task": "translate", "max_new_tokens": 20}),
        (STORY[:150], "en", {"language": "en", "timestamps": True}),
        (STORY, "en", {}),
    ],
)
def test_transcripts(tmp_path, ours, theirs, text, voice, settings):
    processor, network = theirs
    samples = spoken(text, tmp_path / "speech.wav", voice)
    assert (len(samples) > 30 * 16000) == (text == STORY)
    given = {"return_timestamps" if key == "timestamps" else key: x for key, x in settings.items()}
    given |= {"return_timestamps": True} if text == STORY else {}  # transformers needs them past 30 s
    features = features_of(processor.feature_extractor, samples)
    wanted = network.generate(features, return_segments=True, **given)
    got = ours.transcribe(tmp_path / "speech.wav", **settings)
    assert got.text == processor.decode(wanted["sequences"][0], skip_special_tokens=True).strip()
    if "timestamps" in settings or text == STORY:
        times = [min(float(x[key]), len(samples) / 16000) for x in wanted["segments"][0] for key in ("start", "end")]
        assert [time for x in got.segments for time in (x.start, x.end)] == pytest.approx(times, abs=0.006)
    if "language" not in settings:
        assert f"<|{got.language}|>" == processor.decode(network.detect_language(features))


@needs_espeak
def test_the_loss_is_that_of_the_recipe_and_peft_loads_the_adapter(tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(NAME, language="en", task="transcribe")
    texts = ["The kollor is grey.", "Who handles a parcel, then?"]
    features = torch.cat([features_of(processor.feature_extractor, spoken(x, tmp_path / f"{x[0]}.wav")) for x in texts])
    rows = [{"file_name": f"{x[0]}.wav", "transcription": x} for x in texts]
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokens = processor.tokenizer(texts, padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]

    def loss_of(network):
        with torch.no_grad():
            return network.eval()(input_features=features, labels=labels).loss.item()

    places = {name: tmp_path.with_name(f"{tmp_path.name}-{name}") for name in ("output", "adapter")}
    history = claret.train(f"hf://{NAME}", tmp_path, language="en", max_steps=2, progress=False, **places)
    before = loss_of(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(NAME))
    assert history["loss"][0] == pytest.approx(before, rel=1e-3)
    after = claret.evaluate(f"hf://{NAME}", tmp_path, adapter=places["adapter"], language="en")["loss"]
    assert after < 0.95 * before
    assert loss_of(peft.AutoPeftModel.from_pretrained(places["adapter"])) == pytest.approx(after, rel=1e-3)
    tuned, report = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(places["output"], output_loading_info=True)
    assert not report["missing_keys"] | report["unexpected_keys"]
    assert loss_of(tuned) == pytest.approx(after, rel=1e-3)
    assert transformers.AutoProcessor.from_pretrained(places["output"]).tokenizer.normalize("Colour") == "color"
