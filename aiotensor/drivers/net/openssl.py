"""A TLS client on OpenSSL 3's public C interface, through ctypes.

Python's `ssl` module returns after every TLS record of 16 KiB, so it takes the GIL 65,000 times
for a gigabyte. OpenSSL's buffering filter (`BIO_f_buffer`) loops in C until the caller's buffer is
full, so one call here decrypts a whole range straight into a tensor.

The server is checked as by `ssl.create_default_context`: its chain must lead to a trusted
certificate, its name or IP address must match, and TLS 1.2 is the oldest version accepted.
"""

import ctypes
import errno
import ipaddress
import os
import socket
import ssl
import weakref
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_char_p, c_int, c_long, c_size_t, c_uint, c_uint64, c_ulong, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any

from aiotensor.core.memory import address_of

# From OpenSSL's headers, where they are part of its stable binary interface.
_VERSION_3 = 0x30000000
_BIO_CLOSE = 1
_BIO_CTRL_PENDING = 10
_BIO_CTRL_FLUSH = 11
_BIO_C_SET_SSL = 109
_BIO_FLAGS_SHOULD_RETRY = 0x08
_SSL_CTRL_MODE = 33
_SSL_CTRL_SET_READ_AHEAD = 41
_SSL_CTRL_SET_TLSEXT_HOSTNAME = 55
_SSL_CTRL_SET_MIN_PROTO_VERSION = 123
_SSL_FILETYPE_PEM = 1
_SSL_MODE_ENABLE_PARTIAL_WRITE = 0x1
_SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER = 0x2
_SSL_OP_IGNORE_UNEXPECTED_EOF = 1 << 7
_SSL_VERIFY_PEER = 1
_X509_V_FLAG_PARTIAL_CHAIN = 0x80000
_X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS = 0x4

# Keys of at least 2048 bits, and for TLS 1.2 only ciphers with forward secrecy and without SHA-1.
_CIPHERS = b"@SECLEVEL=2:ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES:DHE+AES:!aNULL:!aDSS:!SHA1:!AESCCM"
_READ_AHEAD_NBYTES = 256 << 10  # many records for each system call
_MAX_CALL_NBYTES = 1 << 30  # lengths are C ints

# Functions by name, each with its result type and then its argument types.
_BLOCKING: dict[str, tuple[Any, ...]] = {
    "BIO_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "BIO_read": (c_int, c_void_p, c_void_p, c_int),
    "BIO_write": (c_int, c_void_p, c_void_p, c_int),
    "SSL_CTX_load_verify_locations": (c_int, c_void_p, c_char_p, c_char_p),
    "SSL_CTX_use_PrivateKey_file": (c_int, c_void_p, c_char_p, c_int),
    "SSL_CTX_use_certificate_chain_file": (c_int, c_void_p, c_char_p),
    "SSL_connect": (c_int, c_void_p),
}
_IMMEDIATE: dict[str, tuple[Any, ...]] = {
    "BIO_ctrl": _BLOCKING["BIO_ctrl"],
    "BIO_f_buffer": (c_void_p,),
    "BIO_f_ssl": (c_void_p,),
    "BIO_free_all": (None, c_void_p),
    "BIO_new": (c_void_p, c_void_p),
    "BIO_push": (c_void_p, c_void_p, c_void_p),
    "BIO_read": _BLOCKING["BIO_read"],
    "BIO_test_flags": (c_int, c_void_p, c_int),
    "ERR_clear_error": (None,),
    "ERR_get_error": (c_ulong,),
    "ERR_reason_error_string": (c_char_p, c_ulong),
    "OpenSSL_version_num": (c_ulong,),
    "SSL_CTX_check_private_key": (c_int, c_void_p),
    "SSL_CTX_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "SSL_CTX_free": (None, c_void_p),
    "SSL_CTX_get0_param": (c_void_p, c_void_p),
    "SSL_CTX_new": (c_void_p, c_void_p),
    "SSL_CTX_set_cipher_list": (c_int, c_void_p, c_char_p),
    "SSL_CTX_set_default_passwd_cb_userdata": (None, c_void_p, c_char_p),
    "SSL_CTX_set_default_read_buffer_len": (None, c_void_p, c_size_t),
    "SSL_CTX_set_options": (c_uint64, c_void_p, c_uint64),
    "SSL_CTX_set_quiet_shutdown": (None, c_void_p, c_int),
    "SSL_CTX_set_verify": (None, c_void_p, c_int, c_void_p),
    "SSL_ctrl": (c_long, c_void_p, c_int, c_long, c_char_p),
    "SSL_get0_param": (c_void_p, c_void_p),
    "SSL_get_error": (c_int, c_void_p, c_int),
    "SSL_get_verify_result": (c_long, c_void_p),
    "SSL_new": (c_void_p, c_void_p),
    "SSL_set_fd": (c_int, c_void_p, c_int),
    "TLS_client_method": (c_void_p,),
    "X509_VERIFY_PARAM_set1_host": (c_int, c_void_p, c_char_p, c_size_t),
    "X509_VERIFY_PARAM_set1_ip": (c_int, c_void_p, c_char_p, c_size_t),
    "X509_VERIFY_PARAM_set_flags": (c_int, c_void_p, c_ulong),
    "X509_VERIFY_PARAM_set_hostflags": (None, c_void_p, c_uint),
    "X509_verify_cert_error_string": (c_char_p, c_long),
}


class Library:
    """OpenSSL's functions. Those in `blocking` release the GIL, and those in `immediate` do not."""

    def __init__(self, path: str) -> None:
        self.blocking = _bind(ctypes.CDLL(path, use_errno=True), _BLOCKING)
        self.immediate = _bind(ctypes.PyDLL(path), _IMMEDIATE)

    def check(self, result: int | None) -> int:
        """Return the result of a call that yields zero or NULL when it fails, or raise."""
        if not result:
            raise self.take_error()
        return result

    def take_error(self) -> ssl.SSLError:
        """Empty this thread's queue of OpenSSL errors, and return the first as an exception."""
        reason = self.immediate.ERR_reason_error_string(self.immediate.ERR_get_error())
        self.immediate.ERR_clear_error()
        return ssl.SSLError(ssl.SSL_ERROR_SSL, reason.decode() if reason else "TLS failed")


def _bind(library: ctypes.CDLL, signatures: dict[str, tuple[Any, ...]]) -> SimpleNamespace:
    functions = {name: library[name] for name in signatures}
    for name, (result_type, *argument_types) in signatures.items():
        functions[name].restype, functions[name].argtypes = result_type, argument_types
    return SimpleNamespace(**functions)


@cache
def find_library() -> Library | None:
    """Return the OpenSSL 3 that Python's `ssl` module uses, or else the system's, or None.

    Some builds of Python, such as uv's, link OpenSSL statically and hide its functions.
    """
    for path in filter(None, [getattr(vars(ssl)["_ssl"], "__file__", None), "libssl.so.3"]):
        with suppress(OSError, AttributeError):
            library = Library(path)
            if library.immediate.OpenSSL_version_num() >= _VERSION_3:
                return library
    return None


class Context:
    """The trusted certificates and the settings that connections share, from any thread."""

    def __init__(
        self,
        library: Library,
        ca_file: str | None,
        ca_folder: str | None,
        identity: tuple[str, str] | None,
    ) -> None:
        """`identity` is the files of a client certificate and of its key."""
        self.library = library
        c, check = library.immediate, library.check
        self.pointer = context = check(c.SSL_CTX_new(c.TLS_client_method()))
        # Not at exit, where a last save may still need the context.
        weakref.finalize(self, c.SSL_CTX_free, context).atexit = False

        c.SSL_CTX_set_verify(context, _SSL_VERIFY_PEER, None)
        check(c.SSL_CTX_ctrl(context, _SSL_CTRL_SET_MIN_PROTO_VERSION, ssl.TLSVersion.TLSv1_2, 0))
        check(c.SSL_CTX_set_cipher_list(context, _CIPHERS))
        parameters = c.SSL_CTX_get0_param(context)
        c.X509_VERIFY_PARAM_set_hostflags(parameters, _X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS)
        # As from Python 3.13 on, a trusted certificate need not be a root.
        check(c.X509_VERIFY_PARAM_set_flags(parameters, _X509_V_FLAG_PARTIAL_CHAIN))
        if ca_file or ca_folder:
            paths = [path and os.fsencode(path) for path in (ca_file, ca_folder)]
            check(library.blocking.SSL_CTX_load_verify_locations(context, *paths))
        if identity:
            chain, key = map(os.fsencode, identity)
            c.SSL_CTX_set_default_passwd_cb_userdata(context, b"")  # or OpenSSL asks the terminal
            check(library.blocking.SSL_CTX_use_certificate_chain_file(context, chain))
            check(library.blocking.SSL_CTX_use_PrivateKey_file(context, key, _SSL_FILETYPE_PEM))
            check(c.SSL_CTX_check_private_key(context))

        # HTTP and Redis frame their own messages, so a missing end-of-stream alert hides nothing.
        c.SSL_CTX_set_options(context, _SSL_OP_IGNORE_UNEXPECTED_EOF)
        c.SSL_CTX_set_quiet_shutdown(context, 1)  # closing must not write to the socket
        # A write that stalls must report the bytes that it sent, or a slow upload would time out.
        mode = _SSL_MODE_ENABLE_PARTIAL_WRITE | _SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER
        c.SSL_CTX_ctrl(context, _SSL_CTRL_MODE, mode, 0)
        c.SSL_CTX_ctrl(context, _SSL_CTRL_SET_READ_AHEAD, 1, 0)
        c.SSL_CTX_set_default_read_buffer_len(context, _READ_AHEAD_NBYTES)

    def wrap(self, connected: socket.socket, host: str) -> "OpenSslStream":
        """Return a stream over `connected` that accepts only a certificate for `host`."""
        return OpenSslStream(self, connected, host)


class OpenSslStream:
    """A `Stream` whose every call is one call into OpenSSL."""

    def __init__(self, context: Context, connected: socket.socket, host: str) -> None:
        self.socket = connected
        self._library = context.library
        self._late_error: OSError | None = None
        c, check = self._library.immediate, self._library.check
        self._bio: int | None = check(c.BIO_new(c.BIO_f_buffer()))
        try:
            tls_bio = check(c.BIO_new(c.BIO_f_ssl()))
            c.BIO_push(self._bio, tls_bio)
            self._ssl = check(c.SSL_new(context.pointer))
            # The socket comes first: the next call makes it the end of the chain of filters.
            has_socket = c.SSL_set_fd(self._ssl, connected.fileno())
            check(c.BIO_ctrl(tls_bio, _BIO_C_SET_SSL, _BIO_CLOSE, self._ssl))
            check(has_socket)
            self._expect_host(host)
        except BaseException:
            self.close()
            raise

    def _expect_host(self, host: str) -> None:
        c, check = self._library.immediate, self._library.check
        parameters = c.SSL_get0_param(self._ssl)
        try:
            address = ipaddress.ip_address(host).packed
        except ValueError:
            # To OpenSSL, an empty name matches any certificate, and ".a.b" any subdomain's.
            if not host or host.startswith("."):
                raise ValueError("not a valid host name") from None
            name = host.encode("idna").removesuffix(b".")
            check(c.X509_VERIFY_PARAM_set1_host(parameters, name, len(name)))
            check(c.SSL_ctrl(self._ssl, _SSL_CTRL_SET_TLSEXT_HOSTNAME, 0, name))
        else:
            check(c.X509_VERIFY_PARAM_set1_ip(parameters, address, len(address)))

    def handshake(self) -> None:
        c = self._library.immediate
        c.ERR_clear_error()
        ctypes.set_errno(0)
        result = self._library.blocking.SSL_connect(self._ssl)
        if result == 1:
            return
        reason = c.SSL_get_error(self._ssl, result)
        if reason in (ssl.SSL_ERROR_WANT_READ, ssl.SSL_ERROR_WANT_WRITE):
            raise BlockingIOError
        # In a local variable, the error would tie the caller's buffers into a reference cycle.
        raise self._handshake_failure()

    def _handshake_failure(self) -> OSError:
        c = self._library.immediate
        error = _socket_error() or self._library.take_error()
        if verdict := c.SSL_get_verify_result(self._ssl):
            error = ssl.SSLCertVerificationError()
            error.verify_message = c.X509_verify_cert_error_string(verdict).decode()
        return error

    def receive_some(self, buffer: memoryview) -> int:
        if not self.receive_all([buffer[:1]]):
            return 0
        c = self._library.immediate
        nbytes = min(len(buffer) - 1, c.BIO_ctrl(self._bio, _BIO_CTRL_PENDING, 0, None))
        return 1 + max(0, int(c.BIO_read(self._bio, address_of(buffer) + 1, nbytes)))

    def receive_all(self, buffers: Sequence[memoryview]) -> int:
        buffer = buffers[0]
        return self._move(self._library.blocking.BIO_read, address_of(buffer), len(buffer))

    def send(self, data: memoryview) -> int:
        source = data.tobytes() if data.readonly else address_of(data)
        if not (nbytes := self._move(self._library.blocking.BIO_write, source, len(data))):
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
        return nbytes

    def flush(self) -> None:
        self._library.immediate.ERR_clear_error()
        ctypes.set_errno(0)
        if self._library.blocking.BIO_ctrl(self._bio, _BIO_CTRL_FLUSH, 0, None) <= 0:
            raise self._failure()

    def _move(self, function: Any, memory: int | bytes, nbytes: int) -> int:
        """Call `BIO_read` or `BIO_write`. An error after some bytes is raised by the next call."""
        if self._late_error:
            try:
                raise self._late_error
            finally:
                self._late_error = None  # after a failed send, the response can still be read
        self._library.immediate.ERR_clear_error()
        ctypes.set_errno(0)
        moved: int = function(self._bio, memory, min(nbytes, _MAX_CALL_NBYTES))
        if moved < 0:
            raise self._failure()
        if 0 < moved < nbytes:
            self._late_error = _socket_error()
        return moved

    def _failure(self) -> OSError:
        if self._library.immediate.BIO_test_flags(self._bio, _BIO_FLAGS_SHOULD_RETRY):
            return BlockingIOError()
        return _socket_error() or self._library.take_error()

    def close(self) -> None:
        bio, self._bio = self._bio, None
        self._library.immediate.BIO_free_all(bio)  # also frees the SSL object; takes NULL
        self.socket.close()


def _socket_error() -> OSError | None:
    """Return the error of the last blocking call's system call, if the connection broke."""
    number = ctypes.get_errno()
    error = OSError(number, os.strerror(number))
    return error if isinstance(error, ConnectionError | TimeoutError) else None
