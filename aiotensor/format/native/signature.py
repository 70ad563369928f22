"""Signs the digest of a native file, and checks that signature.

A signed file stores its index inside a wrapper, beside the signature and the signer's public key.
The digest is that of the inner index, so signing does not change it. The wrapper is encrypted like
any index, so it hides the signer, and `rekey` copies it unchanged.

Importing cryptography is slow, so import this module only for a file or an option that needs it.
"""

import codecs
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, utils

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format.native import layout

# No other protocol signs a message that starts with this, so a key can be shared with one.
_CONTEXT = b"aiotensor checkpoint signature 1\0"
_HASHES = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}
_PEM_START = b"-----BEGIN"
_KINDS = "an Ed25519 key, or an ECDSA key on P-256, P-384 or P-521"


@dataclass(frozen=True)
class Signer:
    """A private key. It implements `encoding.IndexSigner`."""

    key: ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey = field(repr=False)

    @classmethod
    def of(cls, option: object) -> "Signer":
        """Validate the `sign` option: a private key, or its PEM text."""
        key = _from_pem(option, "sign", lambda pem: serialization.load_pem_private_key(pem, None))
        is_private = isinstance(key, ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey)
        if not is_private or not _is_supported(key.public_key()):
            raise TypeError(f"sign must be a private key: {_KINDS}")
        return cls(key)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the key as PEM text, as DCP's `async_save` may send its writer to a process."""
        return Signer.of, (_private_pem(self.key),)

    def wrap(self, index: bytes, *, is_draft: bool = False) -> bytes:
        """Return the wrapper for `index`. A draft has the right size, and is not signed."""
        public_key, message = self.key.public_key(), _message(layout.digest_of(index))
        if is_draft:
            signature = bytes(2 * _scalar_nbytes(public_key))
        elif isinstance(self.key, ed25519.Ed25519PrivateKey):
            signature = self.key.sign(message)
        else:  # DER's length varies, and a file's size must be known before it is written
            scalars = utils.decode_dss_signature(self.key.sign(message, _ecdsa(public_key)))
            signature = b"".join(n.to_bytes(_scalar_nbytes(public_key)) for n in scalars)
        wrapper = layout.SignedIndex([layout.SIGNATURE_FEATURE], index, _der(public_key), signature)
        return msgspec.msgpack.encode(wrapper)


def check(wrapper: layout.SignedIndex, digest: str) -> str:
    """Raise unless the wrapper's own key has signed `digest`. Returns that key's fingerprint."""
    try:
        key: Any = serialization.load_der_public_key(wrapper.public_key)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not _is_supported(key):
        raise FormatError("the file is signed with a kind of key that this release does not know")
    signature, nbytes = wrapper.signature, _scalar_nbytes(key)
    try:
        if len(signature) != 2 * nbytes:
            raise InvalidSignature
        if isinstance(key, ed25519.Ed25519PublicKey):
            key.verify(signature, _message(digest))
        else:
            scalars = int.from_bytes(signature[:nbytes]), int.from_bytes(signature[nbytes:])
            key.verify(utils.encode_dss_signature(*scalars), _message(digest), _ecdsa(key))
    except InvalidSignature:
        raise IntegrityError("the signature is not valid for this file") from None
    return fingerprint(key)


def trusted_fingerprints(option: object) -> frozenset[str]:
    """Validate the `trust` option: a public key or its PEM text, or a list of them."""
    items = option if isinstance(option, list | tuple | set | frozenset) else [option]
    items = [key for item in items for key in _split_pem(item)]
    if not items:
        raise ValueError("trust is empty, so it would refuse every file")
    keys = [_from_pem(item, "trust", serialization.load_pem_public_key) for item in items]
    if not all(map(_is_supported, keys)):
        raise TypeError(f"trust must be a public key, or a list of them: {_KINDS}")
    return frozenset(map(fingerprint, keys))


def fingerprint(public_key: Any) -> str:
    """Return the SHA-256 of the key's DER form, which `openssl pkey -outform DER` writes."""
    return f"sha256:{hashlib.sha256(_der(public_key)).hexdigest()}"


def new_key_pair() -> tuple[bytes, bytes, str]:
    """Return the PEM text of a new private key and of its public key, and the fingerprint."""
    key, pem = ed25519.Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    return _private_pem(key), public, fingerprint(key.public_key())


def _private_pem(key: ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _without_comments(text: str | bytes) -> bytes:
    """Return PEM text as UTF-8, without the lines that start with "#".

    The library finds a key anywhere in a line, so it would accept one that has been commented out.
    """
    if isinstance(text, bytes):  # PowerShell's `>` writes UTF-16
        is_utf16 = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = text.decode("utf-16" if is_utf16 else "utf-8", "replace")
    lines = text.replace("\ufeff", "").encode(errors="replace").splitlines()
    return b"\n".join(line for line in lines if not line.lstrip().startswith(b"#"))


def _split_pem(option: object) -> list[object]:
    """Split PEM text into its keys, because the library would read only the first."""
    pem = _without_comments(option) if isinstance(option, str | bytes) else option
    if not isinstance(pem, bytes) or _PEM_START not in pem:
        return [pem]
    return [_PEM_START + rest for rest in pem.split(_PEM_START)[1:]]


def _from_pem(option: object, name: str, load: Any) -> Any:
    if isinstance(option, os.PathLike):
        raise TypeError(f"{name} takes a key and not its path; pass path.read_bytes()")
    if not isinstance(option, str | bytes):
        return option
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):  # the error may quote the key
        return load(_without_comments(option))
    what = "an unencrypted private key" if name == "sign" else "public keys"
    raise ValueError(f"{name} needs the PEM text of {what}")


def _is_supported(public_key: object) -> bool:
    if isinstance(public_key, ec.EllipticCurvePublicKey):
        return public_key.curve.name in _HASHES
    return isinstance(public_key, ed25519.Ed25519PublicKey)


def _message(digest: str) -> bytes:
    return _CONTEXT + digest.encode()


def _der(public_key: Any) -> bytes:
    info = serialization.PublicFormat.SubjectPublicKeyInfo
    return bytes(public_key.public_bytes(serialization.Encoding.DER, info))


def _ecdsa(public_key: Any) -> ec.ECDSA:
    return ec.ECDSA(_HASHES[public_key.curve.name])


def _scalar_nbytes(public_key: Any) -> int:
    is_ecdsa = isinstance(public_key, ec.EllipticCurvePublicKey)
    return int(-(-public_key.curve.key_size // 8)) if is_ecdsa else 32
