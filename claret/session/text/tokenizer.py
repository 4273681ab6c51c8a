"""A model's tokenizer, with its chat template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from claret.errors import InputError, ModelError
from claret.session.core.text_files import read_text
from claret.session.text.folder import Folder

Messages = Sequence[Mapping[str, Any]]


class _GenerationTag(Extension):
    """Some templates mark the answers so. Here the mark changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        try:
            self.library = tokenizers.Tokenizer.from_file(str(folder.root / "tokenizer.json"))
        except Exception as error:  # the library has no class of its own
            raise ModelError(f"cannot read {folder.root / 'tokenizer.json'}: {error}") from error
        self.library.no_padding()
        self.library.no_truncation()
        self._folder, self.settings = (
            folder,
            folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json"),
        )
        named = ((key, x.get("content") if isinstance(x, dict) else x) for key, x in self.settings.items())
        self.special = {key: text for key, text in named if key.endswith("_token") and isinstance(text, str)}

    def id_of(self, role: str) -> int | None:
        """Of a special token, such as "eos_token"."""
        return self.library.token_to_id(self.special[role]) if role in self.special else None

    def encode(self, text: str, pair: str | None = None, special: bool = True) -> tokenizers.Encoding:
        try:
            return self.library.encode(text, pair, add_special_tokens=special)
        except TypeError as error:
            raise InputError(f"a text must be a string of valid Unicode, but one is {text!r:.60}") from error

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.library.decode(list(ids), skip_special_tokens=True))

    @functools.cached_property
    def template(self) -> jinja2.Template | None:
        """It comes with a download, so it runs in a sandbox."""
        path = self._folder.root / "chat_template.jinja"
        found = (
            read_text(path)
            if path.is_file()
            else (self._folder.json("chat_template.json") or self.settings).get("chat_template")
        )
        if isinstance(found, list):
            found = next((x["template"] for x in found if x["name"] == "default"), None)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        try:
            return environment.from_string(found) if found else None
        except jinja2.TemplateError as error:
            raise ModelError(f"the chat template in {self._folder.root} is damaged: {error}") from error

    @property
    def truncation_side(self) -> str:
        """Where a long text loses its tokens: "right" or "left"."""
        return str(self.settings.get("truncation_side") or "right")

    @functools.cached_property
    def turn_end_ids(self) -> list[int]:
        """The tokens with which the chat template ends an assistant's turn."""
        chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
        try:
            after = self.render(chat, opens_answer=False).rpartition("Answer")[2]
        except InputError:
            return []
        added = self.library.get_added_tokens_decoder()
        return [x for x in self.encode(after, special=False).ids if x in added and added[x].special][:1]

    def render(self, messages: Messages, opens_answer: bool, tools: Any = None, **switches: Any) -> str:
        if not self.template:
            raise InputError(f"{self._folder.root} has no chat template, so it takes plain text and no messages")
        try:
            given = {"messages": list(messages), "tools": tools, "add_generation_prompt": opens_answer}
            return self.template.render(self.special | {"documents": None} | switches | given)
        except (jinja2.TemplateError, TypeError, OverflowError) as error:
            raise InputError(f"the chat template cannot take these messages: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
