"""A model's chat template, which writes messages as the text that the model reads."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from claret import limits
from claret.errors import ClaretError, InputError, ModelError
from claret.runtime.model.formats.text_files import read_text
from claret.session.tasks.text.folder import Folder

Message = Mapping[str, Any]
Messages = Sequence[Message]
Protect = Callable[[Any], Any]  # makes plain text of the control tokens in a value

# A chat that shows how a template behaves. Its texts are in no template.
SYSTEM: Message = {"role": "system", "content": "zqsystem"}
QUESTION: Message = {"role": "user", "content": "zqquestion"}
ANSWER: Message = {"role": "assistant", "content": "zqanswer"}
RESULT: Message = {"role": "tool", "name": "zqtool", "tool_call_id": "zq1234567", "content": "zqresult"}
_ARGUMENTS = {"zqkey": "zqvalue"}
_PARAMETERS = {"type": "object", "properties": {"zqkey": {"type": "string", "description": "A key."}}}
TOOLS = [{"type": "function", "function": {"name": "zqtool", "description": "A tool.", "parameters": _PARAMETERS}}]


def _call(arguments: Any) -> Message:
    call = {"id": RESULT["tool_call_id"], "type": "function", "function": {"name": "zqtool", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


CALL = _call(_ARGUMENTS)

_REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
_NO_CONTENT: list[Message] = [{}, {"content": ""}, {"content": None}]


def read_chat_template(
    folder: Folder, settings: Mapping[str, Any], special: Mapping[str, str], protect: Protect | None
) -> "ChatTemplate | None":
    """The template in a file of its own, else in the tokenizer's `settings`, else in chat_template.json."""
    files = {x.stem: x for x in (folder.root / "additional_chat_templates").glob("*.jinja")}
    if (default := folder.root / "chat_template.jinja").is_file():
        files["default"] = default
    found: Any = {name: read_text(file) for name, file in files.items()}
    found = found or settings.get("chat_template") or folder.json("chat_template.json").get("chat_template")
    if not found:
        return None
    if isinstance(found, list) and all(isinstance(x, dict) for x in found):
        found = {x.get("name"): x.get("template") for x in found}
    sources = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(x, str) for x in sources.values()):
        raise ModelError(f"the chat template in {folder.root} must be a text, or a list of names and templates")
    name = f"the chat template in {folder.root}"
    return ChatTemplate(sources, special, name, protect) if any(sources.values()) else None


def reasoning_of(message: Message) -> Any:
    return next((message[key] for key in _REASONING_FIELDS if message.get(key) is not None), None)


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The name and the arguments of a tool call, which some data gives without the `function` around them."""
    function: Mapping[str, Any] = call.get("function", call)
    return function


class ChatTemplate:
    """Renders a chat as transformers does, but first gives each message a form that the template can write.

    Templates differ in whether they take a content as a text or in parts, and a call's arguments as an object or as
    JSON. Given the other form, many write nothing, or Python's notation for a list.
    """

    def __init__(
        self, sources: Mapping[str, str], special: Mapping[str, str], name: str, protect: Protect | None = None
    ) -> None:
        self.name = name
        self.source = "".join(sources.values())
        self._protect = protect
        self.sources = sources
        self._special = special
        self._compiled: dict[str, Callable[[Mapping[str, Any]], str]] = {}
        self._content_probes: dict[tuple[str, bool], bool] = {}

    def render(
        self, messages: Messages, opens_answer: bool, tools: Any = None, switches: Mapping[str, Any] | None = None
    ) -> str:
        if (length := sum(len(text_of(x)) for x in messages)) > limits.max_text_chars:
            raise InputError(limits.exceeded("max_text_chars", f"a chat has {length:,} characters"))
        if self._protect:
            # An assistant's own tokens, such as <think>, are what the model wrote or must learn to write.
            messages = [x if x["role"] == "assistant" else self._protect(x) for x in messages]
            tools, switches = self._protect([tools, switches])
        return self._run([self._adapt(x) for x in messages], opens_answer, tools or None, switches or {})

    def _run(self, messages: Messages, opens_answer: bool, tools: Any, switches: Mapping[str, Any]) -> str:
        run = self._template("tool_use" if tools is not None and "tool_use" in self.sources else "default")
        given = {"messages": list(messages), "tools": tools, "add_generation_prompt": opens_answer}
        try:
            return run({**self._special, "documents": None, **switches, **given})
        except ClaretError:
            raise
        except Exception as error:  # a template can cause any of Python's errors
            raise InputError(f"{self.name} cannot take these messages: {error!s:.300}") from error

    def _template(self, name: str) -> Callable[[Mapping[str, Any]], str]:
        from claret.session.tasks.text import sandbox  # only chats need jinja2

        if name not in self.sources:
            raise InputError(f"{self.name} has no default, only {', '.join(map(str, self.sources))}")
        if name not in self._compiled:
            template = sandbox.compile_template(self.sources[name], self.name)
            self._compiled[name] = functools.partial(sandbox.run_template, template)
        return self._compiled[name]

    def _adapt(self, given: Message) -> Message:
        message = {key: value for key, value in given.items() if value is not None}
        if (reasoning := reasoning_of(message)) is not None:
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
        if message.get("tool_calls"):
            message["tool_calls"] = [self._adapt_call(x) for x in message["tool_calls"]]
        if message.get("content"):
            message["content"] = self._adapt_content(message["role"], message["content"])
        elif message.get("tool_calls") and (forms := self._empty_contents):
            own = {"content": message.pop("content")} if "content" in message else {}
            message |= own if own in forms else forms[0]
        return message

    def _adapt_content(self, role: str, content: Any) -> Any:
        in_parts = _is_parts(content)
        if not (in_parts or isinstance(content, str)):
            return content
        if self._writes_content(role, in_parts) or not self._writes_content(role, not in_parts):
            return content
        if not in_parts:
            return [{"type": "text", "text": content}]
        if other := next((x["type"] for x in content if x["type"] != "text"), None):
            raise InputError(f"{self.name} cannot write a content's part of the type {other!r}")
        return "".join(x["text"] for x in content)

    def _adapt_call(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = dict(function_of(call))
        arguments = function.get("arguments")
        if isinstance(arguments, str) and self._argument_type is dict:
            try:
                function["arguments"] = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                raise InputError(f"a tool call's arguments must be JSON, but are {arguments!r:.80}") from None
        elif isinstance(arguments, dict) and self._argument_type is str:
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": function} if "function" in call else function

    def _probe(self, messages: Messages, tools: Any = None) -> str:
        """The text of these messages as they are; empty if the template refuses them."""
        try:
            return self._run(messages, False, tools, {})
        except InputError:
            return ""

    def _writes_content(self, role: str, in_parts: bool) -> bool:
        if (role, in_parts) not in self._content_probes:
            text = "zqcontent"
            message = {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            question = QUESTION if role == "user" else self._adapt(QUESTION)
            if role == "user":
                written = self._probe([message])
            elif role == "assistant":
                written = self._probe([question, message])
            elif role == "tool":
                written = self._probe([question, self._adapt(CALL), {**RESULT, **message}], TOOLS)
            else:
                written = self._probe([message, question])
            is_dumped = f"'text': '{text}'" in written or f'"text": "{text}"' in written
            self._content_probes[role, in_parts] = text in written and not is_dumped
        return self._content_probes[role, in_parts]

    def _probe_call(self, content: Message, arguments: Any) -> str:
        """The text of a tool call; empty unless the template writes it."""
        written = self._probe([self._adapt(QUESTION), {**_call(arguments), **content}], TOOLS)
        return written if "zqvalue" in written else ""

    @functools.cached_property
    def _empty_contents(self) -> list[Message]:
        """The ways to have no content with which the template writes a call."""
        forms = _ARGUMENTS, json.dumps(_ARGUMENTS)
        return [content for content in _NO_CONTENT if any(self._probe_call(content, x) for x in forms)]

    @functools.cached_property
    def _argument_type(self) -> type | None:
        """The type in which the template takes a call's arguments; None if either serves."""
        content = next(iter(self._empty_contents), {})
        from_object = self._probe_call(content, _ARGUMENTS)
        from_json = self._probe_call(content, json.dumps(_ARGUMENTS))
        if from_object == from_json or repr(_ARGUMENTS) in from_object:
            return None
        return dict if from_object else str


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(x, Mapping) and "type" in x for x in content)


def text_of(message: Message) -> str:
    """The text of a message's content, whether or not that is in parts."""
    content: Any = message.get("content") or ""
    if _is_parts(content):
        return "".join(x["text"] for x in content if x["type"] == "text")
    return content if isinstance(content, str) else ""
