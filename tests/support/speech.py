"""A tiny Whisper with random weights and windows of one second, and tones that stand for words."""

import json

import numpy as np
import soundfile
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import pretrained

RATE = 16000
PITCHES = {"low": 300, "middle": 1100, "high": 3500}
_SPECIAL = "endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "nospeech", "notimestamps"
_TOKENS = ["?", *PITCHES, *(f"<|{x}|>" for x in _SPECIAL), *(f"<|{at / 50:.2f}|>" for at in range(51))]
IDS = {token.strip("<|>"): at for at, token in enumerate(_TOKENS)}

CONFIG = {
    "model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"], "vocab_size": len(IDS),
    "num_mel_bins": 16, "d_model": 32, "max_source_positions": 50, "max_target_positions": 12, "encoder_layers": 1,
    "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32, "pad_token_id": IDS["endoftext"], "eos_token_id": IDS["endoftext"],
    "decoder_start_token_id": IDS["startoftranscript"],
}  # fmt: skip
GENERATION = {
    "is_multilingual": True, "lang_to_id": {f"<|{x}|>": IDS[x] for x in ("en", "de")},
    "forced_decoder_ids": [[1, None], [2, IDS["transcribe"]]], "max_initial_timestamp_index": 5,
    "suppress_tokens": [0, *(IDS[x] for x in _SPECIAL[1:-1])], "begin_suppress_tokens": [IDS["endoftext"]],
}  # fmt: skip


def write_model(folder, config=(), **generation):
    pretrained.write_checkpoint(folder, CONFIG | dict(config))
    tokenizer = Tokenizer(models.WordLevel({token: at for at, token in enumerate(_TOKENS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([f"<|{x}|>" for x in _SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {"eos_token": "<|endoftext|>", "language": "English", "task": "transcribe"},
        "preprocessor_config.json": {"feature_size": 16, "chunk_length": 1},
        "generation_config.json": GENERATION | generation,
    }
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings))
    return folder


def tone(word, seconds=0.5, rate=RATE):
    return np.float32(0.3 * np.sin(2 * np.pi * PITCHES[word] * np.arange(round(seconds * rate)) / rate))


def write_clips(folder, words=tuple(PITCHES), **fields):
    folder.mkdir(parents=True)
    for word in words:
        soundfile.write(folder / f"{word}.wav", tone(word), RATE)
    rows = [{"file_name": f"{word}.wav", "transcription": word, **fields} for word in words]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder
