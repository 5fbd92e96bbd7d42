"""Runs benchmarks, prints their tables and, on request, writes them into the manual."""

import argparse
from pathlib import Path

from benchmarks import (
    attention,
    equal_memory,
    finetuning,
    half_precision,
    headlines,
    pages,
    real_batches,
    real_gradients,
    recipes,
    scaling,
    sparse,
    steps,
    training,
)


def main() -> None:
    tables = {
        "steps": lambda: steps.run(arguments.write),
        "long-rows": real_batches.long_rows,
        "attention": attention.on_a_cpu,
        "equal-memory": equal_memory.on_a_cpu,
        "held": recipes.held_by_optimizer,
        "real-gradients": real_gradients.run,
        "training": training.run,
        "micro-batches": training.micro_batches,
        "sparse": sparse.run,
        "compilation": scaling.compilation,
        "checks": scaling.checks,
        "recipes": recipes.run,
        "hard-gradients": recipes.hard_gradients,
        "accuracy": lambda: half_precision.accuracy(arguments.data),
        "finetuning": lambda: finetuning.run(arguments.write),
        "smol-1.7b": finetuning.largest,
        "memory": headlines.memory,
        "comparison": headlines.comparison,
        "speed": headlines.speed,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(tables)}; all by default")
    parser.add_argument("--write", action="store_true", help="update the pages under docs/")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="the Fashion-MNIST files (default: where Debian's dataset-fashion-mnist puts them)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(tables):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    for name in arguments.names or tables:
        if name == "accuracy" and not arguments.data.is_dir():
            print(f"Skipping accuracy: {arguments.data} does not exist. See --data.\n")
            continue
        text = tables[name]()
        print(f"## {name}\n\n{text}\n", flush=True)
        if arguments.write:
            pages.publish(name, text)


if __name__ == "__main__":
    main()
