"""Session behind the interface of `onnx.backend.base`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from claret.errors import DeviceError, InputError, ModelError
from claret.runtime.lowering.support import check_supported
from claret.runtime.model.model import ModelSource, load
from claret.session.core.session import Session


class PreparedModel(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Inputs by name or in order. The result is a tuple that also takes output names as indices."""
        if isinstance(inputs, list | tuple):
            model = self.session._core.model
            every = [value.name for value in model.skeleton.graph.input]
            names = every if len(inputs) == len(every) else [spec.name for spec in model.inputs]
            if len(inputs) > len(names):
                raise InputError(f"the model has the inputs {names}, but {len(inputs)} values came")
            inputs = dict(zip(names, inputs, strict=False))
        outputs = self.session.run(inputs)
        names = [spec.name for spec in self.session.outputs]
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class Backend(base.Backend):
    """claret behind the interface of `onnx.backend.base`.

    ONNX's device "CPU" stands for whichever one `CLARET_DEVICE` names. Keywords go to `Session`.

    Example:
        >>> claret.onnx_backend.prepare("model.onnx").run([x])[0].shape
        (12, 3)
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether it is "CPU"."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **_: Any) -> bool:
        """Whether claret supports all of the model's ops."""
        try:
            check_supported(load(model))
        except ModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **options: Any) -> PreparedModel:
        """Open a session, whose `run` gives a tuple of outputs."""
        if not cls.supports_device(device):
            raise DeviceError(f"the backend's device must be 'CPU', but is {device!r}; set CLARET_DEVICE to pick one")
        known = {key: options[key] for key in ("kernels", "fallback", "precision") if key in options}
        return PreparedModel(Session(model, **known))  # ONNX's test runner adds keywords of its own

    @classmethod
    def run_model(cls, model: ModelSource, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
        """Prepare a model, and run it once."""
        prepared = cls.prepare(model, device, **options)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node on these inputs."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node has the inputs {names}, but {len(inputs)} values came")
            inputs = dict(zip(names, inputs, strict=True))
        types = {name: np.asarray(x).dtype for name, x in inputs.items()}
        declared = [helper.make_tensor_value_info(x, helper.np_dtype_to_tensor_dtype(types[x]), None) for x in types]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = options.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        graph = helper.make_graph([node], node.op_type, declared, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, inputs, device, **options)
