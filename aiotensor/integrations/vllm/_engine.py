"""`engine_args` and `register`, which prepare vLLM to start from a checkpoint."""

import atexit
import hashlib
import importlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from aiotensor import IntegrityError, NotFoundError
from aiotensor.core.errors import error_context
from aiotensor.integrations.vllm._settings import PathLike, Settings
from aiotensor.integrations.vllm._versions import CONFIG, version_at_open


def register() -> None:
    """Add `load_format="aiotensor"` to vLLM. Calling this again does nothing.

    vLLM calls this function in each of its processes, through the entry point `aiotensor`.

    Raises:
        ImportError: vLLM is not installed.
    """
    _require_vllm()
    importlib.import_module("aiotensor.integrations.vllm._loader")


def _require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ImportError("vLLM is not installed; install aiotensor[vllm]")


def engine_args(
    url: PathLike | None = None,
    *,
    url_env: str | None = None,
    key_file: PathLike | None = None,
    key_env: str | None = None,
    passphrase_file: PathLike | None = None,
    passphrase_env: str | None = None,
    trust_file: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    storage_options_file: PathLike | None = None,
    max_inflight_bytes: int | None = None,
    cache_dir: PathLike | None = None,
    expect: str | None = None,
    folder: PathLike | None = None,
    check_missing: bool = True,
) -> dict[str, Any]:
    """Return the keyword arguments with which `LLM` or `AsyncEngineArgs` loads a model.

    This call blocks while it copies the model's config and tokenizer to a local folder, where vLLM
    reads them. The workers then stream the weights from the store. If an .aiot file is replaced in
    between, they refuse it.

    vLLM logs the result, so it holds no secret. It names files and variables instead, and every
    worker must be able to read them.

    Args:
        url: An .aiot file with companion files, or a model folder, on any store. It must not have
            credentials or a query.
        url_env: Instead of `url`, the environment variable that holds it. Use this for a signed
            URL, or for one with a password.
        key_file: The file that holds the key, as `aiotensor keygen` writes it.
        key_env: The environment variable that holds the key, as 64 hexadecimal digits.
        passphrase_file: The file that holds the passphrase.
        passphrase_env: The environment variable that holds the passphrase.
        trust_file: The PEM file with the public keys of which one must have signed this
            checkpoint, and every update.
        storage_options: The settings of the store that are not secret, such as `endpoint_url`.
        storage_options_file: A JSON file with more settings of the store, which may be secret.
        max_inflight_bytes: Each worker's budget for the bytes on their way, as for
            `aiotensor.Client`. Updates use it too. The default is 256 MiB.
        cache_dir: A local folder in which each worker keeps what it reads, as for
            `aiotensor.Client`. An update by a delta then reads its bases' data from there.
        expect: The digest that the checkpoint must have. It is not part of the result.
        folder: Where to create the local folder. Its name then depends only on the files in it,
            and you remove it. By default it is a temporary folder, which is removed when this
            process exits. Only its owner can read it, and the files in it are not encrypted.
        check_missing: False lets the engine start although the checkpoint leaves some of the
            model's parameters unfilled.

    Returns:
        The arguments `model`, `load_format`, `model_loader_extra_config` and
        `worker_extension_cls`.

    Raises:
        ImportError: vLLM is not installed.
        NotFoundError: Nothing is stored at the URL, or the checkpoint has no config.json.
        WrongKeyError: None of the keys opens the checkpoint.
        IntegrityError: The checkpoint fails `trust_file` or `expect`, or the copy of its files
            that an earlier call left in `folder` has been changed.
        AiotensorError: The checkpoint cannot be opened for another reason, as in `aiotensor.open`.
        TypeError, ValueError: An argument is wrong, or would put a secret in vLLM's log.

    Example:
        llm = LLM(**engine_args("s3://bucket/model.aiot", key_file="model.key"), max_model_len=4096)
    """
    _require_vllm()
    settings = Settings.from_arguments(
        url=url,
        url_env=url_env,
        key_file=key_file,
        key_env=key_env,
        passphrase_file=passphrase_file,
        passphrase_env=passphrase_env,
        trust_file=trust_file,
        storage_options=storage_options,
        storage_options_file=storage_options_file,
        max_inflight_bytes=max_inflight_bytes,
        cache_dir=cache_dir,
        check_missing=check_missing,
    )
    settings.refuse_secrets()
    with error_context(settings.read_url()), settings.open(expect=expect) as checkpoint:
        if CONFIG not in checkpoint.files:
            raise NotFoundError(
                f"the checkpoint has no {CONFIG}, which vLLM needs; convert the whole model with "
                "files=True (--files on the command line), or save it with files="
            )
        # One open checkpoint gives both the files and the version, so they belong together.
        files = {name: checkpoint.read_file(name) for name in sorted(checkpoint.files)}
        settings = replace(settings, version=version_at_open(checkpoint))
    return {
        "model": str(_write_folder(files, Path(folder) if folder else _temporary_folder())),
        "load_format": "aiotensor",
        "model_loader_extra_config": settings.to_dict(),
        "worker_extension_cls": "aiotensor.integrations.vllm.WorkerExtension",
    }


def _temporary_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="aiotensor-vllm-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child inherits this handler
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def _write_folder(files: Mapping[str, bytes], parent: Path) -> Path:
    """Return a folder in `parent` that holds exactly `files`, and that is named after them.

    The folder appears in one step, so processes can share it, and two versions never mix in it.
    """
    hashes = [(name, hashlib.sha256(content).digest()) for name, content in files.items()]
    folder = parent.absolute() / hashlib.sha256(repr(hashes).encode()).hexdigest()[:32]
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        staged = Path(scratch, "model")
        staged.mkdir(mode=0o700)
        for name, content in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(content)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
            # The files have been verified, but a folder that was there already has not.
            if not _holds_exactly(folder, files):
                raise IntegrityError(
                    f"the files in {folder} are not those of the checkpoint; remove that folder"
                ) from None
    return folder


def _holds_exactly(folder: Path, files: Mapping[str, bytes]) -> bool:
    # `iterdir` raises for another user's folder, which `rglob` would take for an empty one.
    paths = [path for entry in folder.iterdir() for path in (entry, *entry.rglob("*"))]
    found = {path for path in paths if path.is_symlink() or not path.is_dir()}
    return found == {folder / name for name in files} and all(
        (folder / name).read_bytes() == content for name, content in files.items()
    )
