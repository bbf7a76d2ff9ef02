"""Seeded random functions, each in two spellings: for rs.jit, and for plain NumPy.

A function grows one statement at a time. NumPy runs each candidate, and those that it refuses are dropped.
"""

import random
from types import SimpleNamespace

import numpy as np

import raster as rs

DTYPES = ("int32", "int64", "float32", "float64")
PARAMETERS = "a, b, c, ids, scale"
LARGEST = 1 << 16  # below this, float32 holds the values exactly


def make_memory(seed):
    """The blocks that the arguments are views of."""
    rng = np.random.default_rng(seed)
    shared, other = (rng.integers(-9, 10, (6, 8)).astype(dtype) for dtype in rng.choice(DTYPES, 2))
    return [shared, other, rng.integers(-3, 3, (4, 2)).astype(rng.choice(["int8", "int32", "int64"]))]


def make_arguments(seed, memory):
    """`a` and `b` may overlap. It takes NumPy arrays or Tensors."""
    shared, other, ids = memory
    views = [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:5, ::2],
        lambda x: x[::-1, 2:6],
        lambda x: x.reshape(4, 3, 4),
        lambda x: x.reshape(3, 4, 4).transpose(1, 2, 0),
        lambda x: x.reshape(-1)[5:9],
    ]
    a, b, c = random.Random(seed).choices(views, k=3)
    return a(shared), b(shared), c(other), ids, 0.5


def _dense(value):
    """raster's results are in C order, where NumPy's follow their operands."""
    return np.array(value, order="C") if isinstance(value, np.ndarray) else value


def _fold_at(ufunc, x, key, value):
    """NumPy 2.4's `at` misreads a value that it has to broadcast into a vector."""
    key = tuple(map(_dense, key))
    ufunc.at(x, key, _dense(np.broadcast_to(value, x[key].shape)) if np.ndim(value) else _dense(value))


NUMPY = {
    "rs": SimpleNamespace(
        **{**{name: getattr(np, name) for name in np.__all__ if name.islower()}, "loop": range}
    ),
    "np": np,
    "dense": _dense,
    "fold_at": _fold_at,
}
RASTER = {"rs": rs, "np": np, "dense": lambda value: value}


def compiled(lines, namespace):
    source = f"def function({PARAMETERS}):\n" + "".join(f"    {line}\n" for line in lines)
    namespace = dict(namespace)
    exec(source, namespace)
    return namespace["function"]


class RandomFunction:
    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        self.numpy_lines, self.raster_lines = [], []
        self.count = 0  # of the loop that is being written
        self.values = self._run([])
        for _ in range(self.rng.randint(2, 7)):
            self._add_loop() if self.rng.random() < 0.3 else self._add_statement()
        returned = f"return [{', '.join(self.rng.choices(list(self.values), k=self.rng.randint(1, 4)))}]"
        self.numpy = compiled([*self.numpy_lines, returned], NUMPY)
        self.raster = compiled([*self.raster_lines, returned], RASTER)
        self.source = "\n".join([*self.raster_lines, returned])

    def _run(self, lines):
        """The arrays that the function has after these lines."""
        function = compiled([*lines, "return locals()"], NUMPY)
        with np.errstate(all="raise"):
            found = function(*make_arguments(self.seed, make_memory(self.seed)))
        arrays = {name: x for name, x in found.items() if isinstance(x, np.ndarray | np.generic)}
        if any(x.size > 2000 or np.abs(x).max(initial=0) > LARGEST for x in arrays.values()):
            raise OverflowError
        return arrays

    def _add_loop(self):
        self.count, outside = self.rng.randint(1, 4), set(self.values)
        self.numpy_lines.append(f"for i in rs.loop({self.count}):")
        self.raster_lines.append(self.numpy_lines[-1])
        for _ in range(self.rng.randint(0, 3)):
            self._add_statement()
        self._add_statement(writes=True)
        self.count, self.values = 0, {name: x for name, x in self.values.items() if name in outside}

    def _add_statement(self, writes=False):
        visible = set(self.values)
        while True:
            name = f"v{len(self.numpy_lines)}"
            try:
                lines = (
                    self._write() if writes or self.rng.random() < 0.45 else [f"{name} = {self._value()}"] * 2
                )
                for_numpy, for_raster = ("    " * bool(self.count) + line for line in lines)
                values = self._run([*self.numpy_lines, for_numpy])
                break
            except (IndexError, ValueError, TypeError, ArithmeticError, DeprecationWarning):
                continue
        self.values = {key: x for key, x in values.items() if key in visible or key == name}
        self.numpy_lines.append(for_numpy)
        self.raster_lines.append(for_raster)

    def _array(self):
        name = self.rng.choice(list(self.values)[-6:] if self.rng.random() < 0.5 else list(self.values))
        return name, self.values[name]

    def _value(self):
        choice, (name, x) = self.rng.choice, self._array()
        other = self._array()[0]
        axis = self.rng.randrange(-x.ndim, x.ndim) if x.ndim else None
        if self.rng.random() < 0.45:
            key, advanced = self._key(x.shape)
            return f"dense({name}[{key}])" if advanced else f"{name}[{key}]"
        return choice(
            [
                f"{name}.T",
                f"{name}.transpose({self.rng.sample(range(x.ndim), x.ndim)})",
                f"{name}.reshape({choice([-1, (2, -1), (-1, 2, 2), (1, -1, 3)])})",
                f"rs.flip({name}, {axis})",
                f"{name}.copy()",
                f"dense({name}.astype({choice(DTYPES)!r}))",
                f"dense({name} {choice('+-*')} {other})",
                f"dense({name} {choice('+-*')} {self._scalar(x)})",
                f"dense({self._scalar(x)} {choice('+-*')} {name})",
                f"dense(rs.where({name} > {self._scalar(x)}, {name}, {other}))",
                f"dense(rs.maximum({name}, {other}))",
                f"dense({name} @ {other})",
                f"dense(rs.sum({name}, axis={axis}))",
                f"dense(rs.roll({name}, 1, {axis}))",
                f"dense(rs.concat([{name}, {other}], axis={axis}))",
                f"dense(rs.cumulative_sum({name}, axis={axis}))",
                f"rs.zeros({x.shape}, {choice(DTYPES)!r})",
            ]
        )

    def _scalar(self, beside):
        options = ["2", "-1", "np.int64(3)", "np.float32(0.5)"]
        options += ["i", "(3 - i)", "(i // 2)"] * bool(self.count)
        if beside.dtype.kind == "f":  # with integers, raster's Python floats give float32 and NumPy's float64
            options += ["0.25", "scale", "(1 - scale * 3)", *["(i * scale)", "(i / 4)"] * bool(self.count)]
        return self.rng.choice(options)

    def _write(self):
        name, x = self._array()
        key, advanced = self._key(x.shape)
        value, y = self._array()
        if x.dtype == np.int8 and y.dtype.kind == "f":
            raise TypeError  # past 127 raster saturates, and NumPy's result is undefined
        if self.rng.random() < 0.6:
            value = f"{value}[{self._key(y.shape)[0]}]"
        elif self.rng.random() < 0.4:
            value = self._scalar(x)
        symbol = self.rng.choice(["", "", "+", "-", "*"])
        # NumPy is given copies, since it does not always notice an overlap.
        statement = f"{name}[{key}] {symbol}= "
        if symbol and advanced:
            ufunc = {"+": "add", "-": "subtract", "*": "multiply"}[symbol]
            check = f"dense({name})[{key}] {symbol}= {value}"  # refuses what += refuses
            return f"{check}; fold_at(np.{ufunc}, {name}, np.s_[{key}], {value})", statement + value
        store = f"{name}[tuple(map(dense, np.s_[{key}]))] {symbol}= dense({value})"
        if advanced:  # there alone, NumPy takes an empty value with axes that do not broadcast
            store = f"np.array({name}[{key}])[...] = {value}; {store}"
        return store, statement + value

    def _key(self, shape):
        parts = [self._item(size) for size in shape[: self.rng.randint(0, len(shape)) + 1]]
        for extra in ("None", "..."):
            if self.rng.random() < 0.25 or not parts:
                parts.insert(self.rng.randint(0, len(parts)), (extra, False))
        if any(text == "..." for text, _ in parts) and any(
            "i:" in text or "i :" in text for text, _ in parts
        ):
            parts = [part for part in parts if part[0] != "..."]  # a moving slice was fitted to its axis
        return "".join(f"{text}, " for text, _ in parts), any(advanced for _, advanced in parts)

    def _item(self, size):
        choice, number = self.rng.choice, lambda: self.rng.randint(-size - 1, size)
        bound = lambda: choice(["", "", number()])  # noqa: E731
        options = [(":", False), (f"{bound()}:{bound()}:{choice(['', '', -1, 2, -2])}", False)] * 2
        options += [(str(number()), False), (f"ids[{self.rng.randrange(4)}, 1]", False)]
        options += [
            (choice([f"[{number()}, {number()}]", "[[0], [-1]]", "ids", "ids[0]", "ids[:, :1]"]), True)
        ] * 2
        if self.count:
            moving = ["i", "i - 1", "-1 - i", f"{self.count - 1} - i", "2 * i - 2", "i % 2", "ids[i, 0]"]
            options += [(choice(moving), False)] * 4 + [(choice(["ids[i]", "[i, 0]"]), True)]
            if size > self.count:
                options += [(choice(["i:i + 2", f"{-size} + i:{-size + 1} + i", "i:i + 2:2"]), False)] * 2
        return choice(options)
