"""`claret inspect`: what a model takes, gives and holds, and where its ops would run."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from claret.errors import ClaretError
from claret.runtime.lowering.support import may_have_gradient
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.merged import find_merges
from claret.runtime.model.transforms.ties import Ties, find_ties
from claret.runtime.model.transforms.training_form import for_training
from claret.runtime.model.weights import Role, Weight, final_uses
from claret.session.cli.reports import device_name, print_table, printable
from claret.session.core.session import Session

_STATUS = {
    Role.PARAMETER: "trainable",
    Role.STATISTIC: "statistic",
    Role.BUFFER: "buffer",
    Role.SETTING: "setting",
    Role.CONSTANT: "constant",
}
_MOST_USERS = 3


def print_model(model: Model) -> None:
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opsets.items())
    producer = f"{model.skeleton.producer_name} {model.skeleton.producer_version}".strip() or "an unnamed producer"
    print(printable(f"{len(model.structure.ops):,} nodes, from {producer}; opsets: {opsets}"))
    print_table("Inputs", [(spec.name, spec.type_text) for spec in model.inputs])
    print_table("Outputs", [(spec.name, spec.type_text) for spec in model.outputs])
    _print_weights(model)


def _print_weights(model: Model) -> None:
    uses = model.structure.uses
    reached = set[str]().union(*(may_have_gradient(model, spec.name) for spec in model.outputs))

    def status(weight: Weight) -> str:
        return "no gradient" if weight.role is Role.PARAMETER and weight.name not in reached else _STATUS[weight.role]

    def users(name: str) -> str:
        ops = list(dict.fromkeys(f"{op.op_type} {op.name}" for op, _ in final_uses(name, uses) or uses[name]))
        text = ", ".join(ops[:_MOST_USERS]) + (f" and {len(ops) - _MOST_USERS} more" if len(ops) > _MOST_USERS else "")
        return text or "unused"

    shown = [weight for weight in model.weights.values() if weight.role is not Role.CONSTANT or weight.shape]
    rows = [(w.name, f"{w.dtype}{list(w.shape)}", status(w), users(w.name), _reason(w)) for w in shown]
    print_table("Weights", rows)
    prepared = for_training(model)
    trained = Ties(find_ties(prepared)).apply(prepared)
    learning = set[str]().union(*(may_have_gradient(trained, spec.name) for spec in trained.outputs))
    sizes = [math.prod(x.shape) for x in trained.weights.values() if x.role is Role.PARAMETER and x.name in learning]
    print(f"  {sum(sizes):,} values in {len(sizes):,} tensors train by default")
    if shared := _shared_weights(model):
        print_table("Merged and tied weights", shared)


def _reason(weight: Weight) -> str:
    return weight.finding.reason + _guess(weight.finding.is_guess)


def _shared_weights(model: Model) -> list[tuple[str, str, str]]:
    rows = []
    for merge in find_merges(model):
        fate = "will train apart" if merge.is_accident else "will train as one"
        others = ", ".join(part.name for part in merge.parts)
        rows.append((merge.name, fate + _guess(merge.is_guess), f"merged with {others}"))
    for tie in find_ties(model):
        rows.append((tie.original, "will train as one" + _guess(tie.is_guess), f"stored again as {tie.copy}"))
    return rows


def _guess(is_guess: bool) -> str:
    return " (a guess)" if is_guess else ""


def print_placement(session: Session, inputs: Mapping[str, Any], made_up: bool) -> None:
    try:
        records = session.preview(inputs)
    except ClaretError as error:
        if not made_up:
            raise
        print(
            f"\nPlacement needs --shape or --input, since the model failed on made-up inputs: {printable(str(error))}"
        )
        return
    print_table(f"Placement on {device_name(session)}", [(r.node, r.op, r.device, r.reason) for r in records])
    counts = Counter(record.device for record in records)
    print(
        f"  {counts['opencl']:,} on OpenCL and {counts['cpu']:,} on numpy; other nodes are folded away or not reached"
    )
