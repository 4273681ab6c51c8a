"""SpeechModel: transcribes recordings, and learns from them."""

from typing import Any

from claret.session.data.rows import Data
from claret.session.tasks.evaluation import evaluate_text_model
from claret.session.tasks.job import Job
from claret.session.tasks.pipelines.transcriber import Transcriber
from claret.session.tasks.report import Report
from claret.session.training.fit.history import History


class SpeechModel(Transcriber):
    """Whisper, from a checkpoint or from the ONNX files that optimum or transformers.js writes.

    Calls from several threads take turns.

    Args:
        folder: A folder, its decoder's ONNX file, or `hf://OWNER/REPO/PATH`.
        adapter: A folder that PEFT or `save_adapter` wrote.
        **options: Those of `Session`, such as `device` and `precision`.

    Raises:
        ModelError: The folder lacks a file, or holds no speech model.

    Example:
        >>> whisper = claret.speech.SpeechModel("hf://openai/whisper-tiny")  # doctest: +SKIP
        >>> whisper.transcribe("greeting.wav").text  # doctest: +SKIP
        'Good morning, how are you today?'
    """

    def evaluate(self, data: Data, **options: Any) -> Report:
        """The loss and the error rates on clips such as `fit` takes. It takes the options of `claret.evaluate`."""
        with self._lock:
            return evaluate_text_model(self, data, self._options, options)

    def fit(self, data: Data, epochs: int | None = None, validation: Data | None = None, **options: Any) -> History:
        """Learn the transcriptions of clips of up to 30 seconds.

        By default LoRA adapters on all linear layers train for 3 epochs, on batches of 4, with AdamW at a rate that
        falls from 1e-3. `trainable="*"` trains the weights themselves, from 1e-5.

        Args:
            data: A folder with a metadata.jsonl or a metadata.csv, such a file, or a list of dicts. Each row has a
                `file_name` and a `transcription`.
            validation: The same, to be evaluated after each epoch.
            **options: Those of `TrainOptions` and of `TrainSession`, such as `language`, `lr` and `batch_size`.

        Raises:
            InputError: A clip cannot be learnt. The message gives its row and the cause.
        """
        with self._lock:
            return Job(
                self, data, self._options_for_fit(options | {"epochs": epochs, "validation_data": validation})
            ).run()
