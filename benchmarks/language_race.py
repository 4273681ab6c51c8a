"""Time claret on real language models, beside ONNX Runtime and PyTorch with PEFT. Below 1, claret is faster or smaller.

    python benchmarks/language_race.py [NAME_START ...] [--most RATIO] [--memory RATIO] [--folder FOLDER]

The decoder is SmolLM2-135M-Instruct as onnxruntime-genai's builder writes it, in float32 and in 4 bits, unedited. The
encoder is all-MiniLM-L6-v2's published files. DPO takes the decoder's checkpoint; both engines are given the
reference's log-probabilities, and make logits only for the answers. harness.py has the method.
Needs claret, onnxruntime, onnxruntime-genai, torch, transformers and peft.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
from harness import WARM_UP, Calls

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "Xenova/all-MiniLM-L6-v2"
CACHES = {f"past_key_values.{n}.{part}": f"present.{n}.{part}" for n in range(30) for part in ("key", "value")}
ADAPTED = "o_proj", "down_proj"
BETA = 0.1
rng = np.random.default_rng(0)


def prepare(folder: Path) -> None:
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    for form in "fp32", "int4":
        if not (folder / form / "genai_config.json").exists():
            build = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", DECODER, "-p", form, "-e", "cpu"]
            places = ["-o", folder / form, "-c", folder / "downloads", "--extra_options", "hf_token=false"]
            subprocess.run([*build, *places], check=True, capture_output=True)
    for name in "model", "model_quantized":
        hf_hub_download(ENCODER, f"onnx/{name}.onnx", local_dir=folder)
    prose = " ".join((topics["execmodel"] + topics["objects"] + topics["compound"]).split())  # from Python's manual
    np.save(folder / "tokens.npy", Tokenizer.from_file(str(folder / "fp32/tokenizer.json")).encode(prose).ids)


def text(folder: Path, rows: int, length: int) -> np.ndarray:
    tokens = np.load(folder / "tokens.npy")
    return np.stack([tokens[start : start + length] for start in rng.integers(0, len(tokens) - length, rows)])


def no_past(rows: int) -> dict[str, np.ndarray]:
    return dict.fromkeys(CACHES, np.zeros((rows, 3, 0, 64), np.float32))


def open_runner(ours: bool, path: Path, state: dict[str, str] | None = None) -> Callable[[dict[str, Any]], np.ndarray]:
    """Gives the first output. With `state`, a run that brings no caches continues the last one."""
    if ours:
        import claret

        session = claret.Session(path, device="opencl", state=state)
        return lambda inputs: next(iter(session.run(inputs).values()))
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    peer, kept = onnxruntime.InferenceSession(path, options), {}
    names = [peer.get_outputs()[0].name, *(state or {}).values()]

    def run(inputs: dict[str, Any]) -> np.ndarray:
        first, *rest = peer.run(names, kept | inputs)
        kept.update(zip(state or {}, rest, strict=True))
        return first

    return run


def prompt(form: str, ours: bool, folder: Path) -> Calls:
    run = open_runner(ours, folder / form / "model.onnx")
    for ids in text(folder, WARM_UP + 6, 256)[:, None]:
        yield lambda ids=ids: run({"input_ids": ids, "attention_mask": np.ones_like(ids), **no_past(1)})[0, -1]


def decode(form: str, ours: bool, folder: Path) -> Calls:
    run, ids = open_runner(ours, folder / form / "model.onnx", CACHES), text(folder, 1, 100)
    run({"input_ids": ids[:, :32], "attention_mask": np.ones((1, 32), np.int64), **no_past(1)})
    for at in range(32, 100):
        yield partial(run, {"input_ids": ids[:, at : at + 1], "attention_mask": np.ones((1, at + 1), np.int64)})


def open_trainer(
    form: str, ours: bool, folder: Path, **options: bool
) -> Callable[[np.ndarray, np.ndarray, np.ndarray], float]:
    if ours:
        import claret

        trainer = claret.TrainSession(
            folder / form / "model.onnx",
            claret.losses.CrossEntropy(),
            claret.optim.AdamW(1e-4),
            lora=claret.LoRA([f"*{name}*" for name in ADAPTED], rank=8, alpha=16),
            device="opencl",
            **options,
        )
        return lambda ids, mask, labels: trainer.step(
            {"input_ids": ids, "attention_mask": mask, **no_past(len(ids))}, labels
        )
    import peft
    import torch
    import transformers

    net = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    net = peft.get_peft_model(net, peft.LoraConfig(r=8, lora_alpha=16, target_modules=ADAPTED)).train()
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], 1e-4, fused=True)

    def step(ids: np.ndarray, mask: np.ndarray, labels: np.ndarray) -> float:
        optimizer.zero_grad()
        logits = net(torch.from_numpy(ids), torch.from_numpy(mask), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(labels).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def train(form: str, rows: int, lengths: range, steps: int, ours: bool, folder: Path, **options: bool) -> Calls:
    step = open_trainer(form, ours, folder, **options)
    for _ in range(WARM_UP + steps):
        sizes = rng.choice(lengths, (rows, 1))
        tokens, mask = text(folder, rows, sizes.max() + 1), (np.arange(sizes.max()) < sizes).astype(np.int64)
        yield partial(step, tokens[:, :-1].copy(), mask, np.where(mask, tokens[:, 1:], -100))


def open_dpo(ours: bool) -> Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], float]:
    """A step takes the chosen sequences and then the rejected ones, with the reference's log-probabilities."""
    if ours:
        import claret
        from claret.session.training.losses.preference import DPO

        loss = DPO(BETA)
        lora = claret.LoRA("*_proj*", rank=8, alpha=16)
        trainer = claret.TrainSession(f"hf://{DECODER}", loss, claret.optim.AdamW(1e-5), lora=lora, device="opencl")
        return lambda ids, mask, targets, reference: trainer.step(
            {"input_ids": ids, "attention_mask": mask}, loss.make_labels(ids, mask, targets, reference)
        )
    import peft
    import torch
    import transformers

    net = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    peft.get_peft_model(net, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], 1e-5, fused=True)

    def step(*arrays: np.ndarray) -> float:
        ids, mask, targets, reference = map(torch.from_numpy, arrays)
        optimizer.zero_grad()
        is_answer = targets >= 0
        logits = net.lm_head(net.model(ids, mask, use_cache=False).last_hidden_state[is_answer])
        by_token = -torch.nn.functional.cross_entropy(logits, targets[is_answer], reduction="none")
        chosen, rejected = (torch.zeros(len(ids)).index_add(0, is_answer.nonzero()[:, 0], by_token) - reference).chunk(
            2
        )
        loss = -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def prefer(pairs: int, prompts: range, answers: range, steps: int, ours: bool, folder: Path) -> Calls:
    step = open_dpo(ours)
    for _ in range(WARM_UP + steps):
        starts = np.tile(rng.choice(prompts, (pairs, 1)), (2, 1))
        sizes = rng.choice(answers, (2 * pairs, 1))
        places = np.arange((starts + sizes).max())
        shared, own = np.tile(text(folder, pairs, len(places)), (2, 1)), text(folder, 2 * pairs, len(places))
        tokens = np.where(places < starts, shared, own)
        mask = (places[1:] < starts + sizes).astype(np.int64)
        targets = np.where(mask & (places[1:] >= starts), tokens[:, 1:], -100)
        yield partial(step, tokens[:, :-1].copy(), mask, targets, np.float32(-4 * sizes[:, 0]))  # about the model's own


def embed(name: str, rows: range, lengths: range, ours: bool, folder: Path) -> Calls:
    run = open_runner(ours, folder / "onnx" / f"{name}.onnx")
    for _ in range(WARM_UP + 100):
        ids = rng.integers(1000, 20000, (rng.choice(rows), rng.choice(lengths)))
        yield partial(run, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})


# Each with the relative error that is allowed against the peer.
ROWS: dict[str, tuple[Callable[[bool, Path], Calls], float]] = {
    "prompt-fp32": (partial(prompt, "fp32"), 1e-3),
    "prompt-int4": (partial(prompt, "int4"), 0.15),
    "decode-fp32": (partial(decode, "fp32"), 1e-3),
    "decode-int4": (partial(decode, "int4"), 0.15),
    "lora-512": (partial(train, "fp32", 1, range(512, 513), 4), 1e-3),
    "lora-2048": (partial(train, "fp32", 1, range(2048, 2049), 1), 1e-3),
    "recompute": (partial(train, "fp32", 1, range(2048, 2049), 1, recompute=True), 1e-3),  # the peer keeps all
    "lora-ragged": (partial(train, "fp32", 4, range(16, 128), 10), 1e-3),
    "qlora-512": (partial(train, "int4", 1, range(512, 513), 4), 0.25),  # the peer's weights are not rounded
    "dpo-ragged": (partial(prefer, 4, range(16, 96), range(8, 64), 6), 1e-3),
    "dpo-512": (partial(prefer, 1, range(32, 33), range(480, 481), 3), 1e-3),  # with no padding, and little to share
    "embed-int8": (partial(embed, "model_quantized", range(1, 2), range(128, 129)), 0.15),
    "embed-ragged": (partial(embed, "model", range(1, 5), range(5, 128)), 1e-3),
}


def race(name: str, folder: Path, rounds: int) -> tuple[float, float]:
    """The ratios of time and of peak memory."""
    calls, allowed = ROWS[name]
    engines = {"claret": partial(calls, True, folder), "peer": partial(calls, False, folder)}
    ours, peer = harness.race(engines, rounds).values()
    error = np.linalg.norm(ours.results[0] - peer.results[0]) / np.linalg.norm(peer.results[0])
    right = error < allowed
    print(f"{name:13} {harness.describe(ours, peer)}, error {error:.0e}{'' if right else '  WRONG RESULT'}", flush=True)
    return (ours.seconds / peer.seconds, ours.megabytes / peer.megabytes) if right else (np.inf, np.inf)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--most", type=float, default=1.0, help="largest time ratio that passes")
    parser.add_argument("--memory", type=float, default=np.inf, help="largest memory ratio that passes")
    parser.add_argument(
        "--folder", type=Path, default=Path.home() / ".cache/claret-language-race", help="for the models"
    )
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS, help="processes for each engine")
    args = parser.parse_args()
    prepare(args.folder)
    chosen = [name for name in ROWS if any(name.startswith(part) for part in args.names)]
    times, sizes = zip(*(race(name, args.folder, args.rounds) for name in chosen), strict=True)
    print(
        f"time ratio: geometric mean {statistics.geometric_mean(times):.2f}, worst {max(times):.2f}; "
        f"memory, worst {max(sizes):.2f}"
    )
    return int(max(times) > args.most or max(sizes) > args.memory)


if __name__ == "__main__":
    sys.exit(main())
