"""Exits with 0 if the default OpenCL device builds and runs a kernel."""

import sys

import numpy as np
from onnx import parser

import claret

MODEL = '<ir_version: 8, opset_import: ["": 17]> probe (float[3] x) => (float[3] y) { y = Add(x, x) }'

with claret.Session(parser.parse_model(MODEL), device="opencl", fallback=False) as session:
    sys.exit(not np.array_equal(session.run([1, 2, 3])["y"], [2, 4, 6]))
