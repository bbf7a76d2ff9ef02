"""ResNet-18 with the weights of timm/resnet18.a1_in1k: exported from PyTorch, and run through raster.onnx.

It needs torch, onnx, onnxruntime, safetensors and huggingface_hub, and downloads 47 MB.
"""

import argparse
import io
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

import raster.onnx


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3, 1)
        self.downsample = nn.Sequential(*convolution(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = convolution(3, 64, 7, 2)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def convolution(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def exported(module, **inputs):
    """The module as a ModelProto that takes any batch size."""
    file, axes = io.BytesIO(), {name: {0: "batch"} for name in inputs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # this exporter is deprecated, but needs no other package
        torch.onnx.export(
            module,
            (*inputs.values(),),
            file,
            input_names=list(inputs),
            dynamic_axes=axes,
            opset_version=14,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def main(device):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    module = ResNet18().eval()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model = exported(module, images=torch.zeros(1, 3, 224, 224))
    ours, theirs = raster.onnx.prepare(model, device), onnxruntime.InferenceSession(model.SerializeToString())

    for batch in 1, 2:
        inputs = {"images": np.random.default_rng(batch).standard_normal((batch, 3, 224, 224), np.float32)}
        (logits,) = ours.run(inputs)
        np.testing.assert_allclose(logits, theirs.run(None, inputs)[0], atol=1e-4)
        print(
            f"batch {batch}: classes {logits.argmax(1)}, {len(ours.executor(inputs).plan.launches)} launches"
        )
    print(f"ResNet-18 on {device}: matches ONNX Runtime")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cuda, vulkan or cpu")
    main(parser.parse_args().device)
