"""Turns clips into samples. Their labels are made at once, and their features for each batch."""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.session.architectures import whisper
from claret.session.data.audio_files import measure_seconds
from claret.session.data.audio_folders import Clip
from claret.session.data.log_mel import Spectrogram
from claret.session.tasks.generation.decoder import ENCODER_FEATURES, Decoder
from claret.session.tasks.options import TrainOptions, as_list
from claret.session.tasks.pipelines.transcriber import Transcriber
from claret.session.tasks.progress import track
from claret.session.tasks.speech.clips import naming_row
from claret.session.tasks.speech.spec_augment import mask_spans
from claret.session.tasks.text.examples import IGNORED, Texts
from claret.session.tasks.text.padding import pad_rows


class SampleMaker:
    """Reads clips for one model.

    Attributes:
        detected: How often the model has heard each language, in the clips that name none.
    """

    def __init__(self, transcriber: Transcriber, options: TrainOptions) -> None:
        columns = [*as_list(options.text), *as_list(options.label)]
        if len(columns) > 1:
            raise InputError(f"a clip has one transcription, not {columns}")
        self.detected = Counter[str]()
        self._column = columns[0] if columns else None
        self._transcriber = transcriber
        self._options = options
        self._language = transcriber.choose_language(options.language)

    def transcription_of(self, clip: Clip) -> str:
        return clip.transcription(self._column)

    def language_of(self, clip: Clip) -> str | None:
        """The row's own, or else the job's."""
        row = clip.row
        with naming_row(clip):
            return self._transcriber.choose_language(row.text("language")) if row.has("language") else self._language

    def check(self, clips: Sequence[Clip], allows_long: bool = False) -> list[Clip]:
        """Refuse a clip that cannot be learnt. With `allows_long`, gives only those that fit in a window."""
        most = self._transcriber.log_mel.chunk_length
        kept = []
        for clip in track(clips, len(clips), "reading clips", self._options.progress):
            with naming_row(clip):
                self.transcription_of(clip)
                self.language_of(clip)
                seconds = measure_seconds(audio := clip.audio, most + 1)
                if not seconds:
                    raise InputError(f"{audio} holds no samples")
                # A codec may add a few samples, which make no further frame.
                if seconds < most + self._transcriber.log_mel.frame_seconds:
                    self._encode(clip, None)
                    kept.append(clip)
                elif not allows_long:
                    raise InputError(f"{audio} is longer than the model's {most} seconds; cut it and its text in parts")
        return kept

    def make(self, clips: Sequence[Clip]) -> Texts:
        """The samples of clips that have been checked."""
        transcriber = self._transcriber
        languages = [self.language_of(clip) for clip in clips]
        unknown = [at for at, language in enumerate(languages) if language is None]
        for at in track(unknown, len(unknown), "detecting languages", self._options.progress and bool(unknown)):
            languages[at] = language = transcriber.detect_language(clips[at].audio)
            self.detected[language] += 1
        tokens = [self._encode(clip, language) for clip, language in zip(clips, languages, strict=True)]
        decoder = Decoder(transcriber.model, transcriber.folder)
        config = whisper.FAMILY.read_config(transcriber.folder.json("config.json"), transcriber.folder.root)

        def inputs_at(epoch: int | None, rows: Array) -> dict[str, Array]:
            features = np.stack([Spectrogram(clips[at].audio, transcriber.log_mel).window(0) for at in rows])
            if epoch is not None and config.apply_spec_augment:
                for at, sample in zip(rows, features, strict=True):
                    mask_spans(sample, config, np.random.default_rng([self._options.seed or 0, epoch, at]))
            return decoder.training_inputs([tokens[at][:-1] for at in rows], []) | {ENCODER_FEATURES: features}

        return Texts(
            functools.partial(inputs_at, None),
            np.arange(len(clips)),
            names=[clip.row.place for clip in clips],
            inputs_for_epoch=lambda epoch: functools.partial(inputs_at, epoch),
            token_counts=np.array([len(x) - 1 for x in tokens]),
            labels_at=lambda rows: pad_rows([tokens[at][1:] for at in rows], IGNORED),
        )

    def _encode(self, clip: Clip, language: str | None) -> list[int]:
        """The prompt, the text and the end token. As in transformers' recipe, all but the first are learnt."""
        transcriber = self._transcriber
        config = transcriber.config
        limit = min(transcriber.context_length, self._options.max_length or transcriber.context_length)
        text = transcriber.tokenizer.text_ids(self.transcription_of(clip), limit, special=False)
        end = transcriber.end_ids[-1]
        if controls := [token for token in text if end <= token <= config.no_timestamps_id]:
            raise InputError(f"its text holds the special token {transcriber.tokenizer.decode(controls[:1], True)}")
        prompt = config.prompt(language, None, has_timestamps=text[0] in transcriber.time_ids)
        if len(prompt) + len(text) > limit:
            raise InputError(f"its text has more than the {limit - len(prompt):,} tokens that fit")
        return [*(token or 0 for token in prompt), *text, end]
