"""Reading the changes to scores as a scale, a mask and a bias, which is all that a kernel takes."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from optx_safe._attention import scoring
from optx_safe._attention.constants import Constants
from optx_safe._attention.refusal import RefusedError
from optx_safe._attention.scoring import MASKED, Change
from optx_safe._ir.building import Builder
from optx_safe._ir.program import Var

_ABSORBING = -5e8  # Even in float32, an ordinary score that is added to this is lost.
# What a row with no key gets: the mean of the values, with or without a gradient for its scores.
Keyless = Literal["absent", "mean", "moving mean", "zeros", "nan", "unknown"]
WEIGHTS_OF_THE_MEAN = {"mean": 1.0, "moving mean": 1.0, "zeros": 0.0, "nan": math.nan}


class Band(NamedTuple):
    """The lowest and the highest `key - query` that may not be masked."""

    lowest: int
    highest: int
    is_exact: bool  # Whether all between them have an offset of zero, and each row has one.


class Mask(NamedTuple):
    """What is known, while tracing, of all that some changes mask."""

    band: Band
    keyless: Keyless


class Reading(NamedTuple):
    """The scores are `scale * products * factors + biases`, where the masks leave them."""

    scale: float
    factors: Sequence[Change]  # They are the same for all keys, so they can scale the queries.
    biases: Sequence[tuple[Var, float]]  # Each with its multiplier.
    masks: Sequence[Change]  # With the casts and the constant factors between them.
    band: Band
    keyless: Keyless


def mask_of(
    builder: Builder,
    constants: Constants,
    changes: Sequence[Change],
    lengths: tuple[int, int],
    zeroes_keyless_rows: bool,
) -> Mask:
    offsets = builder.apply(lambda own: scoring.offsets(changes, own), scoring.operands_of(changes))
    band = _band(constants.diagonals(offsets, *lengths), *lengths)
    if band.is_exact:
        return Mask(band, "absent")
    return Mask(band, _keyless(changes, constants.values(offsets), zeroes_keyless_rows))


def _band(diagonals: np.ndarray, queries: int, keys: int) -> Band:
    (places,) = np.nonzero(~(diagonals <= MASKED))
    if not places.size:
        return Band(1 - queries, keys - 1, is_exact=False)
    lowest, highest = int(places[0]) + 1 - queries, int(places[-1]) + 1 - queries
    has_keys = highest >= 0 and queries - 1 + lowest < keys
    return Band(lowest, highest, has_keys and not diagonals[places[0] : places[-1] + 1].any())


def read(
    builder: Builder,
    constants: Constants,
    changes: Sequence[Change],
    lengths: tuple[int, int],
    zeroes_keyless_rows: bool,
) -> Reading:
    scale, factors, biases, masks = 1.0, [], [], []
    for change in reversed(changes):  # So that `scale` is the factor that follows each.
        number = constants.number(change.operands[-1]) if change.operands else -1.0
        if change.name in ("tanh", "max", "min"):
            raise RefusedError("its scores are capped")
        if factors and (change.adds or change.selects):
            raise RefusedError("a factor that is not constant follows a mask or a bias")
        if change.scales and not (number and math.isfinite(number)):
            if change.operands[0].shape[-1:] not in ((), (1,)):
                raise RefusedError("a factor differs from key to key")
            factors.append(change)
            continue
        if change.scales and number:
            scale = scale / number if change.name == "div" else scale * number
        if change.selects and (number is None or number * scale > MASKED):
            raise RefusedError(
                "what it puts in place of some scores is no constant low enough to mask them"
            )
        multiplier = -scale if change.name == "sub" else scale
        if change.adds and not _looks_like_a_mask(change.operands[0], multiplier, constants):
            biases.append((change.operands[0], multiplier))
        else:
            masks.insert(0, change)
    band, keyless = mask_of(builder, constants, masks, lengths, zeroes_keyless_rows)
    # A bias may hide a mask.
    return Reading(scale, factors, biases, masks, band, "unknown" if biases else keyless)


def _looks_like_a_mask(var: Var, multiplier: float, constants: Constants) -> bool:
    """As `(1 - flags) * -1e9` does, though the flags may be any numbers."""
    if (values := constants.values(var)) is not None:
        return all(value == 0 or value * multiplier <= MASKED for value in values)
    op = constants.makers.get(constants.source(var))
    numbers = map(constants.number, op.inputs) if op and op.name == "mul" else ()
    return any(abs(number or 0) >= -MASKED for number in numbers)


def _keyless(masks: Sequence[Change], offsets: frozenset[float] | None, zeroes: bool) -> Keyless:
    additions = sum(change.adds for change in masks)
    fills = set(offsets or ()) - {0}
    if not fills or max(fills) > MASKED:
        return "unknown"
    if zeroes and not additions:
        return "zeros"
    is_mixed = additions > 1 or (additions and any(change.selects for change in masks))
    if len(fills) > 1 or is_mixed:
        return "unknown"
    (fill,) = fills
    if fill == -math.inf:
        return "nan"
    if additions:
        return "moving mean" if fill <= _ABSORBING else "unknown"
    return "mean"
