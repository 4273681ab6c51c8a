"""Language models and text encoders, from a folder or a name on the Hugging Face hub."""

from typing import TYPE_CHECKING

from claret.session.tasks.conversation import Conversation
from claret.session.tasks.generation.reply import Reply, TokenLogprob
from claret.session.tasks.language_model import LanguageModel

if TYPE_CHECKING:
    from claret.session.tasks.text_encoder import TextEncoder
else:

    def __getattr__(name: str) -> object:
        """A language model starts without the encoders' imports."""
        if name != "TextEncoder":
            raise AttributeError(f"module 'claret.text' has no attribute {name!r}")
        from claret.session.tasks.text_encoder import TextEncoder

        return TextEncoder


__all__ = ["Conversation", "LanguageModel", "Reply", "TextEncoder", "TokenLogprob"]
