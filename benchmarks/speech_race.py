"""Time claret on Whisper, beside transformers with PEFT. Below 1, claret is faster or smaller.

    python benchmarks/speech_race.py [NAME_START ...] [--model NAME] [--rounds N]

Both engines start from samples at 16 kHz, so making the features counts. A step trains LoRA adapters of rank 8 with
AdamW. The speech is espeak-ng's. harness.py has the method.
Needs claret, torch, transformers, peft and espeak-ng.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import numpy as np
import soundfile
import soxr
from harness import WARM_UP, Calls

RATE = 16000
SENTENCES = [
    "The ship left the harbour early in the morning, and nobody on board knew where it was going.",
    "After three days the wind fell, and the sea lay still.",
    "The captain opened a letter, read it twice, and then he called the crew together.",
    "We are going north, he said, and we will not be home before the winter.",
    "Some of the men were glad to hear it, and others thought of their children.",
    "That night the first snow came down on the deck.",
]
ALL_LINEAR = "q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"
STEPS = 4


def speak(text: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-s", "140", "-w", file := Path(folder, "speech.wav"), text], check=True)
        samples, rate = soundfile.read(file, dtype="float32")
    return soxr.resample(samples, rate, RATE)


def open_transcriber(name: str, ours: bool) -> Callable[[list[np.ndarray]], list[str]]:
    if ours:
        import claret

        model = claret.speech.SpeechModel(f"hf://{name}", device="opencl")
        return lambda clips: [x.text for x in model.transcribe(clips, sampling_rate=RATE, language="en")]
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name)
    net = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)

    def transcribe(clips: list[np.ndarray]) -> list[str]:
        whole = {"truncation": False, "padding": "longest"} if len(clips[0]) > 30 * RATE else {}
        features = processor(clips, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        with torch.inference_mode():
            tokens = net.generate(features, language="en", return_timestamps=bool(whole))
        return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]

    return transcribe


def transcribe(texts: list[str], name: str, ours: bool) -> Calls:
    clips = [speak(text) for text in texts]
    run = open_transcriber(name, ours)
    for _ in range(WARM_UP + 5):
        yield lambda: np.array(list(" ".join(run(clips)).encode()), float)


def open_trainer(name: str, ours: bool, adapted: tuple[str, ...]) -> Callable[..., float]:
    """A step takes clips, the decoder's tokens, and their labels."""
    if ours:
        import claret
        from claret.session.data.audio_files import Waveform
        from claret.session.data.log_mel import LogMel, Spectrogram

        model = claret.load(f"hf://{name}")
        log_mel = LogMel(model.inputs[0].shape[1])
        loss, optimizer = claret.losses.CrossEntropy(axis=-1), claret.optim.AdamW(1e-3)
        trainer = claret.TrainSession(model, loss, optimizer, lora=claret.LoRA(adapted), device="opencl")

        def own_step(clips: list[np.ndarray], ids: np.ndarray, labels: np.ndarray) -> float:
            features = np.stack([Spectrogram(Waveform(clip, RATE), log_mel).window(0) for clip in clips])
            return trainer.step({"input_features": features, "decoder_input_ids": ids}, labels)

        return own_step
    import peft
    import torch
    import transformers

    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    net = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    net = peft.get_peft_model(net, peft.LoraConfig(r=8, lora_alpha=8, target_modules=list(adapted))).train()
    adamw = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], 1e-3, fused=True)

    def step(clips: list[np.ndarray], ids: np.ndarray, labels: np.ndarray) -> float:
        adamw.zero_grad()
        features = extractor(clips, sampling_rate=RATE, return_tensors="pt").input_features
        given = {"decoder_input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}
        loss = net(input_features=features, use_cache=False, **given).loss
        loss.backward()
        adamw.step()
        return loss.item()

    return step


def train(rows: int, adapted: tuple[str, ...], name: str, ours: bool) -> Calls:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    clips = [speak(text) for text in SENTENCES]
    tokens = [tokenizer.encode(text).ids for text in SENTENCES]
    step = open_trainer(name, ours, adapted)
    for start in range(WARM_UP + STEPS):
        chosen = [(start + at) % len(SENTENCES) for at in range(rows)]
        longest = max(len(tokens[at]) for at in chosen)
        padded = np.array([tokens[at] + [-100] * (longest - len(tokens[at])) for at in chosen])
        yield partial(step, [clips[at] for at in chosen], padded[:, :-1].clip(0), padded[:, 1:].copy())


# Each with the largest ratio of time that passes.
ROWS: dict[str, tuple[Callable[[str, bool], Calls], float]] = {
    "step-all-linear": (partial(train, 4, ALL_LINEAR), 0.7),
    "step-q-v": (partial(train, 4, ("q_proj", "v_proj")), 0.7),
    "transcribe-one": (partial(transcribe, SENTENCES[:1]), 1.0),
    "transcribe-four": (partial(transcribe, SENTENCES[:4]), 1.0),
    "transcribe-long": (partial(transcribe, [" ".join(SENTENCES * 2)]), 1.0),
}


def race(row: str, name: str, rounds: int) -> bool:
    """Whether claret is right, and fast enough."""
    calls, most = ROWS[row]
    ours, peer = harness.race(
        {"claret": partial(calls, name, True), "peer": partial(calls, name, False)}, rounds
    ).values()
    first, wanted = ours.results[0], peer.results[0]
    right = first.shape == wanted.shape and np.allclose(first, wanted, rtol=1e-3)
    print(f"{row:16} {harness.describe(ours, peer)}{'' if right else '  WRONG RESULT'}", flush=True)
    return right and ours.seconds <= most * peer.seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--model", default="openai/whisper-tiny", help="a multilingual Whisper on the hub")
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS, help="processes for each engine")
    args = parser.parse_args()
    passed = [race(row, args.model, args.rounds) for row in ROWS if row.startswith(tuple(args.names))]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
