"""Tunes t5-small to rewrite dates in ISO form, and generates from it. The folder is optimum's export:

pip install optimum-onnx[onnxruntime]
optimum-cli export onnx --model google-t5/t5-small --task text2text-generation-with-past t5-small
python examples/t5.py t5-small
"""

import datetime
import random
import sys

import claret

FORMS = "{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0:%Y}", "{0:%A}, {0.day} {0:%b %Y}"


def dates(count):
    draw, first = random.Random(0), datetime.date(1950, 1, 1)
    days = (first + datetime.timedelta(offset) for offset in draw.sample(range(27_000), count))
    return [{"prompt": f"date: {draw.choice(FORMS).format(day)}", "completion": day.isoformat()} for day in days]


def report(model, rows):
    answers = model.generate([row["prompt"] for row in rows], max_new_tokens=12)
    right = sum(answer == row["completion"] for answer, row in zip(answers, rows, strict=True))
    print(f"{right} of {len(rows)} right; {rows[0]['prompt']!r} gives {answers[0]!r}")


if __name__ == "__main__":
    rows = dates(1250)
    held_out, seen = rows[:50], rows[50:]
    with claret.text.LanguageModel(sys.argv[1]) as model:
        report(model, held_out)
        model.fit(seen, epochs=2, batch_size=16, lr=3e-3, progress=True)
        report(model, held_out)
        model.save("t5-dates")
