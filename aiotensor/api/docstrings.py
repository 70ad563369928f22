"""What `help()` shows for the public calls.

Many calls take the same options. Each shared option is described once, here, and
`with_option_docs` copies its description into the docstring of every call that takes it. The
blocking calls reuse the docstrings of the async calls through `blocking_docstring`.

All of this runs at import, so the descriptions are already wrapped and need only be joined. Under
`python -OO` there are no docstrings, and the functions here leave them as None.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_Documented = TypeVar("_Documented", bound=Callable[..., Any])

_OPTIONS = """
    url: The checkpoint to read: a local path, a URL such as `s3://bucket/model.aiot`,
        or a binary file object.
    device: The torch device to put the tensors on. "cuda" means the caller's current
        device at the moment when the call starts to run.
    root: Read only this subtree, such as "model". Names are then relative to it.
    select: The tensors to read, by flat name (the path joined with dots). Pass a name,
        a glob, a compiled pattern, a list of these, or a function of the name. Other
        tensors are not fetched. A name or pattern that matches nothing is an error.
    slices: The parts of tensors to read: `{name: index}`, or a function of the name and
        the `TensorInfo` that returns an index or None. An index is a tuple of slices
        with positive steps, and at most one `...`. Only the chunks needed are fetched,
        so rows are cheap, while columns cost about as much as the whole tensor.
    rename: New names for the tensors: a mapping, or a function of the name. A name that
        the mapping lacks is kept. Two tensors may not end up with the same name.
    transform: A function of a name and a tensor that returns the tensor to use instead.
        It runs in a worker thread, once for each name of a tied tensor. The names stay
        tied if the results are equal.
    dtype: The dtype to cast float16, bfloat16, float32 and float64 tensors to. Other
        tensors keep their dtype. To choose for each tensor, pass a function of the name
        and the `TensorInfo` that returns a dtype or None.
    flat: If true, return `{flat name: tensor}` and leave out all other values.
        `select`, `slices` and `rename` imply it.
    framework: The kind of tensor to return: "torch", "numpy" or "paddle". Bits are
        never converted, so a dtype that the framework lacks is an error.
    mmap: If true, map a local, unencrypted file copy-on-write instead of copying it.
        The file is verified once, during the call. If another program later writes to
        it in place, the tensors change. If the file is truncated, touching them kills
        the process. Tensors that are cast, strided or misaligned are read as usual.
    verify: True checks the checksums that the file has. "required" also refuses a file
        that has none. False skips the checksums, but not the authentication of an
        encrypted file.
    expect: The digest that the checkpoint must have, from the `Receipt` of its save.
        It needs an .aiot file that was saved with `checksum="blake3"`, and cannot be
        combined with `verify=False`.
    trust: The public key that must have signed the checkpoint, or a list of such keys:
        cryptography's Ed25519 or ECDSA keys, or PEM text with them. Any other file is refused
        before its data is fetched.
    key: The key of an encrypted checkpoint: 32 bytes or their 64 hexadecimal digits, a
        `Passphrase`, a `KeyProvider`, or a list of candidates. A key for a file that is
        not encrypted is an error.
    format: The only format to accept, such as "safetensors". By default, the format is
        detected from the content.
    u16_as_bfloat16: If true, read the bits of uint16 tensors as bfloat16. Some Paddle
        files label bfloat16 tensors as uint16.
    metadata: A mapping of strings to strings to store with the checkpoint.
    files: Companion files, such as a config, as `{relative name: bytes}`. An .aiot file
        holds them, verified and encrypted like tensors. With other formats they are
        written beside the weights, after those are published.
    checksum: "xxh3" detects accidental damage. "blake3" is a cryptographic hash, which
        lets readers pin the content of an .aiot file with `expect`. Only .aiot and
        safetensors files store checksums.
    compress: If true, compress each chunk of an .aiot file that gets smaller, without
        loss. That costs CPU time, so it pays only where the link or the space is the limit.
    base: Save only what differs from this .aiot checkpoint, which is in the same folder
        and opens with the same `key`. The changed chunks of the base are fetched. The
        result is a delta, which loads only while its base stays in place.
    sign: Sign an .aiot file with this private key: cryptography's Ed25519 or ECDSA key,
        or its PEM text. It implies `checksum="blake3"`.
    max_shard_bytes: Write several files and an index. Each file holds at most this much
        data, or a single larger tensor. Pass a number of bytes, or a size such as "5GB"
        or "2GiB". For the .aiot and safetensors formats.
    prune: If true, delete the shards of the checkpoint that this save replaces, once
        the new checkpoint is published. Also delete what interrupted saves have left.
    overwrite: If false, raise `AlreadyExistsError` rather than replace an object, even
        one that appears during the save.
    durable: If true, sync a local file and its folder to disk before returning.
    non_persistent: If true, also save the module's non-persistent buffers.
    progress: True to show a progress bar, or a function of `(done_bytes, total_bytes)`,
        which is called on the event loop.
    client: A `Client` whose connections, threads and memory budget the call shares. A
        blocking call takes an `aiotensor.sync.Client`. By default, the call creates a
        client and closes it again.
    storage_options: Settings for the store, such as `{"timeout": 10}`. They override
        the client's settings. docs/stores.md lists them for each store.
"""

# These replace the descriptions in `_OPTIONS` for a call that saves.
_OPTIONS_WHEN_SAVING = """
    state: What to save: a `torch.nn.Module`, or a tree of dicts, lists and tuples. The
        leaves may be tensors, NumPy arrays and scalars, None, bools, integers, floats,
        strings and bytes. Tied tensors are stored once.
    url: Where to save: a local path, a URL such as `s3://bucket/model.aiot`, or a
        binary file object.
    format: "aiot", "safetensors", "burnpack", "onnx" or "tvm". By default, the suffix
        of the destination decides, and an unknown suffix means "aiot".
    key: Encrypt the checkpoint with this key: 32 bytes from `generate_key`, the 64
        hexadecimal digits from `aiotensor keygen`, a `Passphrase` or a `KeyProvider`.
        With a list of keys, any one of them opens the checkpoint. Only .aiot files can
        be encrypted.
    flat: If true, save `{flat name: tensor}` and leave out all other values. A flat
        name is a tensor's path joined with dots. `select`, `rename` and `transform`
        also flatten the state, but they keep a module's extra state.
    select: The tensors to save, by flat name. Pass a name, a glob, a compiled pattern,
        a list of these, or a function of the name. A name or pattern that matches
        nothing is an error.
    transform: A function of a name and a tensor that returns the tensor to store. It
        runs in a worker thread, on a copy. Its results stay in memory until the save
        ends, unless they are only views.
    dtype: The dtype to store float16, bfloat16, float32 and float64 tensors in, which
        includes an optimizer's. To choose for each tensor, pass a function of the name and
        the `TensorInfo` that returns a dtype or None. The state itself is not changed.
    framework: Pass "numpy" to store NumPy arrays as weights, which then load as the
        tensors of any framework. Otherwise arrays in a tree load as arrays again.
"""

_ARGS_HEADING = "\n\nArgs:\n"
_EXAMPLE_HEADING = "\n\nExample:\n"
_BLOCKING_NOTE = "This version blocks the calling thread. Ctrl-C cancels the work."
# Applied in this order, these turn an async example into a blocking one.
_BLOCKING_SPELLINGS = (
    ("await aiotensor.", "aiotensor.sync."),
    ("async with aiotensor.", "with aiotensor.sync."),
    ("await ", ""),
    (".aclose()", ".close()"),
    ("async for ", "for "),
)


def _parse_entries(section: str) -> dict[str, str]:
    """Split the body of an "Args:" section into `{name: the lines of its entry}`."""
    entries: dict[str, str] = {}
    name = ""
    for line in section.strip("\n").splitlines():
        if line.startswith(" " * 5):  # indented further than a name, so it continues an entry
            entries[name] += f"\n{line}"
        else:
            name = line.partition(":")[0].strip()
            entries[name] = line
    return entries


_READING_ENTRIES = _parse_entries(_OPTIONS)
_SAVING_ENTRIES = _READING_ENTRIES | _parse_entries(_OPTIONS_WHEN_SAVING)


def with_option_docs(target: _Documented) -> _Documented:
    """Complete the "Args:" section of a function's or a class's docstring from its signature.

    The section lists the arguments in signature order. An argument that the docstring describes
    itself keeps that description, and the others get the shared one. A signature that has
    `overwrite` belongs to a call that saves, and gets the descriptions for saving.

    If the docstring has no "Args:" section, one is added before "Returns:", "Yields:", "Raises:"
    or "Example:", or else at the end. The section must not contain blank lines.
    """
    if target.__doc__ is None:
        return target
    before, section, after = _split_at_args(inspect.cleandoc(target.__doc__))
    names = inspect.signature(target).parameters
    shared = _SAVING_ENTRIES if "overwrite" in names else _READING_ENTRIES
    entries = shared | _parse_entries(section)
    section = "\n".join(entries[name] for name in names if name in entries)
    target.__doc__ = before + _ARGS_HEADING + section + after
    return target


def _split_at_args(docstring: str) -> tuple[str, str, str]:
    """Return the text before the "Args:" section, the section's body, and the text after it."""
    before, heading, rest = docstring.partition(_ARGS_HEADING)
    if heading:
        section, blank_line, after = rest.partition("\n\n")
        return before, section, blank_line + after
    starts = [docstring.find(f"\n\n{name}:") for name in ("Returns", "Yields", "Raises", "Example")]
    position = min((start for start in starts if start >= 0), default=len(docstring))
    return docstring[:position], "", docstring[position:]


def blocking_docstring(async_docstring: str | None, note: str | None = None) -> str | None:
    """Adapt the docstring of an async call or class to its twin in `aiotensor.sync`.

    The result has `note` after the summary (by default, a line that says that the call blocks),
    and its example uses the blocking calls.
    """
    if async_docstring is None:
        return None
    text, heading, example = inspect.cleandoc(async_docstring).partition(_EXAMPLE_HEADING)
    for async_spelling, blocking_spelling in _BLOCKING_SPELLINGS:
        example = example.replace(async_spelling, blocking_spelling)
    summary, blank_line, details = text.partition("\n\n")
    note = inspect.cleandoc(note or _BLOCKING_NOTE)
    return f"{summary}\n\n{note}{blank_line}{details}{heading}{example}"


def set_public_module(module_name: str, *exported: object) -> None:
    """Label classes and functions with the public module that exports them.

    Tracebacks, `help()` and pickles then use the public name, which stays valid when the code
    moves. Anything else in `exported`, such as a submodule, is left alone.
    """
    for value in exported:
        if inspect.isclass(value) or inspect.isfunction(value):
            value.__module__ = module_name
