"""The file formats: they turn bytes into manifests, and trees into file layouts.

This package is private, and does no I/O. A parser is a generator that asks its caller for bytes and
returns a `Manifest`. A writer returns `Encoder` objects that say where each tensor goes. The
package may import only `aiotensor.core`, and never asyncio or torch.

Shared by all formats:
- `registry`: the table of formats, and detecting a file's format from its content.
- `folders`: choosing which file of a folder to open.
- `companions`: the names of companion files, and which of a folder's files they are.
- `manifest`: what a parsed index consists of (tensor entries, extents and tiles).
- `parsing`: the requests that a parser can make, and checks that parsers share.
- `cursor`: reading consecutive binary fields within a parser.
- `encoding`: what a format provides for writing.
- `tree`: walking and reshaping nested dicts, lists and tuples.
- `codec`: the encodings of the chunks of compressed files and deltas.
- `view`: the arithmetic of strided views.
- `checksums`, `dtypes` and `limits`: checksum algorithms, element types and size limits.

The formats:
- `native` (`.aiot`), `safetensors`, `burnpack`, `onnx` and `tvm` are read and written.
- `pytorch`, `tensorizer`, `gguf` and `dcp` (torch's distributed checkpoints) are only read.
- `shards` is the JSON index of a checkpoint that has several files.
"""
