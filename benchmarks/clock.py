"""The time that a compiled GPU program would take, read from its text. Nothing runs.

Each kernel takes the longer of its products and its traffic, plus a launch. A collective takes the
time of its bytes on the links. Nothing overlaps, and convolutions are not counted.
`docs/devices.md` has the error on real runs.
"""

import collections
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

_FREE = "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"
_SLICES = "slice", "dynamic-slice", "gather"
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # With the position of what is written.
_LAUNCHES_IN_A_CONDITIONAL = 5  # The host has to wait for its flag.
_LAUNCHES_IN_A_COLLECTIVE = 5
_COLLECTIVES = "all-", "reduce-scatter", "collective-"
_ARRAY = re.compile(r"\b(?:pred|[a-z]+?(\d+)(?:e\d+m\d+\w*)?)\[([\d,]*)\]")
_HEADER = re.compile(r"(ENTRY )?(%\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(,.*|)$")
_NAME = r"%[\w.$-]+"


class Card(NamedTuple):
    """What it sustains in a second, which is below what its data sheet says."""

    bandwidth: float
    flops: float = 650e12  # In bfloat16. TF32 has half.
    attention_flops: float = 480e12  # In cuDNN.
    launches: float = 1 / 3e-6
    link: float = 360e9  # NVLink, in one direction.


H100, H200 = Card(2.8e12), Card(3.8e12)
CARDS = {"H100": H100, "H200": H200}


class _Instruction(NamedTuple):
    type: str
    operation: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str:
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""


class _Kernel(NamedTuple):
    times: int
    flops: float = 0
    traffic: float = 0
    attention_flops: float = 0
    launches: int = 1
    sent: float = 0


_Body = Mapping[str, _Instruction]


def seconds(text: str, card: Card = H100) -> collections.Counter[str]:
    """By what limits each kernel. A conditional counts as its slowest branch."""

    def by_limit(kernels: list[_Kernel]) -> collections.Counter[str]:
        found: collections.defaultdict[str, float] = collections.defaultdict(float)
        for kernel in kernels:
            limits = {
                "products": kernel.flops / card.flops,
                "traffic": kernel.traffic / card.bandwidth,
                "cuDNN": kernel.attention_flops / card.attention_flops,
                "links": kernel.sent / card.link,
            }
            limit = max(limits, key=limits.__getitem__)
            found[limit] += kernel.times * limits[limit]
            found["launches"] += kernel.times * kernel.launches / card.launches
        return collections.Counter(found)

    return by_limit([*_kernels(_bodies(text), "ENTRY", 1, lambda own: by_limit(own).total())])


def least_traffic(text: str) -> float:
    """The bytes that the kernels read and write, on the cheapest branch of each conditional."""

    def traffic(kernels: list[_Kernel]) -> float:
        return sum(kernel.times * kernel.traffic for kernel in kernels)

    return traffic([*_kernels(_bodies(text), "ENTRY", 1, lambda own: -traffic(own))])


def bytes_sent(text: str) -> float:
    """Over one device's links, on the branch of each conditional that sends the most."""

    def sent(kernels: list[_Kernel]) -> float:
        return sum(kernel.times * kernel.sent for kernel in kernels)

    return sent([*_kernels(_bodies(text), "ENTRY", 1, sent)])


def _bodies(text: str) -> dict[str, _Body]:
    bodies, body = {}, {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            body = bodies["ENTRY" if header[1] else header[2]] = {}
        elif match := _INSTRUCTION.match(line):
            name, kind, operation, operands, attributes = match.groups()
            body[name] = _Instruction(kind, operation, re.findall(_NAME, operands), attributes)
    return bodies


def _kernels(
    bodies: Mapping[str, _Body], name: str, times: int, rank: Callable[[list[_Kernel]], float]
) -> Iterator[_Kernel]:
    """Of the branches of a conditional, it takes the one of the highest `rank`."""
    body = bodies[name]
    for own in body.values():
        called = own.attribute(rf"(?:body|calls|to_apply)=({_NAME})")
        if own.operation in _FREE or own.operation.endswith("-done"):
            continue
        if own.operation == "while":
            turns = int(own.attribute(r'"known_trip_count":\{"n":"(\d+)"'))
            yield from _kernels(bodies, called, times * turns, rank)
        elif own.operation == "conditional":
            branches = re.findall(_NAME, own.attributes.partition("metadata=")[0])
            yield _Kernel(times, launches=_LAUNCHES_IN_A_CONDITIONAL)
            yield from max(([*_kernels(bodies, x, times, rank)] for x in branches), key=rank)
        elif own.operation in ("call", "async-start"):
            yield from _kernels(bodies, called, times, rank)
        elif own.operation.startswith(_COLLECTIVES):
            yield _Kernel(times, launches=_LAUNCHES_IN_A_COLLECTIVE, sent=_sent(own, body))
        elif own.operation.startswith("fusion"):
            inside = bodies[called]
            flops = sum(_flops(one, inside) for one in inside.values())
            yield _Kernel(times, flops, _traffic_of_a_fusion(inside))
        else:
            yield _Kernel(times, _flops(own, body), _traffic(own, body), _attention(own, body))


def _numbers(text: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", text))]


def _shape(instruction: _Instruction) -> list[int]:
    """Of its first result."""
    return _numbers(_ARRAY.findall(instruction.type)[0][1])


def _bytes(instruction: _Instruction) -> float:
    arrays = _ARRAY.findall(instruction.type)
    return sum(int(bits or 8) / 8 * math.prod(_numbers(shape)) for bits, shape in arrays)


def _flops(own: _Instruction, body: _Body) -> float:
    """In units of bfloat16's."""
    if own.operation == "dot":
        axes = own.attribute(r"lhs_contracting_dims=\{(.*?)\}")
    elif own.operation == "custom-call" and "__cublas" in own.attributes:
        axes = own.attribute(r'"lhs_contracting_dimensions":\[(.*?)\]')
    else:
        return 0
    left = body[own.operands[0]]
    terms = math.prod(_shape(left)[axis] for axis in _numbers(axes))
    is_tf32 = left.type.startswith("f32") and "bf16" not in own.attributes.partition("metadata=")[0]
    return 2 * math.prod(_shape(own)) * terms * (2 if is_tf32 else 1)


def _attention(own: _Instruction, body: _Body) -> float:
    """The flops of cuDNN's two products forward, or five backward, where the mask leaves them."""
    if own.operation != "custom-call" or "_fmha" not in own.attributes:
        return 0
    scores = _numbers(own.attribute(r'"intermediate_tensor_shape":.*?"dimensions": ?\[(.*?)\]'))
    window = int(own.attribute(r'"sliding_window_length": ?(\d+)') or 0) or scores[-1]
    share = min(window / scores[-1], 1)
    seen = share - share**2 / 2 if "CAUSAL" in own.attributes else 1
    products = 5 if "Backward" in own.attributes else 2
    return 2 * products * math.prod(scores) * _shape(body[own.operands[0]])[-1] * seen


def _sent(own: _Instruction, body: _Body) -> float:
    """An all-reduce is a reduce-scatter and an all-gather. A start returns its operands too."""
    given = sum(_bytes(body[name]) for name in own.operands)
    if own.operation.startswith("all-gather"):
        return _bytes(own) - given * own.operation.endswith("-start")
    return 2 * given if own.operation.startswith("all-reduce") else given


def _traffic(own: _Instruction, body: _Body) -> float:
    if own.operation == "dynamic-update-slice":
        return 2 * _bytes(body[own.operands[1]])
    if own.operation in ("slice", "dynamic-slice"):
        return 2 * _bytes(own)
    return _bytes(own) + sum(_bytes(body[name]) for name in own.operands)


def _traffic_of_a_fusion(body: _Body) -> float:
    """It reads only the slices that it takes, and writes only those that it updates."""
    readers = collections.defaultdict(list)
    for name, own in body.items():
        for position, operand in enumerate(own.operands):
            readers[operand].append((name, position))

    def read(name: str) -> float:
        total = 0
        for reader, position in readers[name]:
            operation = body[reader].operation
            if operation == "bitcast":
                total += read(reader)
            elif position == 0 and operation in _SLICES:
                total += _bytes(body[reader])
            elif position != 0 or operation not in _UPDATES:
                total = math.inf
        return min(total, _bytes(body[name]))

    def written(own: _Instruction) -> float:
        if own.operation in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in own.operands)
        is_update = own.operation in _UPDATES
        return _bytes(body[own.operands[_UPDATES[own.operation]]] if is_update else own)

    *_, root = body.values()
    return written(root) + sum(read(x) for x, own in body.items() if own.operation == "parameter")
