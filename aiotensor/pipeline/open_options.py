"""The options of a call that opens a checkpoint, and the checks that they ask of its manifest."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

from aiotensor.core.checks import check_flags
from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format.manifest import Manifest
from aiotensor.pipeline.keys import Keys, Trust

UNTRUSTED = "not from a trusted signer"

Verify: TypeAlias = bool | Literal["required"]


@dataclass(frozen=True)
class OpenOptions:
    """The caller's options for opening a checkpoint. docs/api.md describes each of them."""

    root: str | None
    verify: Verify
    expect: str | None
    key: Keys = field(repr=False)
    format: str | None
    u16_as_bfloat16: bool
    trust: Trust = field(default=None, repr=False)  # it may be a private key, by mistake
    allows_plaintext: bool = False
    """True for a call whose keys may be meant for its other checkpoint."""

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
        if self.signers and not self.verify:
            raise ValueError("trust cannot be honoured with verify=False")

    @cached_property
    def signers(self) -> frozenset[str]:
        """The fingerprints of the keys in `trust`."""
        if self.trust is None:
            return frozenset()
        from aiotensor.format.native import signature  # importing cryptography is slow

        return signature.trusted_fingerprints(self.trust)

    def check_trust(self, manifest: Manifest) -> None:
        """Raise `IntegrityError` unless the manifest satisfies `verify`, `expect`, `trust`."""
        if self.verify == "required" and manifest.unverifiable:
            raise IntegrityError(f"cannot be verified: {manifest.unverifiable}")
        if self.expect and manifest.digest != self.expect:
            # The digest of an encrypted file is a secret, so the message leaves it out.
            found = "another" if manifest.is_encrypted else manifest.digest or "none"
            raise IntegrityError(f"not the content expected: its digest is {found}")
        if self.signers and manifest.signer not in self.signers:
            found = f"is signed by {manifest.signer}" if manifest.signer else "is not signed"
            raise IntegrityError(f"{UNTRUSTED}: it {found}")
        self.check_tamper_proof(manifest)

    def check_tamper_proof(self, manifest: Manifest) -> None:
        """With `expect` or `trust`, raise unless the digest of this file covers its data."""
        if (self.expect or self.signers) and not manifest.is_tamper_proof:
            option = "expect" if self.expect else "trust"
            raise IntegrityError(f"{option} needs a file that was saved with checksum='blake3'")

    @contextmanager
    def checking_expected(self) -> Iterator[None]:
        """With `expect` or `trust`, report a file that cannot be parsed as the wrong content."""
        try:
            yield
        except FormatError as error:
            if self.expect or self.signers:
                raise IntegrityError(f"not the content expected: {error.args[0]}") from error
            raise
