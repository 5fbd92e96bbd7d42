"""What fine-tuning reads and writes. A problem that the user can mend exits with one line."""

import json
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gpt2
import huggingface_hub
import numpy as np
import safetensors.flax
import safetensors.numpy
from tokenizers import Tokenizer

_PREFIX = "transformer."
_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
# What `gpt2.py` computes. A configuration that leaves one of these out means the same.
_ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def read_text(path: Path | None) -> str:
    """By default, the language reference that comes with Python."""
    try:
        text = path.read_text("utf-8-sig") if path else "\n".join(dict.fromkeys(topics.values()))
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    if not text.strip():
        sys.exit(f"{path} is empty.")
    return text


def read_model(name: str) -> tuple[Path, gpt2.Config, Tokenizer, gpt2.Params]:
    try:
        folder = Path(name)
        if not folder.is_dir():
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
        settings = json.loads((folder / "config.json").read_text("utf-8"))
        for key, value in _ARCHITECTURE.items():
            if settings.get(key, value) != value:
                raise ValueError(f"its {key} is {settings[key]!r}, and must be {value!r}")
        config = gpt2.Config(
            **{key: settings[key] for key in gpt2.Config._fields if key in settings}
        )
        stored = safetensors.flax.load_file(folder / "model.safetensors")
        weights = {key.removeprefix(_PREFIX): value for key, value in stored.items()}
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        return folder, config, tokenizer, {key: weights[key] for key in gpt2.shapes(config)}
    except Exception as error:  # Each of these libraries has errors of its own.
        reason = " ".join(str(error).split())
        sys.exit(f"Cannot load {name} as a GPT-2 model: {type(error).__name__}: {reason:.200}")


def packed_rows(text: str, tokenizer: Tokenizer, length: int) -> np.ndarray[Any, Any]:
    """Padded rows of whole lines. Only a line that is too long for a row is cut."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    rows: list[list[int]] = [[]]
    for line in tokenizer.encode_batch(text.splitlines(keepends=True)):
        ids = line.ids
        for start in range(0, len(ids), length):
            if len(rows[-1]) + len(piece := ids[start : start + length]) > length:
                rows.append([])
            rows[-1] += piece
    return np.array([row + [gpt2.PADDING] * (length - len(row)) for row in rows if len(row) > 1])


def claim(out: Path, settings: dict[str, Any]) -> None:
    """Makes sure that `out` is new, or holds this very run."""
    record = out / "settings.json"
    if record.is_file():
        saved = json.loads(record.read_text("utf-8"))
        if changed := [key for key in settings if saved.get(key) != settings[key]]:
            sys.exit(
                f"{out} holds a run with another {' and '.join(changed)}. Choose another folder."
            )
    elif out.exists() and (out.is_file() or any(out.iterdir())):
        sys.exit(f"{out} holds other files. Choose another folder.")
    else:
        out.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(settings), "utf-8")


def export(weights: gpt2.Params, source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for file in source.glob("tokenizer*.json"):
        shutil.copyfile(file, target / file.name)
    settings = json.loads((source / "config.json").read_text("utf-8"))
    settings |= {"dtype": "float32", "torch_dtype": "float32"}
    (target / "config.json").write_text(json.dumps(settings, indent=2), "utf-8")
    named = {_PREFIX + key: np.asarray(value) for key, value in weights.items()}
    safetensors.numpy.save_file(named, target / "model.safetensors", {"format": "pt"})
