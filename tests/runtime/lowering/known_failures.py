"""ONNX's node tests that claret does not pass, each with its reason."""

import re

KNOWN_FAILURES = {
    r"bernoulli.*|training_dropout(_default)?(_mask)?": "the expected values come from numpy's random generator",
    r"attention_4d_causal_fp16_expanded": "float16 is computed as float32, and so is rounded less often",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "claret follows onnxruntime",
    r"dft_inverse(_opset19)?": "the expected values have rounding noise of 2e-7 where claret gives 0",
    r"logsoftmax_small_log_probability_float(32|64).*_expanded(_ver18)?": "the expanded graph rounds it to 0",
    r"loop16_seq_none": "the test runner cannot compare a sequence item of rank 0",
}


def is_known_failure(name):
    return any(re.fullmatch(pattern, name) for pattern in KNOWN_FAILURES)
