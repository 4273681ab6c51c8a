"""A language model's answers to the rows of a job."""

from collections.abc import Sequence
from dataclasses import replace

from claret.errors import InputError
from claret.session.tasks.answers import Answers
from claret.session.tasks.generation.loop import Answer
from claret.session.tasks.job_data import JobData
from claret.session.tasks.options import GenerationOptions
from claret.session.tasks.pipelines.generator import Generator, Request
from claret.session.tasks.progress import track
from claret.session.tasks.text.chat_template import Messages, text_of
from claret.session.tasks.text.chats import Chat

_BATCH_SIZE = 8


def answer_chats(generator: Generator, chats: Sequence[Chat], data: JobData) -> Answers:
    """Answer each chat in place of its last message. All rows are checked before the first is answered."""
    options = data.generation
    shared = generator.read_request(options.chat, options.settings)
    requests = [
        replace(shared, tools=x.tools or shared.tools, switches={**shared.switches, **x.switches}) for x in chats
    ]
    answers = []
    for row, chat, request in zip(data.rows, chats, requests, strict=True):
        try:
            answers.append(generator.begin_answer(_prompt_of(chat, options), request))
        except InputError as error:
            raise row.problem(f"cannot be used: {error}") from None
    names = _result_names(requests, options)
    rows = [row.fields for row in data.rows]
    results = data.partial_answers.restore(rows, names)
    places: dict[Answer, int] = {answer: at for at, answer in enumerate(answers) if at not in results}
    bar = track(range(len(places)), len(places), "answering", data.options.progress)
    next(bar, None)  # it counts an item once the next is taken

    def keep(batch: list[Answer]) -> None:
        done = [places[answer] for answer in batch]
        for at in done:
            fields = generator.reply_of(answers[at], requests[at], len(chats[at].messages) - 1).to_dict()
            results[at] = {name: fields.get(name, []) for name in names}
            next(bar, None)
        data.partial_answers.add([(rows[at], results[at]) for at in done])

    try:
        generator.complete(list(places), data.options.batch_size or _BATCH_SIZE, keep)
    finally:
        bar.close()
    return Answers({}, {name: [results[at][name] for at in range(len(rows))] for name in names}, rows=rows)


def _prompt_of(chat: Chat, options: GenerationOptions) -> str | Messages:
    """A row's own system message counts before the option."""
    if options.system and chat.messages[0]["role"] != "system":
        return [{"role": "system", "content": options.system}, *chat.messages[:-1]]
    return text_of(chat.messages[0]) if chat.is_pair else chat.messages[:-1]


def _result_names(requests: Sequence[Request], options: GenerationOptions) -> list[str]:
    is_wanted = {"answer": True, "tool_calls": any(x.tools for x in requests), "logprobs": options.logprobs is not None}
    return [name for name in is_wanted if is_wanted[name]]
