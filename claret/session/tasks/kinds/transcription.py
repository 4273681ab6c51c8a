"""Transcription: a speech model learns and writes what recordings say."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from claret.errors import InputError, warn
from claret.session.data.audio_files import measure_seconds
from claret.session.data.audio_folders import Clip
from claret.session.tasks.answers import Answers
from claret.session.tasks.kinds.completion import make_token_loss
from claret.session.tasks.kinds.speech_samples import SampleMaker
from claret.session.tasks.kinds.task import Task, Training
from claret.session.tasks.partial_answers import CHECKSUM
from claret.session.tasks.pipelines.transcriber import BATCH_SIZE, Transcriber, Transcript
from claret.session.tasks.run_settings import hash_contents
from claret.session.tasks.speech.clips import naming_row, read_clips
from claret.session.tasks.speech.error_rates import error_rates
from claret.session.training.losses.standard import Loss


class Transcription(Task):
    NAME = "speech"
    NEEDS = "a Whisper model"
    DEFAULTS: ClassVar = {"batch_size": BATCH_SIZE}
    PREFERS_LORA = True
    RATES: ClassVar = {"lora": 1e-3, "full": 1e-5}
    GIVES_ARRAYS = False
    GENERATES = True

    pipeline: Transcriber

    def is_suitable(self) -> bool:
        return isinstance(self.pipeline, Transcriber)

    def prepare(self, loss: Loss | None) -> Training:
        on_logits = make_token_loss(loss)
        maker = SampleMaker(self.pipeline, self.options)
        clips = read_clips(self.data)
        maker.check([*clips.main, *clips.held_out])
        data = maker.make(clips.main)
        held_out = maker.make(clips.held_out) if clips.held_out else None
        notes = list(clips.notes)
        if maker.detected:
            heard = ", ".join(f"{code} in {count:,}" for code, count in maker.detected.most_common())
            notes.append(f"the model hears {heard} clip(s); if that is wrong, give --language")
        return Training(self.pipeline.model, data, held_out, on_logits, notes=notes)

    def prepare_evaluation(self, loss: Loss | None) -> Training:
        on_logits = make_token_loss(loss)
        maker = SampleMaker(self.pipeline, self.options)
        self._scored = read_clips(self.data)
        short = maker.check(self._scored.main, allows_long=True)
        if count := len(self._scored.main) - len(short):
            warn(f"{count:,} clip(s) are too long for a loss, and count only in the error rates")
        return Training(self.pipeline.model, maker.make(short), None, on_logits)

    def score_answers(self) -> dict[str, Any]:
        maker = SampleMaker(self.pipeline, self.options)
        clips = self._scored.main
        pairs = zip(map(maker.transcription_of, clips), self._answer_all(clips, {})["answer"], strict=True)
        split = {"split": self._scored.split} if self._scored.split else {}
        return {"samples": len(clips), **error_rates(pairs), **split}

    def answer(self) -> Answers:
        clips = read_clips(self.data)
        every = clips.main
        columns = self._answer_all(every, self._settings)
        rows, files = [clip.fields for clip in every], list(map(_name_clip, every))
        return Answers({}, columns, columns["answer"], rows, files, notes=clips.notes)

    def _answer_all(self, clips: Sequence[Clip], settings: dict[str, Any]) -> dict[str, list[Any]]:
        """The results by their names. Those of a run that was stopped are taken over."""
        rows = [clip.fields for clip in clips]
        names = ["answer"] if all(clip.row.has("language") for clip in clips) else ["answer", "language"]
        partial = self.data.partial_answers
        keys = [row | {CHECKSUM: x} for row, x in zip(rows, _hash_files(clips), strict=True)] if partial.path else rows
        results = partial.restore(keys, names)
        places = [at for at in range(len(clips)) if at not in results]
        for done, transcript in self._transcribe([clips[at] for at in places], settings):
            at = places[done]
            results[at] = dict(zip(names, (transcript.text, transcript.language), strict=False))
            partial.add([(keys[at], results[at])])
        return {name: [results[at][name] for at in range(len(clips))] for name in names}

    @property
    def _settings(self) -> dict[str, Any]:
        generation = self.data.generation
        if generation.system or not generation.chat:
            raise InputError("--system and --no-chat are for language models, but the task is speech")
        return {name: value for name, value in generation.settings.items() if value not in (None, [], {})}

    def _transcribe(self, clips: Sequence[Clip], settings: dict[str, Any]) -> Iterator[tuple[int, Transcript]]:
        """All clips are read once first, so that a bad one wastes no work."""
        maker = SampleMaker(self.pipeline, self.options)
        languages = list(map(maker.language_of, clips))
        seconds = 0.0
        for clip in clips:
            with naming_row(clip):
                seconds += measure_seconds(clip.audio)
        recordings = zip((clip.audio for clip in clips), languages, strict=True)
        size = self.options.batch_size or BATCH_SIZE
        return self.pipeline.transcribe_each(recordings, size, seconds if self.options.progress else None, settings)


def _name_clip(clip: Clip) -> str:
    with naming_row(clip):
        return str(clip.audio)


def _hash_files(clips: Sequence[Clip]) -> Iterator[str]:
    hash_path = functools.cache(hash_contents)  # many clips may be parts of one file
    for clip in clips:
        with naming_row(clip):
            digest = hash_path(file) if isinstance(file := clip.file, Path) else hash_contents(file.contents)
        yield digest
