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
    def cells(row: dict[str, str], ours: str = "By default") -> list[str]:
        return [", ".join(row[key].split(", ")[:2]) for key in (ours, "Hand-tuned Optax")]

    name, compiled = "Model, rows x tokens", "Peak compiled, time estimated"
    rows = [[row[name], "One H100", compiled, *cells(row)] for row in pages.read("h100-batches")]
    rows = [
        row for row in rows if "81,920" not in row[0]
    ]  # It needs more than JAX's default share.
    on_eight = cells(pages.read("h100-meshes")[0], "`train_step`")
    rows.append(["Llama 3.1 8B with FSDP, 8 x 4,096", "Each of 8 H100s", compiled, *on_eight])
    rows += [[row[name], "Two CPU cores", "Run", *cells(row)] for row in pages.read("long-rows")]
    return pages.table([name, "On", "How", "`train_step`", "Hand-tuned Optax"], rows, 3)


def comparison() -> str:
    names = ["8-bit state, int8 residual", "Optax, float32", flash_peer.NAME]
    labels = {
        "Parameters plus state, bytes a weight": "Held, B/weight",
        "Held-out loss of a small transformer": "Held-out loss",
    }
    rows = [
        [label, *("".join(_column("recipes", key, Recipe=name)) or "-" for name in names)]
        for label, key in labels.items()
    ]
    streams = {
        "Error of the median weight's updates, if all gradients are of one size": "All of one size",
        "The same, if most gradients are rare and small": "Most are rare and 30x smaller",
    }
    for label, stream in streams.items():
        cells = []
        for name in ("Adam", f"Adam in {flash_peer.NAME}"):
            found = _column("hard-gradients", "Median weight's", Optimizer=name, Gradients=stream)
            cells.append(f"{float(found[0]):.0%}" if found else "-")
        rows.append([label, cells[0], "-", cells[1]])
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
