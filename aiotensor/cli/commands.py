"""The commands. Their docstrings are their help."""

import importlib
import json
import os
import sys
import time
from argparse import Namespace
from typing import Any

import msgspec

from aiotensor import sync
from aiotensor.cli import keys
from aiotensor.core.errors import error_context, translate_os_errors
from aiotensor.core.threads import available_cores
from aiotensor.core.urls import printable
from aiotensor.format.manifest import TensorInfo
from aiotensor.pipeline.keys import generate_key
from aiotensor.pipeline.save.commit import Receipt
from aiotensor.pipeline.selection import Rename

_WIDEST_COLUMN = 100
_METADATA_CHARS = 200


def _reaching(arguments: Namespace) -> dict[str, Any]:
    return {"key": keys.given(arguments), "storage_options": dict(arguments.option)}


def _human(nbytes: float) -> str:
    nbytes = float(f"{nbytes:.3g}")
    power = min(4, (len(str(int(nbytes))) - 1) // 3)
    return f"{nbytes / 1000**power:.3g} {' kMGT'[power].strip()}B"


def inspect(arguments: Namespace) -> None:
    """List the tensors of a checkpoint, reading only its index."""
    with sync.open(arguments.url, **_reaching(arguments)) as checkpoint:
        infos = checkpoint.tensors
        facts = {"format": checkpoint.format, "digest": checkpoint.digest}
        metadata, nbytes = checkpoint.metadata, sum(info.nbytes for info in infos.values())
    if arguments.json:
        tensors = {
            name: {
                key: value
                for key, value in msgspec.structs.asdict(info).items()
                if value is not None
            }
            for name, info in infos.items()
        }
        totals = {"count": len(infos), "nbytes": nbytes}
        return print(
            json.dumps(facts | totals | {"metadata": metadata, "tensors": tensors}, indent=2)
        )
    rows = [("name", "dtype", "shape", "size"), *(_row(*item) for item in infos.items())]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    for *cells, size in rows:
        print(*map(str.ljust, cells, widths), size.rjust(widths[-1]), sep="  ")
    print(f"\n{len(infos):,} tensors, {_human(nbytes)} ({nbytes:,} bytes)")
    for key, text in [*facts.items(), *((f"metadata {k}", v) for k, v in metadata.items())]:
        if text is not None:
            print(
                printable(f"{key}: {text[:_METADATA_CHARS]}{'...' * (len(text) > _METADATA_CHARS)}")
            )


def _row(name: str, info: TensorInfo) -> tuple[str, str, str, str]:
    dtype = f"{info.dtype} (raw {printable(info.raw_dtype)})" if info.raw_dtype else info.dtype
    return printable(name), dtype, str(list(info.shape)), _human(info.nbytes)


def verify(arguments: Namespace) -> None:
    """Check every tensor against the file's checksums."""
    report = sync.verify(
        arguments.url,
        root=arguments.root,
        select=arguments.select,
        expect=arguments.expect,
        verify="required" if arguments.required else True,
        progress=sys.stderr.isatty(),
        **_reaching(arguments),
    )
    unchecked = f"; {len(report.unchecked):,} have no checksums" if report.unchecked else ""
    print(f"{len(report.checked):,} tensors verified{unchecked}")


def convert(arguments: Namespace) -> None:
    """Copy a checkpoint to another format or store."""
    key, new_key = keys.given(arguments), keys.given(arguments, "new_")
    if bool(new_key) == arguments.decrypt and (key or new_key):
        raise ValueError("give either new keys for the destination, or --decrypt")
    replaces_metadata = arguments.metadata or arguments.no_metadata
    receipt = sync.convert(
        arguments.source,
        arguments.destination,
        root=arguments.root,
        select=arguments.select,
        expect=arguments.expect,
        flat=arguments.flat,
        rename=_rename(dict(arguments.rename or ()), arguments.strip_prefix or ""),
        dtype=arguments.dtype,
        u16_as_bfloat16=arguments.u16_as_bfloat16,
        verify=not arguments.no_verify,
        key=key,
        new_key=new_key,
        format=arguments.format,
        metadata=dict(arguments.metadata or ()) if replaces_metadata else None,
        checksum=arguments.checksum,
        max_shard_bytes=arguments.max_shard_bytes,
        prune=arguments.prune,
        overwrite=not arguments.no_overwrite,
        progress=sys.stderr.isatty(),
        source_options=dict(arguments.source_option),
        destination_options=dict(arguments.destination_option),
    )
    _print_receipt(receipt)


def _rename(names: dict[str, str], prefix: str) -> Rename:
    return (lambda name: names.get(name, name.removeprefix(prefix))) if names or prefix else None


def _print_receipt(receipt: Receipt) -> None:
    print(
        f"{receipt.url}: {_human(receipt.nbytes)}"
        + (f", {receipt.digest}" if receipt.digest else "")
    )


def rekey(arguments: Namespace) -> None:
    """Replace the keys that open an encrypted file."""
    new_key, progress = keys.given(arguments, "new_"), sys.stderr.isatty()
    _print_receipt(
        sync.rekey(arguments.url, new_key=new_key, progress=progress, **_reaching(arguments))
    )


def keygen(arguments: Namespace) -> None:
    """Make a key, as 64 hexadecimal digits. An existing file is never replaced."""
    if arguments.path is None:
        return print(generate_key().hex())
    with (
        error_context(arguments.path),
        translate_os_errors(),
        open(arguments.path, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file,
    ):
        print(generate_key().hex(), file=file, flush=True)
        os.fsync(file.fileno())


def bench(arguments: Namespace) -> None:
    """Read a checkpoint, and say how fast that was and which stage limits it."""
    importlib.import_module("aiotensor.tensors.request")  # so that importing torch is not timed
    with sync.Client() as client:
        start = time.perf_counter()
        with sync.open(arguments.url, client=client, **_reaching(arguments)) as checkpoint:
            opening = time.perf_counter() - start
            for _ in checkpoint.stream(device=arguments.device, progress=sys.stderr.isatty()):
                pass
        seconds = time.perf_counter() - start
    stats, cores = client.stats, available_cores()
    print(f"{_human(stats.bytes_read)} in {seconds:.2f} s: {_human(stats.bytes_read / seconds)}/s")
    print(f"{stats.requests:,} requests, {stats.retries:,} retries")
    # Computing is spread over the cores, and whatever time is left was spent getting bytes.
    shares = {s: stats.seconds[s] / cores for s in ("decrypt", "verify", "materialize")}
    shares = {"open": opening, "fetch": max(0, seconds - opening - sum(shares.values())), **shares}
    for stage, share in shares.items():
        print(f"{stage:<12}{share / seconds:>5.0%}")
    print(f"limited by: {max(shares, key=shares.__getitem__)}")
