"""Published ONNX files with default options, beside ONNX Runtime: python benchmarks/published_race.py FOLDER

Beside each NAME.onnx lies NAME.npz, with its inputs. harness.py has the method. Needs claret and onnxruntime.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import harness
import numpy as np

OPENING = {"claret": "claret.Session(path).run(", "onnxruntime": "onnxruntime.InferenceSession(path).run(None, "}


def in_claret(path):
    import claret

    session, inputs = claret.Session(path), dict(np.load(path.with_suffix(".npz")))
    yield from harness.repeat([lambda: next(iter(session.run(inputs).values()))])


def in_onnxruntime(path):
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    session, inputs = onnxruntime.InferenceSession(path), dict(np.load(path.with_suffix(".npz")))
    yield from harness.repeat([lambda: session.run(None, inputs)[0]])


def first_result(engine, path):
    script = f"import sys, numpy, {engine}; path = sys.argv[1]; {OPENING[engine]}dict(numpy.load(sys.argv[2])))"
    return ["-c", script, path, path.with_suffix(".npz")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS)
    options = parser.parse_args()
    ratios = []
    for path in sorted(options.folder.glob("*.onnx")):
        engines = {"claret": partial(in_claret, path), "peer": partial(in_onnxruntime, path)}
        ours, peer = harness.race(engines, options.rounds).values()
        want = peer.results[0].astype(float)
        np.testing.assert_allclose(ours.results[0].astype(float), want, atol=3e-2 * np.abs(want).max() + 1e-6)
        (cold, warm), (_, theirs) = harness.start_seconds({x: first_result(x, path) for x in OPENING}).values()
        ratios.append((ours.seconds / peer.seconds, warm / theirs, cold / theirs))
        print(
            f"{path.stem:24} call {ratios[-1][0]:5.2f}x ({ours.seconds * 1e3:.3f} / {peer.seconds * 1e3:.3f} ms), "
            f"start {warm:.2f} / {theirs:.2f} s, with an empty cache {cold:.1f} s",
            flush=True,
        )
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print("geometric means: call {:.2f}, start {:.1f}, with an empty cache {:.0f}".format(*means))


if __name__ == "__main__":
    main()
