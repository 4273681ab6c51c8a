"""Has transformers run a tiny checkpoint of each family, and records what test_families.py compares with.

python ci/record_families.py    # needs torch and transformers
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))

import claret
from tests.support import families


def record(folder, family):
    model = claret.load(families.write_checkpoint(folder, family))
    kind = getattr(transformers, families.CASES[family][0])
    network, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["unexpected_keys"], report
    assert all(key.endswith("num_batches_tracked") for key in report["missing_keys"]), report
    inputs = {name: torch.from_numpy(x) for name, x in families.inputs_of(model).items()}
    results = network.eval()(**inputs)
    outputs = {spec.name: results[spec.name].detach().numpy() for spec in model.outputs}

    network.train()(**inputs)[model.outputs[0].name].square().mean().backward()
    for weight in network.parameters():  # saving gives the gradients the names that the file has
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    network.save_pretrained(folder / "gradients")
    saved = load_file(folder / "gradients" / "model.safetensors")
    gradients = {name: x for name, x in saved.items() if "running_" not in name and "num_batches" not in name}
    return {"outputs": families.summary(outputs), "gradients": families.summary(gradients)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        records = {family: record(Path(scratch, family), family) for family in families.CASES}
    rounded = json.loads(json.dumps(records), parse_float=lambda text: float(f"{float(text):.6g}"))
    lines = (f"{json.dumps(family)}: {json.dumps(numbers)}" for family, numbers in rounded.items())
    families.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
