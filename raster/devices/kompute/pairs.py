"""Rewrites a SPIR-V module to do without 64-bit integers, a feature that kp never enables.

Kernels use them for addresses and inside some float functions. Each becomes a vector of two words: moves and
bitwise instructions then work as they are, and the others become calls into vk_kernels/pairs.glsl.
"""

from array import array
from collections.abc import Iterator

from raster.errors import UnsupportedError

Instruction = list[int]  # the opcode, then the operands

_NAME, _EXT_INST, _CAPABILITY, _INT64 = 5, 12, 17, 11
_TYPES = range(19, 40)
_TYPE_INT, _TYPE_VECTOR, _TYPE_ARRAY, _TYPE_STRUCT, _TYPE_POINTER, _TYPE_FUNCTION = 21, 23, 28, 30, 32, 33
_CONSTANT, _CONSTANT_COMPOSITE, _FUNCTION, _CALL, _COPY, _BITCAST = 43, 44, 54, 57, 83, 124
_CALLED = {
    **dict(
        enumerate(["ConvertFToU", "ConvertFToS", "ConvertSToF", "ConvertUToF", "UConvert", "SConvert"], 109)
    ),
    **{126: "SNegate", 128: "IAdd", 130: "ISub", 132: "IMul", 134: "UDiv", 135: "SDiv", 137: "UMod"},
    **{138: "SRem", 139: "SMod", 169: "Select", 170: "IEqual", 171: "INotEqual"},
    **dict(enumerate(["UGreaterThan", "SGreaterThan", "UGreaterThanEqual", "SGreaterThanEqual"], 172)),
    **dict(enumerate(["ULessThan", "SLessThan", "ULessThanEqual", "SLessThanEqual"], 176)),
    **dict(enumerate(["ShiftRightLogical", "ShiftRightArithmetic", "ShiftLeftLogical"], 194)),
}
_EXTENDED = {5: "SAbs", 38: "UMin", 39: "SMin", 41: "UMax", 42: "SMax"}  # of GLSL.std.450


def without_int64(spirv: bytes) -> bytes:
    """The module must hold the functions of pairs.glsl, with their names."""
    words = array("I", spirv)
    module = _Module(list(_instructions(words)), bound=words[3])
    body = [
        word for op, *operands in module.rewritten() for word in ((len(operands) + 1) << 16 | op, *operands)
    ]
    return array("I", [*words[:3], module.bound, words[4], *body]).tobytes()


def _instructions(words: array) -> Iterator[Instruction]:
    at = 5  # past the header
    while at < len(words):
        end = at + (words[at] >> 16)
        yield [words[at] & 0xFFFF, *words[at + 1 : end]]
        at = end


class _Module:
    def __init__(self, instructions: list[Instruction], bound: int) -> None:
        self.instructions, self.bound = instructions, bound
        self.declared = {operands[0]: [op, *operands[1:]] for op, *operands in instructions if op in _TYPES}
        self.word = self._type(_TYPE_INT, 32, 0)
        self.pair = self._type(_TYPE_VECTOR, self.word, 2)
        self.wide = {number for number, form in self.declared.items() if form[:2] == [_TYPE_INT, 64]}
        self.replaced = dict.fromkeys(self.wide, self.pair)  # types, by the type that takes their place
        self.type_of = {x[2]: x[1] for x in instructions if self._has_result(x)}
        self.functions = dict(self._functions())

    def _type(self, *form: int) -> int:
        return next(number for number, declared in self.declared.items() if declared == [*form])

    def _has_result(self, instruction: Instruction) -> bool:
        op, *operands = instruction
        return (op == _EXT_INST or op >= _TYPES.stop) and len(operands) > 1 and operands[0] in self.declared

    def _functions(self) -> Iterator[tuple[tuple[object, ...], int]]:
        """Each function by its name, its result's type and its parameters' types."""
        signatures = {x[2]: self.declared[x[4]][1:] for x in self.instructions if x[0] == _FUNCTION}
        for op, *operands in self.instructions:
            if op == _NAME and operands[0] in signatures:
                name = array("I", operands[1:]).tobytes().partition(b"(")[0].decode()
                yield (name, *signatures[operands[0]]), operands[0]

    def rewritten(self) -> Iterator[Instruction]:
        first, signatures = next(iter(self.declared)), dict[tuple[int, ...], int]()
        for instruction in self.instructions:
            op, *operands = instruction
            if op not in _TYPES:
                if self._has_result(instruction):
                    yield from self._value(op, *operands)
                elif instruction != [_CAPABILITY, _INT64]:
                    yield instruction
                continue
            number, parts = operands[0], operands[1:]
            if number == first:  # whatever held a 64-bit integer needs these declared before it
                yield from ([_TYPE_INT, self.word, 32, 0], [_TYPE_VECTOR, self.pair, self.word, 2])
            if op in (_TYPE_ARRAY, _TYPE_STRUCT, _TYPE_FUNCTION):
                parts = list(map(self._now, parts))
            elif op == _TYPE_POINTER:
                parts[1] = self._now(parts[1])
            if op == _TYPE_FUNCTION and signatures.setdefault(tuple(parts), number) != number:
                self.replaced[number] = signatures[tuple(parts)]  # no two may be alike
            elif number not in (self.word, self.pair, *self.wide):
                yield [op, number, *parts]

    def _now(self, kind: int) -> int:
        return self.replaced.get(kind, kind)

    def _value(self, op: int, kind: int, result: int, *operands: int) -> Iterator[Instruction]:
        name, arguments = _CALLED.get(op), operands
        if op == _EXT_INST:
            name, arguments = _EXTENDED.get(operands[1], f"extended instruction {operands[1]}"), operands[2:]
        if op == _CONSTANT and kind in self.wide:
            low, high, self.bound = self.bound, self.bound + 1, self.bound + 2
            yield from ([_CONSTANT, self.word, low, operands[0]], [_CONSTANT, self.word, high, operands[1]])
            yield [_CONSTANT_COMPOSITE, self.pair, result, low, high]
        elif op == _FUNCTION:
            yield [op, self._now(kind), result, operands[0], self._now(operands[1])]
        elif op == _BITCAST and self._now(kind) == self._now(self.type_of[operands[0]]):
            yield [_COPY, self._now(kind), result, *operands]
        elif name and not self.wide.isdisjoint(kinds := [kind, *(self.type_of[x] for x in arguments)]):
            function = self.functions.get((f"pair_{name}", *map(self._now, kinds)))
            if function is None:
                raise UnsupportedError(f"'kompute' has no 64-bit integers, and cannot emulate this {name}")
            yield [_CALL, self._now(kind), result, function, *arguments]
        else:
            yield [op, self._now(kind), result, *operands]
