"""Language models and text encoders, from a folder or a name on the Hugging Face hub."""

from claret.session.text.encoder import TextEncoder
from claret.session.text.language_model import LanguageModel

__all__ = ["LanguageModel", "TextEncoder"]
