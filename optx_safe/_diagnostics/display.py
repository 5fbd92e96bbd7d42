"""Showing a report as text and as HTML."""

import collections
import re
from collections.abc import Callable, Hashable, Sequence
from html import escape
from typing import NamedTuple

from optx_safe._base.errors import message
from optx_safe._diagnostics.entries import Finding, Leaf

_MAX_GROUPS = 12
_MAX_FINDING_ROWS = 3
_SHARES = {
    "lost": "lost_updates",
    "non-finite": "nonfinite_grads",
    "underflowed": "underflowed_grads",
}
_TEXT_COLUMNS = ("leaves", "parameter", "gradient", "update", "state")
# Colours are inherited or translucent, so that light and dark themes both work.
_CELL = "padding:3px 10px;border-bottom:1px solid #8884;background:none;color:inherit"
_FINDING = "margin:8px 0;padding:6px 10px;border-left:4px solid #e08a00;background:#e08a001f"


class Page(NamedTuple):
    optimizer: str
    totals: str
    leaves: Sequence[Leaf]
    findings: Sequence[Finding]
    unchecked: Sequence[str]


def as_text(report: Page) -> str:
    table = _table(report.leaves)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [f"audit of {report.optimizer}", report.totals, ""]
    for row in table:
        cells = zip(row, widths, table[0], strict=True)
        padded = (c.ljust(w) if name in _TEXT_COLUMNS else c.rjust(w) for c, w, name in cells)
        lines.append("  ".join(padded))
    for finding in report.findings:
        headline = f"[{finding.kind}] {finding.summary}"
        lines += ["", message(headline, finding.leaves, finding.remedy, _MAX_FINDING_ROWS)]
    for line in _closing_lines(report):
        lines += ["", line]
    return "\n".join(lines)


def _closing_lines(report: Page) -> list[str]:
    if not (report.findings or report.unchecked):
        return ["No findings."]
    return [f"Not checked: {what}" for what in report.unchecked]


def as_html(report: Page) -> str:
    header, *body = _table(report.leaves)

    def row(tag: str, cells: Sequence[str]) -> str:
        aligns = ("left" if name in _TEXT_COLUMNS else "right" for name in header)
        html = "".join(
            f'<{tag} style="{_CELL};text-align:{align}">{escape(cell)}</{tag}>'
            for cell, align in zip(cells, aligns, strict=True)
        )
        return f'<tr style="background:none">{html}</tr>'

    findings = "".join(map(_finding_html, report.findings))
    findings += "".join(f"<p>{escape(line)}</p>" for line in _closing_lines(report))
    # The classes keep MathJax from typesetting a name that holds dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="font-size:13px;line-height:1.5">'
        f"<div><b>audit of</b> <samp>{escape(report.optimizer)}</samp></div>"
        f"<div>{escape(report.totals)}</div>"
        '<div style="overflow-x:auto">'
        '<table style="border-collapse:collapse;margin:8px 0;color:inherit;font-size:inherit">'
        f"<thead>{row('th', header)}</thead><tbody>{''.join(row('td', r) for r in body)}</tbody>"
        f"</table></div>{findings}</div>"
    )


def _finding_html(finding: Finding) -> str:
    rows = message("", finding.leaves, limit=_MAX_FINDING_ROWS).lstrip("\n")
    return (
        f'<div style="{_FINDING};white-space:pre-wrap">'
        f"<div><b>{escape(finding.kind)}</b> {escape(finding.summary)}</div>"
        f"<div><samp>{escape(rows)}</samp></div>"
        f"<div><b>Remedy:</b> {escape(finding.remedy)}</div></div>"
    )


def _table(leaves: Sequence[Leaf]) -> list[list[str]]:
    measured = {
        name: field
        for name, field in _SHARES.items()
        if any(getattr(leaf, field) is not None for leaf in leaves)
    }
    table = [["leaves", "count", "weights", *_TEXT_COLUMNS[1:], "B/weight", *measured]]
    for group in _groups(leaves):
        first, size = group[0], sum(leaf.size for leaf in group)
        state = collections.Counter(first.state_dtypes)
        table.append(
            [
                _label(group),
                f"{len(group):,}",
                f"{size:,}",
                first.dtype,
                first.grad_dtype or "frozen",
                first.update_dtype or "-",
                ", ".join(f"{count} x {dtype}" for dtype, count in state.items()) or "-",
                f"{sum(leaf.state_bytes for leaf in group) / max(size, 1):.2f}",
                *(_pooled(group, field) for field in measured.values()),
            ]
        )
    return table


def _pooled(group: Sequence[Leaf], field: str) -> str:
    known = [leaf for leaf in group if getattr(leaf, field) is not None]
    size = sum(leaf.size for leaf in known)
    return f"{sum(getattr(leaf, field) * leaf.size for leaf in known) / size:.1%}" if size else "-"


def _pattern(leaf: Leaf) -> str:
    return re.sub(r"\d+", "*", leaf.path)


def _groups(leaves: Sequence[Leaf]) -> list[list[Leaf]]:
    """The finest grouping that stays short. Leaves in one group have the same dtypes."""
    groups: dict[Hashable, list[Leaf]] = {}
    namings: tuple[Callable[[Leaf], str], ...] = (lambda leaf: leaf.path, _pattern, lambda _: "")
    for name in namings:
        groups = collections.defaultdict(list)
        for leaf in leaves:
            dtypes = (leaf.dtype, leaf.grad_dtype, leaf.update_dtype, leaf.state_dtypes)
            groups[name(leaf), dtypes].append(leaf)
        if len(groups) <= _MAX_GROUPS:
            break
    return list(groups.values())


def _label(group: Sequence[Leaf]) -> str:
    if len(group) == 1:
        return group[0].path
    patterns = set(map(_pattern, group))
    return patterns.pop() if len(patterns) == 1 else f"{group[0].path}, ..."
