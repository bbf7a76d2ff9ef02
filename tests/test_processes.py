"""Many threads, fork, Ctrl-C and the end of the interpreter, on every device."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import raster as rs

SCRIPT = """
import os, signal, sys, threading, time
import numpy as np, raster as rs

device = sys.argv[1]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs

@rs.jit
def count(h, steps):
    for _ in rs.loop(steps):
        h[...] = h[::-1] + 1
    return h

def counted():
    return count(rs.zeros(64, "int32", device=device), 300)

assert (counted().numpy() == 300).all()
for delay in 0.01, 0.03, 0.07:
    try:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        end = time.monotonic() + 5  # Python drops an interrupt that lands in a finalizer
        while time.monotonic() < end:
            counted().numpy()
    except KeyboardInterrupt:
        assert (counted().numpy() == 300).all()
queued = [counted() for _ in range(20)]
print("done")
"""


def test_a_device_outlives_ctrl_c_and_the_process_ends_with_work_queued(device):
    run = subprocess.run([sys.executable, "-c", SCRIPT, device], capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stdout) == (0, "done\n"), run.stderr


def test_many_threads_each_build_and_call_their_own_executors(device):
    def work(number):
        x = np.arange(24 * (number + 1), dtype=np.int32).reshape(-1, 4, 6)
        for scale in range(1, 4):
            function = rs.jit(lambda x, scale: rs.sum(x.transpose(0, 2, 1) * scale, 2), device=device)
            for _ in range(5):
                assert np.array_equal(np.asarray(function(rs.to_device(x, device), scale)), x.sum(1) * scale)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


FORKING = """
import gc, os, signal, threading
import numpy as np, raster as rs
from raster.plan import planner

reached, forked = threading.Barrier(3), threading.Event()

def pause():
    if threading.current_thread() is not threading.main_thread():
        reached.wait()
        forked.wait()

@rs.jit(device="cpu")
def doubled(x):
    if len(x) == 1:
        pause()
    return x * 2

lay_out_arena = planner.lay_out_arena
planner.lay_out_arena = lambda stages: (forked.is_set() or pause(), lay_out_arena(stages))[1]
planning = rs.jit(lambda x: x * 2, device="cpu")
for function, size in (doubled, 1), (planning, 2):
    threading.Thread(target=function, args=[np.ones(size, "int32")]).start()
reached.wait()
if os.fork() == 0:
    signal.alarm(100)
    print(doubled(np.int32([1, 2, 3])), gc.isenabled(), flush=True)
    os._exit(0)
forked.set()
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_works_though_other_threads_were_tracing_and_planning_at_the_fork():
    run = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=300)
    assert run.stdout == "[2 4 6] True\n", run.stderr
