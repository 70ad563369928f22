"""The commands. A command has the name of its function, and the docstring is its help text."""

import importlib
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import msgspec

from aiotensor import sync
from aiotensor.api import display
from aiotensor.cli import keys
from aiotensor.core.errors import AlreadyExistsError, error_context, translate_os_errors
from aiotensor.core.sizes import format_size
from aiotensor.core.threads import available_cores
from aiotensor.core.urls import printable, without_secrets
from aiotensor.core.warnings import warn
from aiotensor.format.manifest import TensorInfo
from aiotensor.pipeline.keys import generate_key
from aiotensor.pipeline.save.commit import Receipt
from aiotensor.pipeline.selection import did_you_mean

_MAX_METADATA_CHARS = 200


def _access_options(arguments: Namespace) -> dict[str, Any]:
    """Return the keys and the storage options that open the command's URL."""
    return {"key": keys.read_keys(arguments), "storage_options": dict(arguments.option)}


def inspect(arguments: Namespace) -> None:
    """List a checkpoint's tensors, plain values and companion files, from its index alone."""
    with sync.open(arguments.url, root=arguments.root, **_access_options(arguments)) as checkpoint:
        metadata, types = checkpoint.metadata, checkpoint.metadata_types
        files = _files_of(checkpoint)
        values, omitted = display.summarize_values(checkpoint._inner._session.catalog.tree)
        summary = {
            "format": checkpoint.format,
            "digest": checkpoint.digest,
            "signer": checkpoint.signer,
            "bases": checkpoint.bases,
            "count": len(checkpoint.tensors),
            "nbytes": sum(info.nbytes for info in checkpoint.tensors.values()),
            "metadata": metadata,
        }
    if arguments.json:
        if types:
            # NaN and the infinities stay text, because JSON has no numbers for them.
            typed = {key: json.loads(metadata[key], parse_constant=str) for key in types}
            summary |= {"metadata": metadata | typed, "metadata_types": types}
        summary |= {"values": values, "values_omitted": omitted}
        tensors = {name: _fields_of(info) for name, info in checkpoint.tensors.items()}
        print(json.dumps(summary | {"files": files, "tensors": tensors}, indent=2))
    else:
        _print_table(checkpoint.tensors)
        _print_summary(summary, types)
        _print_values(values, omitted)
        for name, nbytes in files.items():
            print(printable(f"file {name}: {format_size(nbytes)}"))


def _files_of(checkpoint: sync.Checkpoint) -> dict[str, int]:
    try:
        return checkpoint.files
    except Exception as error:  # the tensors can be listed, whatever became of the search
        warn(f"the companion files are not shown: {error}")
        return {}


def _fields_of(info: TensorInfo) -> dict[str, Any]:
    """Return the fields of `info` that have a value."""
    fields = msgspec.structs.asdict(info)
    return {name: value for name, value in fields.items() if value is not None}


def _print_summary(summary: dict[str, Any], types: Mapping[str, str]) -> None:
    nbytes = summary["nbytes"]
    print(f"\n{summary['count']:,} tensors, {format_size(nbytes)} ({nbytes:,} bytes)")
    lines = {"format": summary["format"], "digest": summary["digest"]}
    lines |= {"signer": summary["signer"], "delta of": ", ".join(summary["bases"]) or None}
    for key, text in summary["metadata"].items():
        lines[f"metadata {key} ({types[key]})" if key in types else f"metadata {key}"] = text
    for label, text in lines.items():
        if text is not None:
            ellipsis = "..." if len(text) > _MAX_METADATA_CHARS else ""
            print(printable(f"{label}: {text[:_MAX_METADATA_CHARS]}{ellipsis}"))


def _print_table(infos: Mapping[str, TensorInfo]) -> None:
    rows = [display.tensor_row(name, info) for name, info in infos.items()]
    for line in display.aligned([display.COLUMNS, *rows]):
        print(line)


def _print_values(values: Mapping[str, Any], omitted: int) -> None:
    for name, value in values.items():
        label = f"value {name}" if name else "value"
        print(printable(f"{label}: {json.dumps(value, ensure_ascii=False)}"))
    if omitted:
        print(f"... and {omitted:,} more values; --root shows those of one subtree")


def verify(arguments: Namespace) -> None:
    """Check every tensor and companion file against the checksums."""
    report = sync.verify(
        arguments.url,
        root=arguments.root,
        select=arguments.select,
        expect=arguments.expect,
        trust=keys.read_trust(arguments),
        verify="required" if arguments.required else True,
        progress=sys.stderr.isatty(),
        **_access_options(arguments),
    )
    unchecked = f"; {len(report.unchecked):,} have no checksums" if report.unchecked else ""
    files = f" and {len(report.files):,} files" if report.files else ""
    print(f"{len(report.checked):,} tensors{files} verified{unchecked}")
    if report.signer:
        caveat = "" if arguments.trust_file else "; pass --trust-file to accept only your own keys"
        print(f"signed by {report.signer}{caveat}")


def convert(arguments: Namespace) -> None:
    """Copy a checkpoint to another format or store."""
    key, new_key = keys.read_keys(arguments), keys.read_keys(arguments, "new_")
    has_both = new_key and arguments.decrypt
    has_neither = not new_key and not arguments.decrypt
    if has_both or (key and has_neither):
        raise ValueError("give either new keys for the destination, or --decrypt")
    replaces_metadata = arguments.metadata or arguments.no_metadata
    renamer = _Renamer(dict(arguments.rename or ()), arguments.strip_prefix or "")
    receipt = sync.convert(
        arguments.source,
        arguments.destination,
        root=arguments.root,
        select=arguments.select,
        expect=arguments.expect,
        trust=keys.read_trust(arguments),
        flat=arguments.flat,
        rename=renamer if arguments.rename or arguments.strip_prefix else None,
        dtype=arguments.dtype,
        u16_as_bfloat16=arguments.u16_as_bfloat16,
        verify=not arguments.no_verify,
        key=key,
        new_key=new_key,
        files=arguments.files,
        format=arguments.format,
        metadata=dict(arguments.metadata or ()) if replaces_metadata else None,
        checksum=arguments.checksum,
        max_shard_bytes=arguments.max_shard_bytes,
        compress=arguments.compress,
        sign=keys.read_signing_key(arguments),
        prune=arguments.prune,
        overwrite=not arguments.no_overwrite,
        progress=sys.stderr.isatty(),
        source_options=dict(arguments.source_option),
        destination_options=dict(arguments.destination_option),
    )
    renamer.warn_of_unused_flags()
    _print_receipt(receipt)


class _Renamer:
    """Combines `--rename` and `--strip-prefix`. For any one name, `--rename` takes precedence."""

    def __init__(self, new_names: dict[str, str], prefix: str) -> None:
        self._new_names = new_names
        self._prefix = prefix
        self._seen: dict[str, None] = {}

    def __call__(self, name: str) -> str:
        self._seen[name] = None
        return self._new_names.get(name, name.removeprefix(self._prefix))

    def warn_of_unused_flags(self) -> None:
        for old in self._new_names:
            if old not in self._seen:
                hint = did_you_mean(old, self._seen) or "; it takes a tensor's whole name"
                warn(f"--rename {old!r} matches no tensor{hint}")
        if self._prefix and not any(name.startswith(self._prefix) for name in self._seen):
            warn(f"--strip-prefix {self._prefix!r} matches no tensor")


def _print_receipt(receipt: Receipt) -> None:
    digest = f", {receipt.digest}" if receipt.digest else ""
    print(f"{receipt.url}: {format_size(receipt.nbytes)}{digest}")


def unpack(arguments: Namespace) -> None:
    """Write the config, the tokenizer and other companion files to a local folder."""
    names = sync.unpack(
        arguments.url,
        arguments.folder,
        overwrite=not arguments.no_overwrite,
        expect=arguments.expect,
        trust=keys.read_trust(arguments),
        **_access_options(arguments),
    )
    for name in names:
        print(printable(os.path.join(arguments.folder, name)))


def ls(arguments: Namespace) -> None:
    """List the checkpoints in a folder, without their shards."""
    for url in sync.list_checkpoints(arguments.folder, storage_options=dict(arguments.option)):
        print(printable(without_secrets(url)))


def rm(arguments: Namespace) -> None:
    """Delete checkpoints with their shards."""
    access = _access_options(arguments)
    with sync.Client() as client:
        for url in (arguments.url, *arguments.more_urls):
            sync.delete(url, missing_ok=arguments.missing_ok, client=client, **access)


def diff(arguments: Namespace) -> None:
    """Name the tensors and values that differ between two checkpoints."""
    urls = arguments.url, arguments.other_url
    names = asdict(sync.diff(*urls, root=arguments.root, **_access_options(arguments)))
    if arguments.json:
        print(json.dumps(names, indent=2))
        return
    for kind in ("changed", "added", "removed"):
        for name in names[kind]:
            print(f"{kind:<8}{printable(name)}")
    print(", ".join(f"{len(listed):,} {kind}" for kind, listed in names.items()))


def rekey(arguments: Namespace) -> None:
    """Replace the keys that open an encrypted file."""
    new_key, progress = keys.read_keys(arguments, "new_"), sys.stderr.isatty()
    _print_receipt(
        sync.rekey(arguments.url, new_key=new_key, progress=progress, **_access_options(arguments))
    )


def keygen(arguments: Namespace) -> None:
    """Generate a key for encrypting, or a pair for signing. An existing file is never replaced."""
    if arguments.sign:
        from aiotensor.format.native import signature  # importing cryptography is slow

        if arguments.path is None:
            raise ValueError("--sign needs a path for the private key")
        private, public, fingerprint = signature.new_key_pair()
        _create_file(arguments.path, private, 0o600)
        try:
            _create_file(f"{arguments.path}.pub", public, 0o666)
        except BaseException:
            os.unlink(arguments.path)  # it would not match an older public key
            raise
        print(printable(f"{arguments.path}.pub: {fingerprint}"))
    elif arguments.path is None:
        print(generate_key().hex())
    else:
        _create_file(arguments.path, f"{generate_key().hex()}\n".encode(), 0o600)


def _create_file(path: str, content: bytes, mode: int) -> None:
    with error_context(path), translate_os_errors():
        if os.path.lexists(path):  # the usual message would advise an option that keygen lacks
            raise AlreadyExistsError("already exists, and keygen never replaces a file")
        with open(path, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def bench(arguments: Namespace) -> None:
    """Read a checkpoint, and report the throughput and the stage that limits it."""
    importlib.import_module("aiotensor.tensors.request")  # so that importing torch is not timed
    with sync.Client() as client:
        start = time.perf_counter()
        access = _access_options(arguments)
        with sync.open(arguments.url, files=False, client=client, **access) as checkpoint:
            open_seconds = time.perf_counter() - start
            for _ in checkpoint.stream(device=arguments.device, progress=sys.stderr.isatty()):
                pass
        seconds = time.perf_counter() - start
    stats, cores = client.stats, available_cores()
    throughput = format_size(stats.bytes_read / seconds)
    print(f"{format_size(stats.bytes_read)} in {seconds:.2f} s: {throughput}/s")
    print(f"{stats.requests:,} requests, {stats.retries:,} retries")
    # The computing stages are spread over the cores. Whatever time is left counts as fetching.
    stages = ("decrypt", "decode", "verify", "materialize")
    computing = {stage: stats.seconds[stage] / cores for stage in stages}
    fetch_seconds = max(0, seconds - open_seconds - sum(computing.values()))
    by_stage = {"open": open_seconds, "fetch": fetch_seconds, **computing}
    for stage, stage_seconds in by_stage.items():
        print(f"{stage:<12}{stage_seconds / seconds:>5.0%}")
    print(f"limited by: {max(by_stage, key=by_stage.__getitem__)}")
