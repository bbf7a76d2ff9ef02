"""Time all-MiniLM-L6-v2 and ResNet-18, with seeded weights, through raster.onnx and beside the usual ways.

It needs torch, transformers, onnx and onnxruntime. Each model and batch size gets a new process with empty
caches, so the time to the first result includes all compiling. Every result is checked against ONNX Runtime.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import raster as rs
import raster.onnx
from raster.bench.timing import time_calls

sys.path.append(str(Path(__file__).parent.parent / "examples" / "models"))

TOKENS = 128
TOLERANCE = {"full": 1e-4, "reduced": 2e-2}  # of the largest output
CONTENDERS = {
    "cuda": "raster, CUDA",
    "eager": "PyTorch, eager",
    "compile": "`torch.compile`",
    "vulkan": "raster, Vulkan",
    "cpu": "raster, CPU",
    "onnxruntime": "ONNX Runtime, CPU",
}


def minilm(batch):
    """The module, the model exported from it, and inputs."""
    import torch
    from resnet18 import exported
    from transformers import BertConfig, BertModel

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
            self.bert = BertModel(sizes, add_pooling_layer=False)

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.bert(input_ids, attention_mask, token_type_ids).last_hidden_state

    module = seeded(Encoder())
    lengths = torch.randint(TOKENS // 2, TOKENS, (batch, 1))
    inputs = {
        "input_ids": torch.randint(30_000, (batch, TOKENS)),
        "attention_mask": (torch.arange(TOKENS) < lengths).long(),
        "token_type_ids": torch.zeros(batch, TOKENS, dtype=torch.long),
    }
    module.bert.set_attn_implementation("eager")  # as in the published file
    model = exported(module, **{name: x[:1] for name, x in inputs.items()})
    module.bert.set_attn_implementation("sdpa")  # PyTorch itself gets its fused attention
    return module, model, inputs


def resnet18(batch):
    import torch
    from resnet18 import ResNet18, exported

    module, images = seeded(ResNet18()), torch.randn(batch, 3, 224, 224)
    return module, exported(module, images=images[:1]), {"images": images}


def seeded(module):
    """Biases and scales start as all 0 or 1, which an exporter would merge or drop."""
    for vector in module.state_dict().values():
        if vector.ndim == 1 and vector.is_floating_point():
            vector += 0.1 * vector.new_empty(len(vector)).uniform_(-1, 1)
    return module.eval().requires_grad_(False)


def contender(name, module, model, inputs, precision):
    """A call, how to wait for it, and how to count its launches."""
    import onnxruntime
    import torch

    if name == "onnxruntime":
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        feeds = {key: x.numpy() for key, x in inputs.items()}
        return lambda: session.run(None, feeds)[0], lambda _: None, lambda: None
    if name in ("eager", "compile"):
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "reduced"
        function = torch.compile(module.cuda()) if name == "compile" else module.cuda()
        arrays = [x.cuda() for x in inputs.values()]
        call = torch.inference_mode()(lambda: function(*arrays))
        return call, lambda _: torch.cuda.synchronize(), lambda: torch_launches(call)
    prepared = raster.onnx.prepare(model, name, precision=precision)
    arrays = [x.cuda() if name == "cuda" else rs.to_device(x, name) for x in inputs.values()]
    return (
        lambda: prepared.run(arrays)[0],
        lambda _: rs.synchronize(name),
        lambda: len(prepared.executor(arrays).plan.launches),
    )


def torch_launches(call):
    import torch

    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def measure(name, batch, contenders, precision):
    import torch

    torch.manual_seed(0)
    module, model, inputs = MODELS[name](batch)
    expected = contender("onnxruntime", module, model, inputs, precision)[0]()
    if {"cuda", "eager", "compile"} & set(contenders):
        torch.zeros(1).cuda()  # nobody's first result pays for the context
    rows = []
    for who in contenders:
        start = time.perf_counter()
        call, wait, launches = contender(who, module, model, inputs, precision)
        result = rs.to_device(call(), "cpu").numpy()
        first = time.perf_counter() - start
        error = float(np.abs(result - expected).max() / np.abs(expected).max())
        if not error <= TOLERANCE[precision]:
            raise RuntimeError(f"{name} at batch {batch} is off by {error:.1e} on {who}")
        row = {"model": name, "batch": batch, "contender": who, "precision": precision, "error": error}
        rows.append(
            row | {"seconds": time_calls(call, wait, 0.4).seconds, "first": first, "launches": launches()}
        )
        print(f"{name}, batch {batch}, {who}: {_cell(rows[-1])}", file=sys.stderr, flush=True)
    return rows


def table(rows):
    """Markdown. Each cell has the time of a call, the launches, and the time to the first result."""
    cells = {(row["contender"], f"{row['model']}, batch {row['batch']}"): _cell(row) for row in rows}
    contenders, columns = (list(dict.fromkeys(part)) for part in zip(*cells, strict=True))
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[CONTENDERS[who], *(cells.get((who, x), "") for x in columns)] for who in contenders]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(row):
    launches = "" if row["launches"] is None else f"{row['launches']}; "
    return f"{1e3 * row['seconds']:.2f} ms ({launches}{row['first']:.1f} s)"


MODELS = {"minilm": minilm, "resnet18": resnet18}


def main():
    present = {*rs.devices(), "onnxruntime"} | ({"eager", "compile"} if "cuda" in rs.devices() else set())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="default: all that are here")
    parser.add_argument("--precision", choices=TOLERANCE, default="full", help="reduced gives PyTorch TF32")
    parser.add_argument("--json", type=Path, help="save the figures")
    arguments = parser.parse_args()
    contenders, rows = arguments.contenders or [x for x in CONTENDERS if x in present], []
    for name in arguments.models:
        for batch in arguments.batches:
            with tempfile.TemporaryDirectory() as folder:
                for cache in "RASTER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
                    os.environ[cache] = os.path.join(folder, cache)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    rows += pool.submit(measure, name, batch, contenders, arguments.precision).result()
    print(table(rows))
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
