"""A decoder's tokens a second on the default OpenCL device, beside the limit that its measured bandwidth sets.

    python benchmarks/gpu_decoding.py [MODEL ...] [--weights TYPE ...] [--precision float16] [--tokens COUNT]

A token reads every weight once, so no engine can pass the bandwidth over the weights' bytes, unless they fit in a
cache. A model is a checkpoint, which is written as a GGUF file of each type, or a GGUF file, which is taken as it is.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import ROUNDS, in_new_process

import claret
from claret.runtime.model.formats.gguf import container
from claret.storage import Quantized

MODELS = ["hf://HuggingFaceTB/SmolLM2-135M-Instruct", "hf://HuggingFaceTB/SmolLM2-1.7B-Instruct"]
PROMPT = ", ".join(map(str, range(1, 41)))  # a model goes on counting, and so does not end early
MOST_STREAMED_BYTES = 2**30  # far more than any cache
VECTORS_FOR_AN_ITEM, PASSES = 16, 4
KERNELS = """
__kernel void fill(__global uint4 *data) {  // with noise, since some GPUs compress their memory
    for (uint step = 0; step < VECTORS; step++) {
        const uint at = step * get_global_size(0) + get_global_id(0);
        data[at] = (at * (uint4)(2654435761u, 2246822519u, 3266489917u, 668265263u)) | 1;
    }
}
__kernel void stream(__global uint4 *data) {
    const uint first = get_group_id(0) * get_local_size(0) * VECTORS + get_local_id(0);
    uint4 seen = 0;
    #pragma unroll
    for (uint step = 0; step < VECTORS; step++) seen |= data[first + step * get_local_size(0)];
    if (!(seen.x | seen.y | seen.z | seen.w)) data[first] = 1;  // never, but the loads must stay
}
"""


def measure_bandwidth() -> tuple[str, float]:
    """The device, and the bytes that it reads in a second at best."""
    with claret.OpenCLRuntime() as runtime:
        device = runtime.device
        nbytes = 1 << min(MOST_STREAMED_BYTES, device.largest_buffer, device.memory // 4).bit_length() - 1
        items = [nbytes // (16 * VECTORS_FOR_AN_ITEM)]
        group = [1 if device.type == "cpu" else 1 << min(256, device.largest_group).bit_length() - 1]
        runtime.load_source("bandwidth", f"#define VECTORS {VECTORS_FOR_AN_ITEM}\n{KERNELS}")
        data = runtime.malloc(nbytes)
        fill, stream = (runtime.build_kernel("bandwidth", name) for name in ("fill", "stream"))
        for kernel in fill, stream:
            runtime.set_kernel_arg(kernel, 0, data)
            runtime.run_kernel(kernel, items, group)
        runtime.sync()
        seconds = []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            for _ in range(PASSES):
                runtime.run_kernel(stream, items, group)
            runtime.sync()
            seconds.append((time.perf_counter() - began) / PASSES)
        return str(device), nbytes / min(seconds)


def bytes_of_a_token(file: Path) -> int:
    """Of the embeddings it reads one row, unless they are the output's matrix too."""
    tensors = dict(container.read(file).tensors)
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]
    return sum((x.raw if isinstance(x, Quantized) else np.asarray(x)).nbytes for x in tensors.values())


def measure_decoding(file: Path, precision: str, tokens: int, rounds: int) -> tuple[float, float, str]:
    """The best tokens a second of an answer and of its prompt, and the answer's start. The first answer compiles."""
    model = claret.text.LanguageModel(file, device="opencl", precision=precision)
    usages = []
    for at in range(1 + rounds):  # each prompt starts differently, so that the caches hold none of it
        text = model.generate(f"{at}: {PROMPT},", chat=False, max_new_tokens=tokens, temperature=0)
        usages.append(model.usage)
    prompt_rate = max((x.prompt_tokens - x.cached_tokens) / x.prompt_seconds for x in usages[1:])
    return max(x.tokens_per_second for x in usages[1:]), prompt_rate, text[:16]


def convert(model: str, file: Path, weights: str) -> None:
    with claret.Session(model, "cpu") as session:
        session.export(file, weights=weights)


def files_of(model: str, types: list[str]) -> Iterator[tuple[str, Path]]:
    if Path(model).is_file():
        yield Path(model).name, Path(model)
        return
    for weights in types:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(convert, model, file := Path(folder, "model.gguf"), weights)
            yield f"{Path(model).name} {weights}", file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--weights", nargs="+", default=["Q4_0", "Q8_0", "float16"])
    parser.add_argument("--precision", nargs="+", default=["float32", "float16"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    device, bandwidth = in_new_process(measure_bandwidth)
    print(f"{device} reads {bandwidth / 1e9:.1f} GB/s")
    print(f"{'Model':34} Precision  MB a token  Tokens/s     Limit  Share  Prompt tokens/s  After 40 come", flush=True)
    for model in args.models:
        for title, file in files_of(model, args.weights):
            nbytes = bytes_of_a_token(file)
            limit = bandwidth / nbytes
            for precision in args.precision:
                rate, prompt_rate, text = in_new_process(measure_decoding, file, precision, args.tokens, args.rounds)
                figures = f"{nbytes / 1e6:11.1f} {rate:9.1f} {limit:9.1f} {rate / limit:6.0%} {prompt_rate:16.0f}"
                print(f"{title:34} {precision:9} {figures}  {text!r}", flush=True)


if __name__ == "__main__":
    main()
