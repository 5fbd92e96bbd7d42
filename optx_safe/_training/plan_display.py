"""Showing a plan as text, and as a picture in a notebook."""

import collections
from collections.abc import Sequence
from html import escape

from optx_safe._base.sizes import size_text
from optx_safe._training.plan_data import PieceSummary, PlanData

_WIDTH, _HEIGHT = 640, 180
# They stand out on light and dark themes alike.
_COLOURS = {
    "arguments": "#8a8f98",
    "waiting checkpoints and gradients": "#2a9d8f",
    "the piece at work": "#e08a00",
}


def as_text(plan: PlanData) -> str:
    return "\n\n".join([_headline(plan), _table(plan), *_notes(plan)])


def as_html(plan: PlanData) -> str:
    legend = " &nbsp; ".join(
        f'<span style="color:{colour}">&#9632;</span> {name}' for name, colour in _COLOURS.items()
    )
    notes = "".join(f"<pre>{escape(note)}</pre>" for note in _notes(plan))
    # The classes keep MathJax from typesetting a name that holds dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="font-size:13px;line-height:1.5">'
        f'<div style="white-space:pre-wrap">{escape(_headline(plan))}</div>{_picture(plan)}'
        f"<div>Memory at each piece's peak: {legend}</div>"
        f"<details><summary>The pieces</summary><pre>{escape(_table(plan))}</pre></details>"
        f"{notes}</div>"
    )


def largest_piece(plan: PlanData) -> str:
    sizes = [piece.kept_bytes + piece.working_bytes for piece in plan.pieces]
    number = sizes.index(max(sizes))
    piece = plan.pieces[number]
    return (
        f"Piece {number + 1} ({_label(piece)}) sets the peak: it needs "
        f"{size_text(piece.working_bytes)}, while {size_text(piece.kept_bytes)} wait."
    )


def on_the_mesh(plan: PlanData) -> list[str]:
    said = "XLA partitions this step, so arrays count whole unless their types say otherwise"
    return [f"{said}: {plan.left_to_xla}."] if plan.left_to_xla else []


def _headline(plan: PlanData) -> str:
    pieces = "1 piece" if len(plan.pieces) == 1 else f"{len(plan.pieces)} pieces"
    return (
        f"{plan.weights:,} weights in {pieces}. Peak: {size_text(plan.peak_bytes)}, "
        f"of which the arguments take {size_text(plan.held_bytes)}.\n"
        f"Time: about {float(f'{plan.seconds:.2g}'):g} s. "
        f"Work: {plan.work:.2f} times the matrix products of one plain gradient."
    )


def _table(plan: PlanData) -> str:
    lines = ["piece   waiting   working  weights"]
    for number, piece in enumerate(plan.pieces, 1):
        sizes = f"{size_text(piece.kept_bytes):>8}  {size_text(piece.working_bytes):>8}"
        lines.append(f"{number:>5}  {sizes}  {_label(piece)}")
    return "\n".join(lines)


def _notes(plan: PlanData) -> list[str]:
    notes = []
    attention = [
        (what if count == 1 else f"{what}, {count} times", f"{how} ({why})" if why else how)
        for (what, how, why), count in collections.Counter(plan.attention).items()
    ]
    sections = {"Attention:": attention, "Held for longer:": plan.late, "Not tiled:": plan.whole}
    for heading, rows in sections.items():
        if rows:
            notes.append("\n".join([heading, *(f"  {what}: {why}" for what, why in rows)]))
    if plan.frozen:
        notes.append(f"No gradient is computed for: {_listed(plan.frozen)}")
    return [*notes, *on_the_mesh(plan)]


def _label(piece: PieceSummary) -> str:
    names = _listed(piece.weights) or "-"
    return f"{names}, a stack of {piece.layers} layers" if piece.layers else names


def _listed(paths: Sequence[str]) -> str:
    """As `block/{a, b}`, for `block/a` and `block/b`."""
    folder = paths[0].rpartition("/")[0] if len(paths) > 1 else ""
    while folder and not all(path.startswith(f"{folder}/") for path in paths):
        folder = folder.rpartition("/")[0]
    names = ", ".join(path.removeprefix(f"{folder}/") for path in paths)
    return f"{folder}/{{{names}}}" if folder else names


def _picture(plan: PlanData) -> str:
    width, scale = _WIDTH / len(plan.pieces), _HEIGHT / max(plan.peak_bytes, 1)
    bars = []
    for i, piece in enumerate(plan.pieces):
        top, shapes = _HEIGHT, ""
        for size, colour in zip(
            (plan.held_bytes, piece.kept_bytes, piece.working_bytes), _COLOURS.values(), strict=True
        ):
            top -= size * scale
            place = f'x="{i * width:.1f}" y="{top:.1f}" width="{0.9 * width:.1f}"'
            shapes += f'<rect {place} height="{size * scale:.1f}" fill="{colour}"/>'
        bars.append(f"<g><title>{i + 1}: {escape(_label(piece))}</title>{shapes}</g>")
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" style="max-width:100%;margin:8px 0"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>{"".join(bars)}</svg>'
