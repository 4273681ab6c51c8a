"""The FlatBuffer of an .ms file as plain Python. Field numbers are those of MindSpore Lite's schema."""

import functools
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from claret.errors import ModelError
from claret.geometry import Array, DType
from claret.runtime.model.formats.flatbuffer import Table

# In the order of the schema's union, which counts from 1.
OP_TYPES = """
    Abs Activation ActivationGrad Adam AddFusion AdderFusion AddGrad AddN All ApplyMomentum ArgMaxFusion
    ArgMinFusion Assert Assign AssignAdd AudioSpectrogram AvgPoolFusion AvgPoolGrad BatchNorm BatchNormGrad
    BatchToSpace BatchToSpaceND BiasAdd BinaryCrossEntropy BinaryCrossEntropyGrad BiasAddGrad BroadcastTo Cast Ceil
    Clip Concat Attention Conv2DBackpropFilterFusion Conv2DBackpropInputFusion Conv2DFusion Conv2dTransposeFusion
    Cos ConstantOfShape Crop CustomExtractFeatures CustomNormalize CustomPredict DeConv2DGradFilter Depend
    DepthToSpace DetectionPostProcess DivFusion DivGrad Dropout DropoutGrad Elu Eltwise Equal EmbeddingLookupFusion
    ExpFusion ExpandDims FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel FftReal FftImag Flatten
    FlattenGrad Floor FloorDiv FloorMod Fill FullConnection FusedBatchNorm Gather GatherNd Greater GreaterEqual
    HashtableLookup InstanceNorm LayerNormFusion LeakyRelu Less LessEqual Log LogGrad LogicalAnd LogicalNot
    LogicalOr LpNormalization LRN LshProjection LSTM L2NormalizeFusion MatMulFusion Maximum MaximumGrad
    MaxPoolFusion MaxPoolGrad SwitchLayer Mfcc Minimum MinimumGrad Mod MulFusion MulGrad Neg NegGrad NotEqual
    NonMaxSuppression OneHot OnesLike PadFusion PartialFusion PowerGrad PowFusion PriorBox PReLUFusion
    QuantDTypeCast Rank Range Reciprocal RealDiv ReduceFusion Reshape Resize ReverseSequence ReverseV2 Rfft
    ROIPooling Round Rsqrt ScaleFusion ScatterNd SGD Shape SigmoidCrossEntropyWithLogits
    SigmoidCrossEntropyWithLogitsGrad Sin SkipGram SliceFusion SmoothL1Loss SmoothL1LossGrad Softmax
    SoftmaxCrossEntropyWithLogits SpaceToBatch SpaceToBatchND SpaceToDepth SparseSoftmaxCrossEntropyWithLogits
    SparseToDense Split Sqrt Squeeze Square SquaredDifference Stack StridedSlice SubFusion SubGrad Switch
    TensorListFromTensor TensorListGetItem TensorListReserve TensorListSetItem TensorListStack TileFusion TopKFusion
    Transpose Unique UnsortedSegmentSum Unsqueeze Unstack LSTMGrad Where ZerosLike Select ScatterNdUpdate GRU
    NonZero InvertPermutation Size RandomStandardNormal CropAndResize Erf StridedSliceGrad IsFinite LinSpace
    UniformReal AbsGrad RsqrtGrad SqrtGrad LayerNormGrad ResizeGrad Splice LogSoftmax Call Custom CumSum
    SplitWithOverlap GenOP RaggedRange GLU TensorArray TensorArrayRead TensorArrayWrite Affine AllGather
    ReduceScatter DynamicQuant LSTMGradData LSTMGradWeight RandomNormal NLLLoss NLLLossGrad FormatTranspose GatherD
    GroupNormFusion Log1p TensorScatterAdd SparseFillEmptyRows SparseReshape SparseSegmentSum ScatterElements Triu
    Tril AdamWeightDecay FillV2
""".split()  # noqa: SIM905

DTYPES: dict[int, DType] = {
    number: np.dtype(name)
    for number, name in {
        30: "bool", 32: "int8", 33: "int16", 34: "int32", 35: "int64", 37: "uint8", 38: "uint16", 39: "uint32",
        40: "uint64", 42: "float16", 43: "float32", 44: "float64",
    }.items()
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Tensor:
    table: Table
    name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        if (number := self.table.scalar(1, "i")) not in DTYPES:
            raise ValueError(f"the tensor {self.name!r} has the unknown type {number}")
        return DTYPES[number]

    @functools.cached_property
    def values(self) -> Array | None:
        """None unless it is stored in the file. Weights that were quantized come back as floats."""
        table = self.table
        if table.scalar(10, "?") or table.scalar(11, "i") or table.tables(12) or table.vector(8, "f").size:
            raise ModelError(
                f"the tensor {self.name!r} is compressed or in another file, which claret does not support"
            )
        if not (raw := table.vector(6, "B")).size:
            return None
        if raw.size != math.prod(self.shape) * self.dtype.itemsize:
            raise ValueError(f"the tensor {self.name!r} of shape {list(self.shape)} has {raw.size} bytes")
        values = raw.view(self.dtype).reshape(self.shape)
        scales = [x for x in table.tables(7) if x.scalar(6, "?")]
        if not scales or self.dtype.kind == "f":
            return values
        if len(scales) not in (1, self.shape[0], self.shape[-1]):
            raise ValueError(f"the tensor {self.name!r} has {len(scales)} scales")
        along = (-1, *[1] * (len(self.shape) - 1)) if len(scales) == self.shape[0] else (-1,)
        fields = ((0, "d", 1), (1, "i", 0), (7, "f", 1), (8, "f", 0))
        scale, zero, gain, shift = (np.reshape([x.scalar(*field) for x in scales], along) for field in fields)
        return np.asarray((values - zero) * scale * gain + shift, np.float32)


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    settings: Table
    inputs: list[int]
    outputs: list[int]
    is_quantized: bool  # in its activations too


@dataclass(frozen=True)
class File:
    name: str
    version: str
    tensors: list[Tensor]
    nodes: list[Node]
    inputs: list[int]
    outputs: list[int]

    @functools.cached_property
    def makers(self) -> dict[int, Node]:
        return {index: node for node in self.nodes for index in node.outputs}


def parse(contents: bytes, name: str) -> File:
    root = Table.root(contents)
    if root.scalar(9, "?"):
        raise ModelError(f"{name} is an obfuscated MindSpore Lite model; convert its source again without obfuscation")
    tensors = [Tensor(x, x.text(9), tuple(x.vector(2, "i").tolist())) for x in root.tables(7)]
    nodes = []
    for node in root.tables(6):
        if not (primitive := node.table(2)) or not (settings := primitive.table(1)):
            raise ValueError(f"the node {node.text(0)!r} has no op")
        number = primitive.scalar(0, "B")
        op = OP_TYPES[number - 1] if 0 < number <= len(OP_TYPES) else f"op number {number}"
        links = (node.vector(field, "I").tolist() for field in (3, 4))
        nodes.append(Node(node.text(0), op, settings, next(links), next(links), node.scalar(5, "i") in (1, 3, 5)))
    return File(root.text(0), root.text(1), tensors, nodes, root.vector(3, "I").tolist(), root.vector(4, "I").tolist())


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (struct.error, ValueError, LookupError, TypeError, ArithmeticError, AttributeError, StopIteration) as error:
        raise ModelError(f"{name} is a damaged MindSpore Lite model, or is cut short: {error}") from error
