"""The text and the folder of a run. A problem that the user can mend exits with one line."""

import json
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from gpt2 import PADDING
from long_texts import tokens_of
from tokenizers import Tokenizer

Rows = np.ndarray[Any, Any]
_RECORD, _UNFINISHED_RECORD = "settings.json", "settings.json.partial"


def read_text(path: Path | None) -> str:
    """By default, the language reference that comes with Python."""
    try:
        text = path.read_text("utf-8-sig") if path else "\n".join(dict.fromkeys(topics.values()))
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    if not text.strip():
        sys.exit(f"{path} is empty.")
    return text


def packed_rows(text: str, tokenizer: Tokenizer, length: int, by_line: bool = False) -> Rows:
    """The text's tokens in padded rows. `by_line` is for resuming a run that packed whole lines."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    rows = [np.zeros(0, np.int32)]
    for piece in text.splitlines(keepends=True) if by_line else [text]:
        ids = tokens_of(piece, tokenizer)
        for start in range(0, len(ids), length):
            if len(rows[-1]) + len(part := ids[start : start + length]) > length:
                rows.append(part)
            else:
                rows[-1] = np.concatenate([rows[-1], part])
    if not by_line and len(rows) > 1 and len(rows[-1]) == 1:  # Alone, it would not be predicted.
        rows[-2:] = rows[-2][:-1], np.concatenate([rows[-2][-1:], rows[-1]])
    rows = [row for row in rows if len(row) > 1]
    padded = np.full((len(rows), length), PADDING, np.int32)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def saved_settings(out: Path) -> dict[str, Any] | None:
    """Those of the run that `out` holds, if any."""
    if not (out / _RECORD).is_file():
        return None
    try:
        return dict(json.loads((out / _RECORD).read_text("utf-8")))
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"Cannot read {out / _RECORD}: {error}. Choose another folder.")


def claim(out: Path, settings: dict[str, Any]) -> None:
    """Makes sure that `out` is new, or holds this very run."""
    if (saved := saved_settings(out)) is not None:
        if changed := [key for key in settings if saved.get(key) != settings[key]]:
            sys.exit(
                f"{out} holds a run with another {' and '.join(changed)}. Choose another folder."
            )
        return
    try:
        if out.exists() and (
            out.is_file() or {x.name for x in out.iterdir()} - {_UNFINISHED_RECORD}
        ):
            sys.exit(f"{out} holds other files. Choose another folder.")
        out.mkdir(parents=True, exist_ok=True)
        (out / _UNFINISHED_RECORD).write_text(json.dumps(settings), "utf-8")
        (out / _UNFINISHED_RECORD).replace(out / _RECORD)
    except OSError as error:
        sys.exit(f"Cannot write to {out}: {error}")


def log(out: Path, entry: dict[str, float]) -> None:
    """JSON has no NaN, so what is not finite becomes null."""
    with (out / "log.jsonl").open("a") as file:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in entry.items()}), file=file)
