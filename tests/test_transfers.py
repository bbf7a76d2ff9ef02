"""`Tensor.to` between any two devices."""

import os

import numpy as np
import pytest
from conftest import devices_to_test, require

import raster as rs
from raster.devices import sharing
from raster.devices.registry import open_device

VALUES = np.arange(7 * 1001, dtype=np.int16).reshape(7, 1001)


@pytest.mark.parametrize("target", devices_to_test())
def test_any_view_moves_to_any_device(device, target):
    x = rs.to_device(VALUES, device)
    for index in np.s_[:], np.s_[3], np.s_[::-1, 1::3], np.s_[:0]:
        moved = x[index].to(require(target))
        assert moved.device == target and np.array_equal(moved.numpy(), VALUES[index])


@pytest.fixture
def one_card(cuda, vulkan):
    if not sharing.same_card(open_device(cuda), open_device(vulkan)):
        pytest.skip("CUDA and Vulkan are on different cards")


def test_moves_on_one_card_skip_the_host_and_follow_queued_work(one_card, monkeypatch):
    x = rs.zeros(1 << 24, "int32", device="cuda")
    with monkeypatch.context() as patch:
        for name in "cuda", "vulkan":
            patch.setattr(open_device(name), "download", None)
        for _ in range(5):
            x = ((x + 1).to("vulkan") + 2).to("cuda")
            rs.release_memory()
    assert (x.numpy() == 15).all()


def test_a_stray_index_is_raised_before_its_result_moves(one_card):
    result = rs.take(rs.zeros(4, device="vulkan"), rs.to_device(np.int32([9]), "vulkan"))
    with pytest.raises(IndexError, match="index 9"):
        result.to("cuda")


def test_a_refused_import_goes_through_the_host(one_card, monkeypatch):
    def refuse(descriptor, size):
        os.close(descriptor)
        raise rs.UnsupportedError("no")

    rs.release_memory()
    monkeypatch.setattr(open_device("cuda"), "import_memory", refuse)
    values = np.arange(1 << 24, dtype=np.int32)
    assert np.array_equal(rs.to_device(values, "cuda").to("vulkan").numpy(), values)


def test_every_sort_of_numpy_array_comes_back_the_same(device):
    frozen = np.broadcast_to(VALUES, VALUES.shape)
    unaligned = np.frombuffer(b"\0" + VALUES.tobytes(), VALUES.dtype, offset=1)
    for array in VALUES, VALUES.T, VALUES[:0], VALUES[2, 5, ...], VALUES > 9, frozen, unaligned:
        back = rs.to_device(array, device).numpy()
        assert (back.shape, back.dtype) == (array.shape, array.dtype) and np.array_equal(back, array)
        assert back.flags.writeable and back.flags.c_contiguous


@pytest.mark.parametrize(("dtype", "message"), [(">i4", "byte order"), ("complex64", "unsupported dtype")])
def test_a_foreign_dtype_is_refused(device, dtype, message):
    with pytest.raises(TypeError, match=message):
        rs.to_device(np.zeros(3, dtype), device)
