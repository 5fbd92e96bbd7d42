"""The README's figures, read from the manual's tables."""

from benchmarks import flash_peer, pages


def _span(cells: list[str]) -> str:
    values = [float(cell.rstrip("x").replace(",", "")) for cell in cells]
    low, high = (
        f"{x:,.0f}" if x >= 100 else f"{x:.2f}" if x < 0.5 else f"{x:.1f}"
        for x in (min(values), max(values))
    )
    return low if low == high else f"{low} to {high}"


def _column(table: str, column: str, **equal: str) -> list[str]:
    return [
        row[column] for row in pages.read(table) if all(row[key] == equal[key] for key in equal)
    ]


def comparison() -> str:
    recipes = {row["Recipe"]: row for row in pages.read("recipes")}
    shown = {
        "8-bit state, int8 residual": "Adam: error",
        "Optax, float32": None,
        flash_peer.NAME: f"Adam in {flash_peer.NAME}: error",
    }
    labels = {
        "Parameters plus state, B/weight": "Held, B/weight",
        "Peak with gradients, B/weight": "Peak, B/weight",
        "Optimizer step on a CPU, over float32's": "Time over float32's",
        "Held-out loss of a small transformer": "Held-out loss",
    }
    rows = [
        [label, *(recipes.get(name, {}).get(key, "-") for name in shown)]
        for label, key in labels.items()
    ]
    errors = pages.read("hard-gradients")
    spans = (
        _span([row[key] for row in errors]) if key in errors[0] else "-" for key in shown.values()
    )
    rows.append(["Error of Adam's updates on hard gradients", *spans])
    return pages.table(["AdamW", "optx_safe", "Optax, float32", flash_peer.NAME], rows)


def speed() -> str:
    def large(step: str) -> list[str]:
        return [
            row["Speed-up"]
            for row in pages.read("steps")
            if row["Step"] == step and float(row["Weights"].rstrip("M")) >= 10
        ]

    adadelta = _span(
        [
            *large("Adadelta"),
            *_column("adadelta", "Speed-up"),
            *_column("adadelta-newest", "Speed-up"),
        ]
    )

    def whole(name: str) -> str:
        return _span(_column("training", "Speed-up", Optimizer=name))

    rows = [
        ["Adadelta", adadelta, whole("Adadelta")],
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
