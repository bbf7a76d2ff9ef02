"""A lost Vulkan device, as a user meets it: an exception, no hang, and no stale result."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from test_replay import chain, numbers
from test_vulkan import Overridden, VulkanDevice, api, batches, usable_adapters

import raster as rs
from raster.devices import registry
from raster.runtime import faults


@pytest.fixture
def doomed(monkeypatch):
    """Meanwhile "vulkan" is a device of the test's own."""
    device = VulkanDevice(usable_adapters()[0], "vulkan")
    monkeypatch.setattr(registry, "_opened", {"vulkan": device})
    monkeypatch.setattr(faults, "_faults", {})
    yield device
    api.lib.vkDeviceWaitIdle(device._context.handle)


def lose(monkeypatch, function):
    """From now on nothing is seen to finish, and this function reports the loss."""
    answers = {"vkGetSemaphoreCounterValue": lambda *_: 0, function: lambda *_: api.lib.VK_ERROR_DEVICE_LOST}
    monkeypatch.setattr(batches, "lib", Overridden(**answers))


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkGetSemaphoreCounterValue", "vkWaitSemaphores"])
def test_every_way_to_a_result_raises(doomed, monkeypatch, function):
    replayed, x, one = rs.jit(chain), rs.to_device(numbers(0), "vulkan"), np.int32(1)
    source, target = (rs.Buffer(name, x.size, "int32").view() for name in "xy")
    copy, host = rs.Executor(rs.Region(target, source)), np.full(x.size, 77, np.int32)
    earlier = replayed(x, one)
    copy(x=earlier, y=host.copy())  # which leaves a right answer in the staging memory
    lose(monkeypatch, function)
    for use in (
        lambda: copy(x=replayed(x, one), y=host),
        lambda: replayed(x, one),
        lambda: copy(x=x, y=earlier),
        lambda: earlier.to("cpu"),
        lambda: np.from_dlpack(earlier),
        lambda: rs.to_device(host, "vulkan"),
        earlier.numpy,
        rs.synchronize,
    ):
        with pytest.raises(RuntimeError, match="VK_ERROR_DEVICE_LOST") as caught:
            use()
        assert isinstance(caught.value, rs.RasterError)
    assert (host == 77).all()
    assert rs.to_device(host, "cpu")[0].item() == 77


def test_a_loss_that_the_background_thread_meets_releases_every_waiter(doomed, monkeypatch):
    x = rs.to_device(numbers(0), "vulkan")
    x.numpy()
    monkeypatch.setattr(batches, "SLICES_A_PROBE", 1 << 60)  # or a waiter could meet the loss first
    monkeypatch.setattr(batches, "lib", Overridden(vkGetSemaphoreCounterValue=lambda *_: 0))
    for _ in range(2):  # two unfinished submissions, so that the next call is held
        rs.to_device(numbers(1), "vulkan")
        doomed.queue.submit()
    with ThreadPoolExecutor(2) as pool:
        waiters = [pool.submit(doomed.queue.timeline.wait, doomed.queue.last_batch()) for _ in range(2)]
        lose(monkeypatch, "vkQueueSubmit")
        rs.to_device(numbers(2), "vulkan")
        assert all("VK_ERROR_DEVICE_LOST" in str(waiter.exception(60)) for waiter in waiters)
    with pytest.raises(RuntimeError, match="VK_ERROR_DEVICE_LOST"):
        x.numpy()


def test_a_wait_that_only_times_out_still_learns_of_the_loss(doomed, monkeypatch):
    rs.to_device(numbers(0), "vulkan")
    doomed.queue.submit()
    lose(monkeypatch, "vkQueueSubmit")
    batches.lib.vkWaitSemaphores = lambda *_: api.lib.VK_TIMEOUT
    with pytest.raises(RuntimeError, match="vkQueueSubmit failed with VK_ERROR_DEVICE_LOST"):
        rs.synchronize()
