"""Language models and text encoders, from a folder or a name on the Hugging Face hub."""

from claret.session.tasks.conversation import Conversation
from claret.session.tasks.generation.reply import Reply, TokenLogprob
from claret.session.tasks.language_model import LanguageModel
from claret.session.tasks.text_encoder import TextEncoder

__all__ = ["Conversation", "LanguageModel", "Reply", "TextEncoder", "TokenLogprob"]
