"""Image preprocessing in one launch: crop, BGR to RGB, HWC to CHW, normalise and pad."""

import argparse

import numpy as np

import raster as rs

MEAN = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
STD = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)
BORDER = ((0, 0), (0, 0), (16, 16), (16, 16))


@rs.jit
def preprocess(frames, top, left, size):
    crop = frames[:, top : top + size, left : left + size]
    planes = crop[..., ::-1].transpose(0, 3, 1, 2)
    return rs.pad((planes / 255 - MEAN) / STD, BORDER)


def main(device):
    frames = np.random.default_rng(0).integers(0, 256, (2, 360, 480, 3), np.uint8)
    arguments = rs.to_device(frames, device), 68, 128, 224
    batch = preprocess(*arguments)

    planes = frames[:, 68:292, 128:352, ::-1].transpose(0, 3, 1, 2)
    np.testing.assert_allclose(batch.numpy(), np.pad((planes / 255 - MEAN) / STD, BORDER), atol=1e-5)
    print(preprocess.executor(*arguments).plan)
    print(f"{frames.shape} uint8 to {batch.shape} float32 on {batch.device}: matches NumPy")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cuda, vulkan, cpu or reference")
    main(parser.parse_args().device)
