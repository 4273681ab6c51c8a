"""Speech models, from a folder or a name on the Hugging Face hub."""

from claret.session.tasks.pipelines.transcriber import Segment, Transcript
from claret.session.tasks.speech_model import SpeechModel

__all__ = ["Segment", "SpeechModel", "Transcript"]
