"""Random recurrent bodies: products, folds, lookups and elementwise commands on state that a loop carries."""

import random
from math import prod

import numpy as np

import raster as rs

DTYPES = ("int32", "int32", "float32", "float32", "int64", "int16", "uint8", "float64")


def case(seed, widths=(1, 3, 4, 8, 12, 20, 33, 48)):
    """A program of one loop, and its arrays. Integers wrap and floats are squashed, so results stay exact."""
    return _Builder(random.Random(seed), np.random.default_rng(seed), widths).case()


class _Builder:
    def __init__(self, choose, rng, widths):
        self.choose, self.rng = choose, rng
        self.dtype = choose.choice(DTYPES)
        self.floats = self.dtype.startswith("float")
        self.steps, self.batch = choose.randint(2, 7), choose.choice((1, 2, 3, 5, 37))
        self.width = choose.choice(widths)
        self.shape = (self.batch, self.width)
        self.arrays, self.before, self.body, self.after = {}, [], [], []
        self.names = (f"b{number}" for number in range(1000))

    def case(self):
        choose = self.choose
        states = [self.state() for _ in range(choose.randint(1, 2))]
        values = [old for old, _ in states]
        makers = [self.product] * 3 + [
            self.gates,
            self.input_product,
            self.row_fold,
            self.gather,
            self.scatter,
        ]
        makers += [self.elementwise, self.shifted, self.picked_weights, self.batch_mix]
        for _, new in states:
            for _ in range(choose.randint(1, 3)):
                values.append(choose.choice(makers)(choose.choice(values[-2:]), choose.choice(values)))
            mixed = self.binary("add", values[-1], self.stream(self.shape))
            self.body.append(rs.Unary("tanh" if self.floats else "negative", new, mixed))
            values.append(new)
        for _ in range(choose.randint(0, 2)):
            choose.choice((self.keep, self.project, self.total))(choose.choice(values))
        limit = None
        if choose.random() < 0.2:
            limit = self.given(np.array([choose.randint(0, self.steps + 1)], np.int32)).view((1,))
        program = rs.Program([*self.before, rs.Loop(self.steps, self.body, limit=limit), *self.after])
        return program, {buffer.name: self.arrays[buffer.name] for buffer in program.arguments}

    def given(self, array):
        buffer = rs.Buffer(next(self.names), array.size, array.dtype)
        self.arrays[buffer.name] = array.ravel()
        return buffer

    def data(self, count, scale=1.0):
        values = self.rng.uniform(-scale, scale, count) if self.floats else self.rng.integers(-9, 9, count)
        return self.given(values.astype(self.dtype))

    def laid_out(self, buffer, shape):
        return buffer.view(shape[::-1]).T if self.choose.random() < 0.2 else buffer.view(shape)

    def stream(self, shape, buffer=None):
        """Another array of this shape in each iteration, now and then from the last backwards."""
        size = prod(shape)
        first = (buffer or self.data(self.steps * size)).view(shape)
        offset, step = ((self.steps - 1) * size, -size) if self.choose.random() < 0.2 else (0, size)
        return rs.View(first.buffer, shape, first.strides, offset, step)

    def scratch(self, shape):
        return self.laid_out(rs.Buffer(next(self.names), prod(shape), self.dtype, scratch=True), shape)

    def state(self):
        """Where an iteration finds it, and where it leaves it."""
        size, kind = prod(self.shape), self.choose.randrange(3)
        if kind == 0:
            rows, strides = self.data((self.steps + 1) * size), (self.width, 1)
            return tuple(rs.View(rows, self.shape, strides, offset, size) for offset in (0, size))
        outer = self.laid_out(self.data(size), self.shape)
        if kind == 1:
            return outer, outer
        inner = self.scratch(self.shape)
        self.before.append(rs.Region(inner, outer))
        self.after.append(rs.Region(outer, inner))
        return inner, inner

    def weights(self, rows, columns):
        return self.laid_out(self.data(rows * columns, 1 / rows), (rows, columns))

    def indices(self, shape, extent):
        stray = self.choose.random() < 0.3
        size = prod(shape)
        buffer = self.given(self.rng.integers(-stray, extent + stray, self.steps * size, dtype=np.int32))
        return self.choose.choice((self.stream(shape, buffer), buffer.view(shape)))

    def lookup(self, shape, stride, extent):
        return rs.Lookup(self.indices(shape, extent), stride, extent, self.choose.choice(("skip", "raise")))

    def binary(self, op, a, b):
        self.body.append(rs.Binary(op, result := self.scratch(self.shape), a, b))
        return result

    def elementwise(self, a, b):
        return self.binary(self.choose.choice(("add", "multiply", "maximum", "subtract")), a, b)

    def product(self, a, b):
        result, bias = self.scratch(self.shape), self.choose.choice((None, b))
        self.body.append(rs.MatMul(result, a, self.weights(self.width, self.width), bias))
        return result

    def gates(self, a, b):
        wide = self.scratch((self.batch, 2 * self.width))
        self.body.append(rs.MatMul(wide, a, self.weights(self.width, 2 * self.width)))
        return self.binary("multiply", wide[:, : self.width], wide[:, self.width :])

    def input_product(self, a, b):
        """In one sum with a recurrent product, either way round."""
        inputs, result = self.choose.choice((1, 5, 16)), self.scratch(self.shape)
        terms = [(self.stream((self.batch, inputs)), self.weights(inputs, self.width))]
        terms.insert(self.choose.randrange(2), (a, self.weights(self.width, self.width)))
        self.body += [rs.MatMul(result, *terms[0]), rs.MatMul(result, *terms[1], accumulate="add")]
        return result

    def batch_mix(self, a, b):
        self.body.append(
            rs.MatMul(result := self.scratch(self.shape), self.weights(self.batch, self.batch), a)
        )
        return result

    def picked_weights(self, a, b):
        width, result = self.width, self.scratch(self.shape)
        table, lookup = (
            self.data(3 * width * width, 1 / width),
            self.lookup((self.batch, 1, 1), width * width, 3),
        )
        picked = rs.View(table, (self.batch, width, width), (0, width, 1), lookups=[lookup])
        self.body.append(rs.MatMul(result[:, None, :], a[:, None, :], picked))
        return result

    def row_fold(self, a, b):
        each = self.scratch((self.batch, 1))
        spread = each.broadcast_to(self.shape)
        op = self.choose.choice(("maximum", "minimum") if self.floats else ("add", "maximum"))
        self.body += [rs.Region(each, 0), rs.Region(spread, a, accumulate=op)]
        return self.binary("subtract", b, spread)

    def along_rows(self, view):
        lookup = self.lookup(self.shape, view.strides[1], self.width)
        return rs.View(view.buffer, self.shape, (view.strides[0], 0), view.offset, view.step, [lookup])

    def gather(self, a, b):
        return self.binary("add", self.along_rows(a), b)

    def scatter(self, a, b):
        result, accumulate = self.scratch(self.shape), self.choose.choice((None, "add", "maximum"))
        self.body += [rs.Region(result, b), rs.Region(self.along_rows(result), a, accumulate=accumulate)]
        return result

    def shifted(self, a, b):
        return self.binary("add", a[:, ::-1], b)

    def keep(self, value):
        self.body.append(rs.Region(self.stream(self.shape), value))

    def project(self, value):
        self.body.append(rs.MatMul(self.stream((self.batch, 6)), value, self.weights(self.width, 6)))

    def total(self, value):
        self.body.append(
            rs.Region(self.data(1).view((1, 1)).broadcast_to(self.shape), value, accumulate="maximum")
        )
