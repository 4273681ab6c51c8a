"""Reply: an answer with all that is known of it."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class TokenLogprob:
    """A token with its log-probability, by the model's own logits, before any penalty or temperature.

    Attributes:
        top: For a token that was chosen, the likeliest tokens at its place.
    """

    token: str
    id: int
    logprob: float
    top: "list[TokenLogprob]" = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    """A language model's answer.

    Attributes:
        text: The answer, without the calls in `tool_calls`.
        finish_reason: "stop", "tool_calls", "length" if a limit has cut the answer, or "interrupted".
        tool_calls: Each is `{"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}`.
        logprobs: With the setting `logprobs`, an entry for each new token, the end token among them.
    """

    text: str
    finish_reason: str
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its chat."""
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text, **calls}

    def to_dict(self) -> dict[str, Any]:
        """The fields that the commands write as JSON. The text is called `answer`."""
        fields: dict[str, Any] = {"answer": self.text, "finish_reason": self.finish_reason}
        if self.tool_calls:
            fields["tool_calls"] = self.tool_calls
        if self.logprobs is not None:
            fields["logprobs"] = [
                asdict(x, dict_factory=lambda pairs: {key: value for key, value in pairs if value != []})
                for x in self.logprobs
            ]
        return fields
