"""Validates the options of a save, and turns them into a format and its write settings."""

import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from aiotensor.core import urls
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import FormatError, LimitError, error_context
from aiotensor.core.sizes import Size, checked_size
from aiotensor.core.warnings import warn
from aiotensor.format import companions, limits, registry, shards
from aiotensor.format.checksums import ALGORITHMS, BLAKE3
from aiotensor.format.encoding import IndexSigner, WriteSettings
from aiotensor.pipeline.keys import Keys, Sign, checked_keys
from aiotensor.pipeline.progress import Progress, check_progress
from aiotensor.pipeline.resources import Location

# Suffixes by which people and programs expect a format that aiotensor does not write.
_FOREIGN_SUFFIXES = (
    ".ckpt", ".distcp", ".engine", ".ggml", ".gguf", ".gz", ".h5", ".hdf5", ".joblib", ".json",
    ".keras", ".mat", ".mlmodel", ".msgpack", ".nemo", ".npy", ".npz", ".ort", ".parquet", ".pb",
    ".pdparams", ".pickle", ".pkl", ".pt2", ".pte", ".safetensor", ".sft", ".tar", ".tflite",
    ".zip", ".zst",
)  # fmt: skip


@dataclass
class SaveOptions:
    """The caller's options for writing a checkpoint. docs/api.md describes each of them.

    Validation adds two attributes. `keys` are the keys that will open the new checkpoint.
    `keys_for_pruning` are tried on the checkpoint that is being replaced, to find its shards.
    """

    metadata: Mapping[str, str] | None
    format: str | None
    key: Keys = field(repr=False)
    checksum: str
    max_shard_bytes: Size | None
    prune: bool
    overwrite: bool
    durable: bool
    progress: Progress
    files: Mapping[str, bytes] | None = field(default=None, repr=False)
    compress: bool = False
    sign: Sign = field(default=None, repr=False)
    base: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_flags(
            compress=self.compress, prune=self.prune, overwrite=self.overwrite, durable=self.durable
        )
        check_progress(self.progress)
        self._has_checked_suffix = False
        self.metadata = checked_metadata(self.metadata)
        self.files = checked_files(self.files)
        self.keys = self.keys_for_pruning = checked_keys(self.key)
        if len(self.keys) > limits.KEY_SLOTS:
            raise ValueError(f"a file has at most {limits.KEY_SLOTS} key slots")
        if self.checksum not in ALGORITHMS:
            raise ValueError(f"checksum must be one of {list(ALGORITHMS)}, not {self.checksum!r}")
        size = self.max_shard_bytes
        self._shard_nbytes = None if size is None else checked_size("max_shard_bytes", size)
        if self.base is not None:
            if not isinstance(self.base, str | os.PathLike):
                raise TypeError(f"base must be a URL or a path, not {type(self.base).__name__}")
            if size is not None:
                raise ValueError("a delta is one file, so base cannot go with max_shard_bytes")
        self._signer: IndexSigner | None = None
        if self.sign is not None:
            from aiotensor.format.native import signature  # importing cryptography is slow

            self._signer, self.checksum = signature.Signer.of(self.sign), BLAKE3.name

    def format_for(self, location: Location) -> registry.Format:
        """Choose the format. Raises `ValueError` if it or the store cannot honour an option."""
        location.store.check_writable(location.url)
        if self.prune and not location.store.can_delete:
            raise ValueError("prune needs a store that can delete")
        format = registry.for_writing(urls.path_of(location.url), self.format)
        requested = {
            "key": self.keys,
            "sign": self._signer,
            "compress": self.compress,
            "base": self.base is not None,
            "checksum": self.checksum != "xxh3",
            "max_shard_bytes": self.max_shard_bytes,
        }
        for option, value in requested.items():
            if value and option not in format.save_options:
                raise ValueError(f"the format {format.name} cannot honour {option}; .aiot can")
        if self.format is None and format is registry.NATIVE and not self._has_checked_suffix:
            self._has_checked_suffix = True  # a background save asks again after its call returned
            _warn_of_foreign_suffix(urls.path_of(location.url))
        return format

    async def settings_for(self, location: Location) -> WriteSettings:
        """Return the settings for one save, with a new file key and a new token for shard names."""
        with error_context(location.url):
            file_key = (
                await location.resources.keyring.file_key_for(self.keys) if self.keys else None
            )
        name = urls.name_of(location.url).removesuffix(shards.INDEX_SUFFIX)
        algorithm, token = ALGORITHMS[self.checksum], secrets.token_hex(6)
        metadata, files = self.metadata or {}, self.files or {}
        return WriteSettings(
            name,
            metadata,
            algorithm,
            file_key,
            self._shard_nbytes,
            token,
            files,
            self.compress,
            signer=self._signer,
        )


def _warn_of_foreign_suffix(path: str) -> None:
    if path.lower().endswith(_FOREIGN_SUFFIXES):
        suffixes = [known.suffixes[0] for known in registry.FORMATS.values() if known.output]
        warn(
            f"aiotensor does not write .{path.rpartition('.')[2]} files, so the file is in the "
            f"aiot format; end its name in one of {', '.join(suffixes)}, or pass format='aiot'"
        )


def checked_files(files: Mapping[str, bytes] | None) -> dict[str, bytes]:
    """Validate the `files` option, and return a copy that the caller cannot change."""
    if files is None:
        return {}
    if not isinstance(files, Mapping):
        raise TypeError(f"files must map names to bytes, but is a {type(files).__name__}")
    for name, content in files.items():
        if not isinstance(name, str):
            raise TypeError(f"a file's name must be a string, not {type(name).__name__}")
        if not isinstance(content, bytes | bytearray | memoryview):
            raise TypeError(
                f"the content of {name[:200]!r} must be bytes, not {type(content).__name__}; "
                "encode text, or use Path.read_bytes"
            )
    try:
        companions.check_names(files)
    except LimitError:
        raise
    except FormatError as error:
        raise ValueError(*error.args) from None
    companions.check_total(sum(memoryview(content).nbytes for content in files.values()))
    return {str.encode(name).decode(): bytes(content) for name, content in files.items()}


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """Validate the `metadata` option, and return a copy of it."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata must map strings to strings, but {key!r} does not")
        if re.search("[\ud800-\udfff]", f"{key}{value}"):
            raise ValueError(f"the metadata {key!r} has text that is not valid Unicode")
    # The round trip through UTF-8 turns subclasses into `str`.
    return {str.encode(key).decode(): str.encode(text).decode() for key, text in metadata.items()}
