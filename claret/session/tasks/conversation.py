"""Conversation: a chat with a language model, which remembers its turns."""

from collections import abc
from collections.abc import Mapping, Sequence
from typing import Any

from claret.errors import InputError, warn
from claret.session.tasks.generation.reply import Reply
from claret.session.tasks.pipelines.generator import Generator
from claret.session.tasks.text.chat_template import Message, Messages
from claret.session.tasks.text.messages import check_messages

_FILL_AFTER_FORGETTING = 0.75  # of the room, so that the next turns can use the cache again


class Conversation:
    """A chat that `LanguageModel.chat` has begun. The model reads only what is new in each turn.

    When the chat leaves too little of the context for an answer, the model no longer reads its oldest turns, and a
    warning says so. The system message always stays.

    Attributes:
        messages: All messages so far, also those that the model no longer reads. You may edit the list.
        reply: The last answer.

    Example:
        >>> chat = model.chat(system="Be brief.", max_new_tokens=50)  # doctest: +SKIP
        >>> chat.send("My cat is called Pickle.").text  # doctest: +SKIP
        'Pickle is a fine name.'
    """

    def __init__(self, model: Generator, system: str | None, settings: Mapping[str, Any]) -> None:
        model.tokenizer.require_template()
        self._model = model
        self._request = model.read_request(True, settings)
        self._forgotten: list[Message] = []
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.reply: Reply | None = None

    def send(self, message: str | Message | Messages) -> Reply:
        """The answer to a user's text, or to messages such as tools' results. After an error, the chat is as it was."""
        for _ in self.stream(message):
            pass
        assert self.reply
        return self.reply

    def stream(self, message: str | Message | Messages) -> abc.Generator[str, None, None]:
        """`send`, piece by piece. If you close the stream early, the chat keeps the answer as far as it came."""
        given = [{"role": "user", "content": message}] if isinstance(message, str) else message
        new = check_messages([given] if isinstance(given, Mapping) else given)
        answer = self._model.begin_answer(self._fit_context([*self.messages, *new]), self._request)
        self.reply = None
        try:
            yield from self._model.read_stream(answer)
        except Exception:
            new = []
            raise
        finally:
            reply = self._model.reply_of(answer, self._request, len(self.messages))
            if new and (answer.has_ended or reply.text):
                self.reply = reply
                self.messages += [*new, reply.message]

    def _fit_context(self, messages: list[Message]) -> list[Message]:
        """The messages that the model reads: the system's, and the latest whole turns."""
        turns = [at for at, x in enumerate(messages) if x["role"] == "user"] or [0]
        system = [x for x in messages[: turns[0]] if x["role"] in ("system", "developer")]
        context = self._model.context_length
        room = context - min(self._request.settings.count_new_tokens(0), context // 2)
        known = len(self._forgotten) if messages[: len(self._forgotten)] == self._forgotten else 0
        starts = [known, *(at for at in turns[1:] if at > known)]

        def from_place(start: int) -> list[Message]:
            return [*system, *messages[start:]] if start else messages

        if self._count_tokens(from_place(known)) <= room:
            return from_place(known)
        fitting = (at for at in starts[1:] if self._count_tokens(from_place(at)) <= room * _FILL_AFTER_FORGETTING)
        start = next(fitting, starts[-1])
        if self._count_tokens(from_place(start)) >= context:
            raise InputError(f"the message does not fit in the model's context of {context:,} tokens")
        if start > known:
            self._forgotten = messages[:start]
            count = sum(at < start for at in turns)
            warn(f"the chat outgrows the context of {context:,} tokens: the model forgets its first {count} turn(s)")
        return from_place(start)

    def _count_tokens(self, messages: Sequence[Message]) -> int:
        return len(self._model.encode_prompt(messages, self._request))
