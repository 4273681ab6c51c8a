"""LanguageModel: generates text, and learns from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from claret.session.tasks.pipelines.generator import Generator

if TYPE_CHECKING:
    from claret.session.data.rows import Data
    from claret.session.tasks.conversation import Conversation
    from claret.session.tasks.report import Report
    from claret.session.training.fit.history import History


class LanguageModel(Generator):
    """A decoder or an encoder-decoder, as onnxruntime-genai, optimum or transformers.js writes it.

    Calls from several threads take turns.

    Args:
        folder: A folder, one of its ONNX files, a `.gguf` file, or `hf://OWNER/REPO/PATH`.
        adapter: A folder that PEFT or `save_adapter` wrote, or llama.cpp's LoRA file.
        **options: Those of `Session`, such as `device` and `precision`.

    Raises:
        ModelError: The folder lacks a file, or the graph has an input that is unknown.

    Example:
        >>> chat = claret.text.LanguageModel("smollm2")  # doctest: +SKIP
        >>> chat.generate("What is the capital of France?")  # doctest: +SKIP
        'The capital of France is Paris.'
    """

    def chat(self, system: str | None = None, **settings: Any) -> Conversation:
        """Begin a conversation, whose answers have the settings of `respond`.

        Raises:
            InputError: The model has no chat template, or a setting is wrong.
        """
        from claret.session.tasks.conversation import Conversation

        return Conversation(self, system, settings)

    def evaluate(self, data: Data, **options: Any) -> Report:
        """The loss and the task's figures on rows such as `fit` takes. It takes the options of `claret.evaluate`."""
        from claret.session.tasks.evaluation import evaluate_text_model

        with self._take_turn():
            return evaluate_text_model(self, data, self._options, options)

    def fit(
        self,
        data: Data,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        validation: Data | None = None,
        max_length: int | None = None,
        **options: Any,
    ) -> History:
        """Learn the answers of rows with `messages`, `prompt` and `completion`, or all of rows with `text`.

        By default LoRA adapters on all layers train for 3 epochs, on batches of 4, with AdamW at a rate that falls from
        2e-4. `trainable="*"` trains the weights themselves, from 5e-5.

        Rows with `prompt`, `chosen` and `rejected` train by DPO, against the model as it is now, with the option
        `beta`. Their rates are 5e-5 and 1e-6, and they are cut at 1,024 tokens.

        Args:
            data: A JSONL or CSV file, or a list of dicts.
            validation: The same, to be evaluated after each epoch.
            max_length: Where a row is cut, in tokens. By default 2,048.
            **options: Those of `TrainOptions` and of `TrainSession`, such as `lora`, `max_steps` and `progress`.

        Raises:
            InputError: A row is malformed. The message gives its line.
        """
        from claret.session.tasks.job import Job  # which generating does not need

        named = {
            "epochs": epochs,
            "batch_size": batch_size,
            "lr": lr,
            "validation_data": validation,
            "max_length": max_length,
        }
        with self._take_turn():
            return Job(self, data, self._options_for_fit(options | named)).run()
