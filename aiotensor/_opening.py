"""The options that say how to open a checkpoint, and whether to trust it."""

import logging
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from aiotensor._catalog import Catalog
from aiotensor._client import access
from aiotensor._errors import FormatError, IntegrityError, blaming
from aiotensor._keys import Keys, checked_keys
from aiotensor._options import URL, AnyClient, StorageOptions, Verify
from aiotensor._reading import Reading
from aiotensor._urls import redact
from aiotensor.drivers.options import check_flags
from aiotensor.format import registry, tree
from aiotensor.format.manifest import Manifest, TensorEntry, Tree
from aiotensor.pipeline.opening import open_checkpoint

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Opening:
    root: str | None
    verify: Verify
    expect: str | None
    key: Keys = field(repr=False)
    format: str | None
    u16_as_bfloat16: bool
    client: AnyClient
    storage_options: StorageOptions = field(repr=False)

    def __post_init__(self) -> None:
        check_flags(u16_as_bfloat16=self.u16_as_bfloat16)
        if not isinstance(self.verify, bool) and self.verify != "required":
            raise ValueError(f"verify must be True, False or 'required', not {self.verify!r}")
        if not isinstance(self.root, str | None):
            raise TypeError(f"root must be a string, not {type(self.root).__name__}")
        if self.expect is not None:
            if not isinstance(self.expect, str) or not re.fullmatch(
                "blake3:[0-9a-f]{64}", self.expect
            ):
                raise ValueError("expect must be a digest: 'blake3:' and 64 hexadecimal digits")
            if not self.verify:
                raise ValueError("expect cannot be honoured with verify=False")

    @asynccontextmanager
    async def open(self, url: URL) -> AsyncIterator[Reading]:
        keys = checked_keys(self.key)
        only = None if self.format is None else registry.named(self.format)
        async with AsyncExitStack() as stack:
            way = await stack.enter_async_context(access(url, self.client, self.storage_options))
            with blaming(way.url):
                try:
                    opened = await stack.enter_async_context(
                        open_checkpoint(way.store, way.url, way.resources, keys, only)
                    )
                except FormatError as error:
                    if self.expect:
                        raise IntegrityError(
                            f"not the content expected: {error.args[0]}"
                        ) from error
                    raise
                self._check_trust(opened.manifest)
            _log.debug("opened %s as %s", redact(opened.url), opened.manifest.format)
            catalog = await way.resources.workers.run(self._catalog, opened.manifest.tree)
            reading = Reading(opened, catalog, way.resources, bool(self.verify))
            yield await stack.enter_async_context(aclosing(reading))

    def _check_trust(self, manifest: Manifest) -> None:
        if self.verify == "required" and manifest.unverifiable:
            raise IntegrityError(f"cannot be verified: {manifest.unverifiable}")
        if self.expect and manifest.digest != self.expect:
            found = "another" if manifest.is_encrypted else manifest.digest or "none"
            raise IntegrityError(f"not the content expected: its digest is {found}")
        if self.expect and not manifest.is_tamper_proof:
            raise IntegrityError("expect needs a file that was saved with checksum='blake3'")

    def _catalog(self, structure: Tree) -> Catalog:
        if self.u16_as_bfloat16:
            structure = tree.replace_leaves(structure, TensorEntry, partial(_as_bfloat16, {}))
        return Catalog(structure, self.root)


def _as_bfloat16(seen: dict[TensorEntry, TensorEntry], _: str, entry: TensorEntry) -> TensorEntry:
    if entry.dtype != "uint16":
        return entry
    return seen.setdefault(entry, replace(entry, dtype="bfloat16"))
