"""What a trace cannot express is an error at the user's line, which says what to write instead.

Each case is the body of `def f(x, ids, alpha)`. The line that the error must name ends in `# here`.
"""

import itertools
import math
import random
import textwrap
import threading
import types

import numpy as np
import pytest

import raster as rs

TEST, REBIND, AFTER = "rs.where", r"h\[\.\.\.\] = f\(h\)", "after that loop"
LEAVE, WRAPPED, STATE = "limit=count", "works only as `for i in rs.loop", "changes `{}`"
LOOP = "for i in rs.loop(4):"

CASES = {
    "if on an element": (TEST, "if x[0, 0] > 0:  # here\n    x[0] = 0"),
    "if on a float": (TEST, "if alpha > 0:  # here\n    x[0] = 0"),
    "if on the loop variable": (TEST, f"{LOOP}\n    if i == 0:  # here\n        x[i] = 0"),
    "continue": (TEST, f"{LOOP}\n    if ids[i] < 0:  # here\n        continue\n    x[i] = 0"),
    "while": (TEST, "while rs.sum(x) > 1:  # here\n    x /= 2"),
    "and": (TEST, "return (x > 0) and (x < 1)  # here"),
    "min": (TEST, f"{LOOP}\n    x[min(i, 2)] = 0  # here"),
    "in a tuple": (TEST, f"{LOOP}\n    x[i] = i in (0, 1)  # here"),
    "swallowed": (TEST, "try:\n    bool(alpha)  # here\nexcept Exception:\n    pass\nreturn x"),
    "int": ("Python int", "return int(ids[0])  # here"),
    "range": ("Python int", f"{LOOP}\n    for j in range(i):  # here\n        x[i] += 1"),
    "size": ("Python int", "return rs.zeros(ids[0])  # here"),
    "axis": ("Python int", "return rs.sum(x, axis=ids[0])  # here"),
    "index into a list": ("rs.stack", f"{LOOP}\n    x[i] = [1, 2, 3, 4][i]  # here"),
    "index into a dict": ("rs.stack", f"{LOOP}\n    x[i] = {{0: 1}}.get(i, 0)  # here"),
    "index into a NumPy array": (r"rs.copy\(table\)", f"{LOOP}\n    x[i] = np.ones(4)[i]  # here"),
    "gather from a NumPy array": (r"rs.copy\(table\)", "return np.ones(4)[ids]  # here"),
    "update a captured row": ("pass it as an argument", f"{LOOP}\n    table[i] += 1  # here"),
    "repeat a list": ("Python int", f"{LOOP}\n    x[i] = len([0] * i)  # here"),
    "float": ("rs.sqrt", "return x * math.sqrt(alpha)  # here"),
    "round": ("rs.round", "return x * round(alpha)  # here"),
    "scale": ("capture it", "return rs.upsample_nearest2d(x[None, None], scale=alpha)  # here"),
    "count": ("limit=count", "for i in rs.loop(ids[0]):  # here\n    x[i] = 0"),
    "break": (LEAVE, f"{LOOP}\n    x[i] = 0\n    break  # here"),
    "late break": (LEAVE, f"k = 0\n{LOOP}\n    k += 1\n    if k == 2:\n        break  # here\nx[0] = 1"),
    "return": (LEAVE, f"{LOOP}\n    return x[i]  # here"),
    "caught": (LEAVE, f"try:\n    {LOOP}\n        raise KeyError  # here\nexcept KeyError:\n    x[0] = 1"),
    "nested": ("range()", f"{LOOP}\n    for j in rs.loop(4):  # here\n        x[i, j] = 0"),
    "rebinding": (REBIND, f"h = x[0]\n{LOOP}\n    h = h + x[i]  # here\nreturn x"),
    "rebinding a scalar": (REBIND, f"s = rs.sum(x)\n{LOOP}\n    s += x[i, 0]  # here\nreturn x"),
    "rebinding a number": (REBIND, f"s = 0\n{LOOP}\n    s += i  # here\nreturn x"),
    "rebinding a view": (REBIND, f"last = x[0]\n{LOOP}\n    x[i] += last  # here\n    last = x[i]"),
    "attribute": (REBIND, f"box.h = x[0]\n{LOOP}\n    box.h = box.h * 2  # here"),
    "dict": (REBIND, f"d = {{'h': x}}\n{LOOP}\n    d['h'] = d['h'] * 2  # here"),
    "global": (REBIND, f"global h\nh = x\n{LOOP}\n    h = h * 2  # here"),
    "closure": (REBIND, f"h = x\ndef step():\n    nonlocal h\n    h = h * 2  # here\n{LOOP}\n    step()"),
    "first use": (REBIND, f"h = None\n{LOOP}\n    h = rs.zeros(4) if h is None else h\n    h += 1  # here"),
    "rebinding once": ("second iteration", f"h = x[0]\n{LOOP}\n    x[i] += h  # here\n    h = x[1]"),
    "first flag": ("second iteration", f"a = 1\n{LOOP}\n    if a:\n        x[0] = 0  # here\n    a = 0"),
    "swap": (STATE.format("[ab]"), f"a, b = x[0], x[1]\n{LOOP}  # here\n    a[...] = b\n    a, b = b, a"),
    "counter": (STATE.format("k"), f"k = 0\n{LOOP}  # here\n    x[i] = k // 3\n    k += 1"),
    "counter read later": (STATE.format("k"), f"k = 0\n{LOOP}  # here\n    k += 1\nreturn x * k"),
    "decay": (STATE.format("d"), f"d = alpha\n{LOOP}  # here\n    d *= alpha\nreturn x * d"),
    "append": (STATE.format("ys"), f"ys = []\n{LOOP}  # here\n    ys.append(x[i])\nreturn rs.stack(ys)"),
    "pop": (STATE.format("ws"), f"ws = [1, 1, 2, 3]\n{LOOP}  # here\n    x[i] = ws.pop(0)"),
    "set": (STATE.format("s"), f"s = set()\n{LOOP}  # here\n    s.add(len(s))"),
    "iterator": (STATE.format("it"), f"it = iter([1, 1, 2, 3])\n{LOOP}  # here\n    x[i] = next(it)"),
    "generator": (STATE.format("g"), f"g = (k // 2 for k in range(9))\n{LOOP}  # here\n    x[i] = next(g)"),
    "itertools": (STATE.format("c"), f"c = itertools.count()\n{LOOP}  # here\n    x[i] = next(c) // 2"),
    "cycle": (STATE.format("c"), f"c = itertools.cycle([1, 1, 2])\n{LOOP}  # here\n    x[i] = next(c)"),
    "text": (STATE.format("s"), f"import io\ns = io.StringIO()\n{LOOP}  # here\n    s.write('a')"),
    "thread-local": (STATE.format("own"), f"own.k = 0\n{LOOP}  # here\n    own.k += 1"),
    "NumPy counter": (STATE.format("k"), f"k = np.zeros(1)\n{LOOP}  # here\n    k += 1"),
    "bytes counter": (STATE.format("k"), f"k = bytearray(1)\n{LOOP}  # here\n    k[0] += 1"),
    "attribute counter": (STATE.format("box"), f"box.k = 0\n{LOOP}  # here\n    box.k += 1"),
    "slot counter": (STATE.format("tally"), f"{LOOP}  # here\n    tally.bump()"),
    "class counter": (STATE.format("Tally"), f"{LOOP}  # here\n    Tally.total += 1"),
    "global counter": (STATE.format("bump"), f"{LOOP}  # here\n    bump()"),
    "module counter": (STATE.format("module"), f"module.k = 0\n{LOOP}  # here\n    module.k += 1"),
    "random": (STATE.format("random"), f"{LOOP}  # here\n    x[i] = random.random() < 2"),
    "NumPy random": (STATE.format("np"), f"{LOOP}  # here\n    x[i] = np.random.rand() < 2"),
    "Generator": (
        STATE.format("g"),
        f"g = np.random.default_rng(0)\n{LOOP}  # here\n    x[i] = g.random() < 2",
    ),
    "flag under a limit": (
        STATE.format("ran"),
        "ran = 0\nfor i in rs.loop(4, limit=ids[0]):  # here\n    ran = 1",
    ),
    "enumerate": (WRAPPED, "for k, i in enumerate(rs.loop(4)):  # here\n    x[i] = k"),
    "zip": (WRAPPED, "for i, w in zip(rs.loop(4), [1, 1, 2, 3]):  # here\n    x[i] = w"),
    "reversed": (WRAPPED, "for i in reversed(rs.loop(4)):  # here\n    x[i] = 0"),
    "list": (WRAPPED, "return len(list(rs.loop(4)))  # here"),
    "comprehension": (WRAPPED, "return len([0 for i in rs.loop(4)])  # here"),
    "inner comprehension": (WRAPPED, "return len([0 for k in (1, 2) for i in rs.loop(4) if k])  # here"),
    "generator expression": (WRAPPED, "return sum(1 for i in rs.loop(4))  # here"),
    "yield": (WRAPPED, f"def steps():\n    {LOOP}  # here\n        yield i\nreturn len(list(steps()))"),
    "view after the loop": (AFTER, f"{LOOP}\n    row = x[i]\nreturn row + 1  # here"),
    "value after the loop": (AFTER, f"{LOOP}\n    t = x * 2\nx[...] = t  # here"),
    "variable after the loop": (AFTER, f"{LOOP}\n    x[i] = 0\nx[i] = 1  # here"),
    "value in the next loop": (AFTER, f"{LOOP}\n    t = x[i]\nfor j in rs.loop(4):\n    x[j] = t  # here"),
    "mask": ("rs.where", "return x[x > 0]  # here"),
    "assign by mask": ("rs.where", "x[x > 0] = 0  # here"),
    "growing slice": ("shapes cannot change", f"{LOOP}\n    x[i] = rs.sum(x[:i])  # here"),
    "clipped slice": ("1 in iteration 3", f"{LOOP}\n    x[i : i + 2] = 0  # here"),
    "slice through zero": ("shapes cannot change", f"{LOOP}\n    x[i - 1 : i + 1] = 0  # here"),
    "run-time slice": (r"start \+ rs.arange", "return x[ids[0] : ids[0] + 2]  # here"),
    "run-time step": ("Python int", f"{LOOP}\n    x[:: i + 1] = 0  # here"),
    "NumPy function": ("np.concatenate cannot", "return np.concatenate([x, x])  # here"),
    "NumPy reduction": ("rs.sum", "return np.sum(x)  # here"),
    "ufunc method": ("np.add.at cannot", "np.add.at(x, ids, 1)  # here"),
    "ufunc option": ("with where", "return np.add(x, 1, where=True)  # here"),
    "asarray": ("NumPy cannot hold", "return np.asarray(x)  # here"),
    "write a NumPy array": ("rs.zeros", "y = np.zeros(4)\ny[:] = x[0]  # here"),
    "update a captured array": ("pass it as an argument", "y = table\ny += x  # here"),
    "write a captured Tensor": ("pass it as an argument", "tensor[0] = 1  # here"),
    "out is captured": ("pass it as an argument", "rs.tanh(x, out=table)  # here"),
    "int too wide": ("300 does not fit int8; widen", "return ids.astype('int8') + 300  # here"),
    "right side writes": ("line of its own", "x[ids] += rs.add(x, 1, out=x)  # here"),
}


class Tally:
    __slots__ = ("count",)
    total = 0

    def bump(self):
        self.count = getattr(self, "count", 0) + 1


def define(body):
    source = (
        f"def f(x, ids, alpha):\n{textwrap.indent(body, '    ')}\ndef bump():\n    global n\n    n += 1\n"
    )
    modules = {"rs": rs, "np": np, "math": math, "itertools": itertools, "random": random}
    values = {"table": np.ones((4, 4), np.float32), "tensor": rs.empty(4), "n": 0, "__name__": "user"}
    state = {
        "box": types.SimpleNamespace(),
        "module": types.ModuleType("m"),
        "Tally": Tally,
        "tally": Tally(),
    }
    namespace = {**modules, **values, **state, "own": threading.local()}
    exec(compile(source, "/somewhere/user.py", "exec"), namespace)
    return rs.jit(namespace["f"], device="reference")


def arguments():
    return np.ones((4, 4), np.float32), np.int32([1, 0, 3, 2]), 0.5


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_at_the_users_line(name):
    advice, body = CASES[name]
    line = 2 + next(k for k, text in enumerate(body.splitlines()) if text.endswith("# here"))
    x, ids, alpha = arguments()
    with pytest.raises(rs.RasterError, match=f"^user.py:{line}: .*{advice}"):
        define(body)(x, ids, alpha)
    assert (x == 1).all()
    assert rs.add(x, 1).sum() == 32  # the thread is no longer tracing


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (f"{LOOP}\n    t = x[i] * 2\nreturn t", TypeError, "rs.loop at user.py:2 is used after"),
        (f"{LOOP}\n    x[i + 1] = 0", IndexError, "user.py:3: index 4 is out of bounds for axis 0 of size 4"),
        (f"{LOOP}\n    x[0, i - 5] = 0", IndexError, "index -5 is out of bounds for axis 1"),
        ("return x[[0, 4]]", IndexError, "index 4 is out of bounds"),
        ("return x[0, 0, 0]", IndexError, "3 indices are too many"),
        ("return x[..., 0, ...]", IndexError, "only one"),
        ("return x[x]", IndexError, "must be integers, not float32"),
        ("return x[1.0]", IndexError, "not 1.0"),
        ("return x[ids, ids[:3]]", IndexError, r"\(4,\) and \(3,\) do not broadcast"),
        ("return x[::0]", ValueError, "must not be zero"),
        ("return x + x[:3]", ValueError, r"\(4, 4\) and \(3, 4\) do not broadcast"),
        ("x[0] = x", ValueError, r"shape \(4, 4\) to shape \(4,\)"),
        ("x[:0, [0, 1]] = rs.zeros((2, 0, 2))", ValueError, r"shape \(2, 0, 2\) to shape \(0, 2\)"),
        ("x[0] += x", ValueError, r"shape \(4, 4\) into shape \(4,\)"),
        ("ids += alpha", TypeError, "same_kind"),
        ("ids /= 2", TypeError, "same_kind"),
        ("ids[ids] += x[0]", TypeError, "same_kind"),
        ("ids[0] = 2**31", OverflowError, "does not fit int32"),
        ("ids[:2] = [1, 2**31]", ValueError, "cannot make an array"),
        ("for i in rs.loop(200):\n    ids[:] = ids.astype('int8') + i", OverflowError, "199.*int8"),
        ("for i in rs.loop(70):\n    x[0] = 1 / 2**i", OverflowError, "does not fit int64"),
        ("return x * (-alpha) ** 0.5", ValueError, "complex"),
        ("return ids ** -1", ValueError, "negative power"),
        ("return x + 'a'", TypeError, "expected an array or a number"),
        ("return x + 1j", TypeError, "expected an array or a number"),
        ("return x.reshape(3, -1)", ValueError, "16 elements"),
        ("return x.transpose(0)", ValueError, "do not match"),
        ("rs.broadcast_to(x, (2, 4, 4))[0] = 1", ValueError, "read-only"),
        ("rs.sum(x)[...] = 1", TypeError, r"rs.zeros\(\(\)\)"),
        ("return len(x[0, 0])", TypeError, "no length"),
        ("for i in rs.loop(4, limit=ids):\n    pass", TypeError, "one integer"),
        ("box.y = x + 1\nreturn box", TypeError, "lists, tuples and dicts"),
    ],
)
def test_other_mistakes_raise_what_numpy_raises(body, error, message):
    with pytest.raises(error, match=message) as raised:
        define(body)(*arguments())
    assert isinstance(raised.value, rs.RasterError)


def test_a_missing_method_points_to_the_operators():
    with pytest.raises(AttributeError, match=r"rs\.sum"):
        define("return x.sum()")(*arguments())


def test_the_users_own_exception_passes_through_a_loop():
    with pytest.raises(KeyError):
        define(f"{LOOP}\n    raise KeyError")(*arguments())


def test_a_traced_value_is_useless_once_it_escapes():
    kept = []
    rs.jit(lambda x, alpha: kept.extend([x + 1, alpha]), device="reference")(np.ones(2), 0.5)
    array, number = kept
    other = rs.jit(lambda x: x + array)
    uses = [lambda: array + 1, lambda: array[0], lambda: number * 2, lambda: np.asarray(array)]
    for _ in range(3):  # so that the operators' fast paths are on the stack too
        rs.tanh(np.ones(2))
    for use in [*uses, lambda: rs.tanh(array), lambda: other(np.ones(2)), lambda: float(number)]:
        with pytest.raises(
            rs.RasterError, match=r"test_notation_errors.py:\d+: .*outside the call of rs.jit"
        ):
            use()
    assert repr(array) == "<traced float64 array of shape (2,)>"


def test_a_traced_value_is_useless_on_another_thread():
    errors = []

    def elsewhere(x):
        with pytest.raises(rs.RasterError, match="another thread") as raised:
            x[0] = 1
        errors.append(raised.value)

    @rs.jit(device="reference")
    def f(x):
        worker = threading.Thread(target=elsewhere, args=(x,))
        worker.start()
        worker.join()

    f(np.zeros(2))
    assert len(errors) == 1


@pytest.mark.parametrize(
    "change", [lambda s: s.update(h=s["h"] + 1), lambda s: s["log"].append(1), dict.clear]
)
def test_changing_an_arguments_container_is_refused(change):
    with pytest.raises(rs.RasterError, match=r"rebinds state\['(h|log)'\]"):
        rs.jit(lambda state: change(state))({"h": np.ones(2), "log": []})


class Layer:
    def __call__(self, x):
        return x


@pytest.mark.parametrize("value", [types.SimpleNamespace(x=1), object(), {1, 2}, Layer()])
def test_an_argument_that_could_change_unseen_is_refused(value):
    with pytest.raises(TypeError, match=r"argument 'options'.*capture it"):
        rs.jit(lambda x, options: x)(np.ones(2), value)
