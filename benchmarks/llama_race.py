"""Generation from a GGUF file, beside llama.cpp: python benchmarks/llama_race.py FILE...

harness.py has the method. Needs claret, and llama-cpp-python, which pip compiles for this processor.
"""

import argparse
import os
import sys
from functools import partial

import harness

QUESTION = "Write a long story about a lighthouse."
MESSAGES = [{"role": "user", "content": QUESTION}]
WORDS = "one two three four five six seven eight".split()  # noqa: SIM905  each prompt is new, so no cache helps
PROMPT_TOKENS, NEW_TOKENS, COMMAND_TOKENS = 256, 64, 32


def open_llama_cpp(file):
    import llama_cpp

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), os.cpu_count())
    return llama_cpp.Llama(file, n_ctx=2048, flash_attn=True, verbose=False, **threads)


def calls_for(work, read, stream):
    if work == "prompt":
        yield from (partial(read, f" {word}" * PROMPT_TOKENS) for word in WORDS)
        return
    pieces = stream()
    for _ in range(NEW_TOKENS - 8):  # a piece of text may take two tokens
        yield lambda: len(next(pieces))


def in_claret(file, work):
    import claret

    model = claret.text.LanguageModel(file)
    read = partial(model.generate, chat=False, max_new_tokens=1)
    yield from calls_for(work, read, partial(model.stream, QUESTION, max_new_tokens=NEW_TOKENS))


def in_llama_cpp(file, work):
    model = open_llama_cpp(file)
    stream = partial(model.create_chat_completion, MESSAGES, temperature=0, max_tokens=NEW_TOKENS, stream=True)
    yield from calls_for(work, partial(model, max_tokens=1, temperature=0), stream)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    for file in parser.parse_args().files:
        for work in "prompt", "token":
            engines = {"claret": partial(in_claret, file, work), "peer": partial(in_llama_cpp, file, work)}
            print(f"{os.path.basename(file):14} {work:8} {harness.describe(*harness.race(engines).values())}")
        command = ["-m", "claret", "generate", file, "--prompt", QUESTION, "--max-new-tokens", COMMAND_TOKENS]
        (cold, warm), (_, theirs) = harness.start_seconds({"claret": command, "peer": [__file__, "-", file]}).values()
        print(f"{'':14} command  time {warm / theirs:5.2f}x ({warm:.2f} / {theirs:.2f} s), empty cache {cold:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["-"]:
        open_llama_cpp(sys.argv[2]).create_chat_completion(MESSAGES, temperature=0, max_tokens=COMMAND_TOKENS)
    else:
        main()
