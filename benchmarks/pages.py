"""Writing measured tables into the manual."""

import datetime
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import jax

DOCS = Path(__file__).parent.parent / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    rule = ["---" if i < text_columns else "--:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, rule, *rows])


def versions(*packages: str) -> str:
    listed = ", ".join(f"{name} {version(name)}" for name in ("jax", "optax", *packages))
    return f"Python {platform.python_version()}, {listed}, on {datetime.date.today()}"


def machine(*packages: str) -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"*{device.device_kind}; {versions(*packages)}.*"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    name = model[1] if model else platform.processor()
    return f"*{name}, {os.cpu_count()} cores; {versions(*packages)}.*"


def _around(name: str) -> tuple[Path, str, str, str]:
    """The page with `<!-- name -->`, and its text before, between and after the markers."""
    start, end = f"<!-- {name} -->\n", "<!-- end -->"
    (page,) = (
        page
        for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]
        if start in page.read_text()
    )
    before, _, rest = page.read_text().partition(start)
    between, _, after = rest.partition(end)
    return page, before + start, between, end + after


def publish(name: str, text: str) -> None:
    page, before, _, after = _around(name)
    page.write_text(f"{before}{text}\n{after}")


def read(name: str) -> list[dict[str, str]]:
    """The rows of the first table between the markers."""
    header, _, *rows = (
        line[2:-2].split(" | ") for line in _around(name)[2].split("\n\n")[0].splitlines()
    )
    return [dict(zip(header, row, strict=True)) for row in rows]
