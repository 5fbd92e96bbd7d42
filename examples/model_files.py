"""Reading and writing a model in Hugging Face's layout, one leaf at a time."""

import dataclasses
import hashlib
import json
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gpt2
import huggingface_hub
import jax
import jax.numpy as jnp
import llama
import numpy as np
import safetensors
import safetensors.numpy
from tokenizers import Tokenizer

_FAMILIES = {"gpt2": gpt2, "llama": llama}
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_CARRIED_OVER = [
    "tokenizer*",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "generation_config.json",
]
_SHARD_BYTES = 10**9


@dataclasses.dataclass(frozen=True)
class Model:
    folder: Path
    family: Any  # The module that computes it.
    config: Any
    tokenizer: Tokenizer
    tensors: dict[str, tuple[Path, str]]  # The file of each, and its name there.

    def weights(self, dtype: Any = None) -> Any:
        """By default, in the dtype of the files."""

        def read(name: str) -> Any:
            file, key = self.tensors[name]
            # Opened for each tensor, since all that is read stays mapped until it is closed.
            with safetensors.safe_open(file, "numpy") as opened:
                return opened.get_tensor(key)

        def leaf(path: Any, shape: tuple[int, ...]) -> jax.Array:
            parts = [*map(read, self.names(path))]
            return jnp.asarray(np.stack(parts, dtype=dtype).reshape(shape)).block_until_ready()

        return jax.tree.map_with_path(leaf, self.family.shapes(self.config), is_leaf=_is_shape)

    def abstract_weights(self) -> Any:
        shapes = self.family.shapes(self.config)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x, jnp.float32), shapes, is_leaf=_is_shape
        )

    def names(self, path: Any) -> list[str]:
        return self.family.stored_names(tuple(key.key for key in path), self.config)

    def digest(self) -> str:
        files = {self.folder / "config.json", self.folder / "tokenizer.json"}
        whole = hashlib.sha256()
        for file in sorted(files | {file for file, _ in self.tensors.values()}):
            with file.open("rb") as opened:
                whole.update(hashlib.file_digest(opened, "sha256").digest())
        return whole.hexdigest()

    def export(self, leaves: Iterable[tuple[Any, jax.Array]], target: Path) -> None:
        """Writes float32 `leaves`, each with its path, beside this model's other files."""
        target.mkdir()
        for file in (file for pattern in _CARRIED_OVER for file in self.folder.glob(pattern)):
            if file.is_file():
                shutil.copyfile(file, target / file.name)
        settings = json.loads((self.folder / "config.json").read_text("utf-8"))
        settings |= {"dtype": "float32", "torch_dtype": "float32"}
        (target / "config.json").write_text(json.dumps(settings, indent=2), "utf-8")

        files: dict[str, str] = {}
        shard: dict[str, Any] = {}

        def write(file: str) -> None:
            safetensors.numpy.save_file(shard, target / file, {"format": "pt"})
            files.update(dict.fromkeys(shard, file))
            shard.clear()

        for path, leaf in leaves:
            values = np.asarray(leaf)
            for name, part in zip(
                self.names(path), values if len(path) > 1 else [values], strict=True
            ):
                if sum(held.nbytes for held in shard.values()) > _SHARD_BYTES:
                    write(f"model-{len(set(files.values())) + 1:05}.safetensors")
                shard[name] = part
        if not files:
            return write(_WEIGHTS)
        write(f"model-{len(set(files.values())) + 1:05}.safetensors")
        (target / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}), "utf-8")


def open_model(name: str) -> Model:
    """Checks everything but the weights' values. A problem exits with one line."""
    try:
        folder = Path(name)
        if not folder.is_dir():
            wanted = ["config.json", "model*.safetensors", _INDEX, *_CARRIED_OVER]
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
        family, config = _read_config(folder)
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        model = Model(folder, family, config, tokenizer, {})
        model.tensors.update(_find_tensors(model))
    except Exception as error:  # Each of these libraries has errors of its own.
        reason = " ".join(str(error).split())
        sys.exit(
            f"Cannot load {name} as a GPT-2 or Llama model: {type(error).__name__}: {reason:.200}"
        )
    return model


def _read_config(folder: Path) -> tuple[Any, Any]:
    settings = json.loads((folder / "config.json").read_text("utf-8"))
    settings |= settings.get("rope_parameters") or {}
    if (kind := settings.get("model_type", "gpt2")) not in _FAMILIES:
        raise ValueError(f"its model_type is {kind!r}")
    family = _FAMILIES[kind]
    for key, value in family.ARCHITECTURE.items():
        if settings.get(key, value) != value:
            raise ValueError(f"its {key} must be {value!r}, and is {settings[key]!r}")
    return family, family.Config(
        **{key: settings[key] for key in family.Config._fields if key in settings}
    )


def _find_tensors(model: Model) -> dict[str, tuple[Path, str]]:
    files = {_WEIGHTS}
    if not (model.folder / _WEIGHTS).exists() and (model.folder / _INDEX).exists():
        files = set(json.loads((model.folder / _INDEX).read_text("utf-8"))["weight_map"].values())
    stored = {}
    for file in files:
        with safetensors.safe_open(model.folder / file, "numpy") as opened:
            for key in opened.keys():  # noqa: SIM118
                found = model.folder / file, key, tuple(opened.get_slice(key).get_shape())
                stored[key] = stored[f"transformer.{key}"] = (
                    found  # Older GPT-2 files have no prefix.
                )
    tensors = {}
    for path, shape in jax.tree.leaves_with_path(model.family.shapes(model.config), _is_shape):
        wanted = shape[1:] if len(path) > 1 else shape
        for name in model.names(path):
            file, key, found = stored[name]
            if found != wanted:
                raise ValueError(f"{key} has shape {found}, and config.json says {wanted}")
            tensors[name] = file, key
    return tensors


def _is_shape(node: Any) -> bool:
    return isinstance(node, tuple)
