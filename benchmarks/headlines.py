"""The README's figures, read from the manual's tables."""

from benchmarks import flash_peer, pages


def _span(cells: list[str]) -> str:
    values = [float(cell.rstrip("x").replace(",", "")) for cell in cells]
    low, high = (
        f"{x:,.0f}" if x >= 100 else f"{x:.2f}" if x < 1 else f"{x:.1f}"
        for x in (min(values), max(values))
    )
    return low if low == high else f"{low} to {high}"


def _column(table: str, column: str, **equal: str) -> list[str]:
    return [
        row[column] for row in pages.read(table) if all(row[key] == equal[key] for key in equal)
    ]


def memory() -> str:
    tables = {"H100, 6.7B weights": "h100-peaks", "CPU, 1.3B weights": "peaks-newest"}
    steps = ["Int8 residual, `layerwise_step`", "Int8 residual, ordinary step", "Float32 Optax"]
    rows = [
        [label, *(f"{float(_column(table, 'Peak, B/weight', Step=step)[0]):.1f}" for step in steps)]
        for label, table in tables.items()
    ]
    return pages.table(
        ["Peak, bytes a weight", "`layerwise_step`", "Ordinary step", "Float32 Optax"], rows
    )


def comparison() -> str:
    names = ["8-bit state, int8 residual", "Optax, float32", flash_peer.NAME]
    labels = {
        "Parameters plus state, B/weight": "Held, B/weight",
        "Held-out loss of a small transformer": "Held-out loss",
    }
    rows = [
        [label, *("".join(_column("recipes", key, Recipe=name)) or "-" for name in names)]
        for label, key in labels.items()
    ]
    for label, key in (
        ("Error of Adam's updates on hard gradients", "Error"),
        ("The median weight's error", "Median weight's"),
    ):
        ours, peer = (
            _column("hard-gradients", key, Optimizer=name)
            for name in ("Adam", f"Adam in {flash_peer.NAME}")
        )
        rows.append([label, _span(ours), "-", _span(peer) if peer else "-"])
    return pages.table(["AdamW", "optx_safe", "Optax, float32", flash_peer.NAME], rows)


def speed() -> str:
    def large(step: str) -> list[str]:
        return [row[step] for row in pages.read("steps") if float(row["Weights"].rstrip("M")) >= 10]

    def whole(name: str) -> str:
        return _span(_column("training", name))

    rows = [
        ["Adadelta", _span(large("Adadelta")), whole("Adadelta")],
        [
            "Accumulated Adadelta, against `MultiSteps`",
            _span(large("Accumulated Adadelta")),
            whole("Accumulated Adadelta"),
        ],
        ["Momentum SGD", _span(large("Momentum SGD")), whole("Momentum SGD")],
        [
            "256 rows of a 1M x 64 table, against a dense step",
            _span(_column("sparse", "Speed-up")),
            "-",
        ],
    ]
    return pages.table(
        ["Times as fast as Optax", "Update alone, from 10M weights", "Whole training step"], rows
    )
