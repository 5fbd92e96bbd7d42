"""Reading and writing a model in Hugging Face's layout, one leaf at a time."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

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
    "additional_chat_templates/*",
    "generation_config.json",
]
_SHARD_BYTES = 10**9
_LFS_POINTER = b"version https://git-lfs"


class Tensor(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray[Any, Any]:
        # Opened for each tensor, since all that is read stays mapped until it is closed.
        with safetensors.safe_open(self.file, "numpy") as opened:
            return opened.get_tensor(self.key)


@dataclasses.dataclass(frozen=True)
class Model:
    folder: Path
    family: Any  # The module that computes it.
    config: Any
    tokenizer: Tokenizer
    tensors: dict[str, Tensor]

    def weights(self, dtype: Any = None, sharding_of: Callable[..., Any] | None = None) -> Any:
        """By default, in the dtype of the files. `sharding_of` takes a leaf's path and array."""

        def leaf(path: Any, shape: tuple[int, ...]) -> jax.Array:
            parts = [self.tensors[name].read() for name in self.names(path)]
            array = np.stack(parts, dtype=dtype).reshape(shape)
            return jax.device_put(
                array, sharding_of and sharding_of(path, array)
            ).block_until_ready()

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
        for file in sorted(files | {tensor.file for tensor in self.tensors.values()}):
            with file.open("rb") as opened:
                whole.update(hashlib.file_digest(opened, "sha256").digest())
        return whole.hexdigest()

    def export(self, leaves: Iterable[tuple[Any, jax.Array]], target: Path) -> None:
        """Writes float32 `leaves`, each with its path, beside this model's other files."""
        target.mkdir()
        for file in (file for pattern in _CARRIED_OVER for file in self.folder.glob(pattern)):
            if file.is_file():
                copy = target / file.relative_to(self.folder)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
        settings = json.loads((self.folder / "config.json").read_text("utf-8"))
        settings |= {"dtype": "float32", "torch_dtype": "float32"}
        settings["tie_word_embeddings"] = self.config.tie_word_embeddings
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
                shard[name] = np.ascontiguousarray(part)  # safetensors ignores strides.
        if not files:
            return write(_WEIGHTS)
        write(f"model-{len(set(files.values())) + 1:05}.safetensors")
        (target / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}), "utf-8")


def open_model(name: str, *, trust_tying: bool = False) -> Model:
    """Checks everything but the weights' values. A problem exits with one line.

    A stored head that differs from the table is kept, as in transformers, even if `config.json`
    ties the two. `trust_tying` is for resuming a run that has dropped it.
    """
    try:
        family, config = _read_config(_fetched(name, ["config.json"]))
        folder = _fetched(name, ["config.json", "model*.safetensors", _INDEX, *_CARRIED_OVER])
        tokenizer = Tokenizer.from_str(_downloaded(folder / "tokenizer.json").read_text("utf-8"))
        stored = _stored_tensors(folder)
        if config.tie_word_embeddings and family.HEAD in stored:
            table, head = stored.setdefault(family.TABLE, stored[family.HEAD]), stored[family.HEAD]
            if not (trust_tying or np.array_equal(table.read(), head.read(), equal_nan=True)):
                config = config._replace(tie_word_embeddings=False)
        model = Model(folder, family, config, tokenizer, {})
        model.tensors.update(_needed_tensors(model, stored))
    except Exception as error:  # Each of these libraries has errors of its own.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise SystemExit(f"Cannot load {name} as a GPT-2 or Llama model: {reason:.220}") from error
    return model


def _fetched(name: str, patterns: list[str]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))


def _downloaded(file: Path) -> Path:
    """A clone without Git LFS has a few lines of text in the place of each large file."""
    with file.open("rb") as opened:
        if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{file.name} is only a Git LFS pointer. Run `git lfs pull` beside it")
    return file


def _read_config(folder: Path) -> tuple[Any, Any]:
    settings = json.loads((folder / "config.json").read_text("utf-8"))
    if (kind := settings.get("model_type", "gpt2")) not in _FAMILIES:
        raise ValueError(f"its model_type is {kind!r}")
    family = _FAMILIES[kind]
    settings = family.normalised(settings)
    for key, values in family.ARCHITECTURE.items():
        if settings.get(key, values[0]) not in values:
            allowed = " or ".join(map(repr, values))
            raise ValueError(f"its {key} must be {allowed}, and is {settings[key]!r}")
    fields = {key: settings[key] for key in family.Config._fields if key in settings}
    return family, family.Config(**fields)


def _stored_tensors(folder: Path) -> dict[str, Tensor]:
    files = {_WEIGHTS}
    if not (folder / _WEIGHTS).exists() and (folder / _INDEX).exists():
        files = set(json.loads((folder / _INDEX).read_text("utf-8"))["weight_map"].values())
    stored = {}
    for file in files:
        with safetensors.safe_open(_downloaded(folder / file), "numpy") as opened:
            for key in opened.keys():  # noqa: SIM118
                stored[key] = Tensor(folder / file, key, tuple(opened.get_slice(key).get_shape()))
                stored[f"transformer.{key}"] = stored[key]  # Older GPT-2 files have no prefix.
    return stored


def _needed_tensors(model: Model, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = {}
    for path, shape in jax.tree.leaves_with_path(model.family.shapes(model.config), _is_shape):
        wanted = shape[1:] if len(path) > 1 else shape
        for name in model.names(path):
            if name not in stored:
                raise ValueError(f"its files have no {name}")
            tensors[name] = stored[name]
            if (found := stored[name].shape) != wanted:
                raise ValueError(f"{name} has shape {found}, and config.json says {wanted}")
    known = {tensor.key for tensor in tensors.values()} | {model.family.HEAD}
    for key in sorted({tensor.key for tensor in stored.values()} - known):
        if not key.endswith(model.family.UNUSED):
            raise ValueError(f"its files have {key}, which this example does not compute with")
    return tensors


def _is_shape(node: Any) -> bool:
    return isinstance(node, tuple)
