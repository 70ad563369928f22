"""The flags of each command, and the parsers of their values."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from aiotensor._version import __version__
from aiotensor.cli import commands
from aiotensor.core.sizes import parse_size
from aiotensor.core.urls import printable, redact
from aiotensor.format import dtypes, registry


class _Parser(argparse.ArgumentParser):
    """Reports an error in one line, and does not echo a secret that was passed as an argument."""

    def error(self, message: str) -> NoReturn:
        # argparse quotes a word that it cannot use, which may be a URL or NAME=VALUE.
        message = re.sub(r"""(['"])(.*?)\1(?=[ ,)]|$)""", _without_secrets, message)
        self.exit(2, f"{self.prog}: {printable(message)}\n")


def _without_secrets(quoted: re.Match[str]) -> str:
    return f"{quoted[1]}{redact(quoted[2]).partition('=')[0]}{quoted[1]}"


def _unknown_arguments_message(words: list[str]) -> str:
    """Name the unknown flags, but no other word, because any value may be a secret."""
    flags = [found[0] for word in words if (found := re.match("--[a-z-]+|-[a-z]", word))]
    if any(re.search("key|pass", flag) for flag in flags):
        return "keys are never arguments; use --key-file, --key-env or --passphrase-file"
    if flags:
        return f"unrecognized arguments: {' '.join(flags)}"
    return f"unrecognized arguments: {len(words)} more than the command takes"


def _parse_text_pair(text: str) -> tuple[str, str]:
    name, equals_sign, value = text.partition("=")
    if not equals_sign:
        raise argparse.ArgumentTypeError("must be NAME=VALUE")
    return name, value


def _parse_storage_option(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. The value is decoded if it is valid JSON, and otherwise stays text."""
    name, value = _parse_text_pair(text)
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def _parse_size(text: str) -> int:
    nbytes = parse_size(text)
    if nbytes is None:
        raise argparse.ArgumentTypeError("must be a size, such as 500MB or 2GiB")
    return nbytes


def _add_key_flags(command: argparse.ArgumentParser, prefix: str, purpose: str) -> None:
    """Add `--key-file`, `--key-env` and the two passphrase flags, each with `prefix` added."""
    group = command.add_argument_group(f"keys {purpose} (each may be repeated)")
    for kind, what in [("key", "a key from keygen"), ("passphrase", "a passphrase")]:
        for origin, metavar in [("file", "PATH"), ("env", "VARIABLE")]:
            group.add_argument(
                f"--{prefix}{kind}-{origin}",
                action="append",
                default=[],
                metavar=metavar,
                help=f"read {what} from {metavar}",
            )


def _add_storage_option_flag(command: argparse.ArgumentParser, *flags: str) -> None:
    help_text = "set a storage option, such as timeout=10; the value is JSON, or else text"
    command.add_argument(
        *flags,
        action="append",
        default=[],
        type=_parse_storage_option,
        metavar="NAME=VALUE",
        help=help_text,
    )


def _add_selection_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--root", help="read only this subtree, such as model")
    command.add_argument(
        "--select", action="append", metavar="GLOB", help="read only the tensors that match"
    )
    _add_trust_flags(command)


def _add_trust_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--trust-file",
        action="append",
        metavar="PATH",
        help="fail unless the checkpoint is signed by the public key in one of these PEM files",
    )
    command.add_argument(
        "--expect", metavar="DIGEST", help="fail unless the checkpoint has this digest"
    )


def _add_convert_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("source", help="the path or URL of the checkpoint to read")
    add("destination", help="the path or URL to write, which may be the same as the source")
    _add_selection_flags(command)
    add("--flat", action="store_true", help="leave out everything that is not a tensor")
    add(
        "--rename",
        action="append",
        type=_parse_text_pair,
        metavar="OLD=NEW",
        help="rename a tensor, and leave out non-tensor values",
    )
    add(
        "--strip-prefix",
        metavar="TEXT",
        help="remove TEXT from the start of names, and leave out non-tensor values",
    )
    add(
        "--dtype",
        choices=sorted(dtypes.CASTABLE),
        help="cast the tensors that have any of these dtypes",
    )
    add("--u16-as-bfloat16", action="store_true", help="read uint16 as bfloat16, for Paddle files")
    add("--no-verify", action="store_true", help="skip the source's checksums")
    writable = [name for name, known in registry.FORMATS.items() if known.output]
    add("--format", choices=writable, help="default: from the destination's suffix, else aiot")
    add(
        "--metadata",
        action="append",
        type=_parse_text_pair,
        metavar="KEY=TEXT",
        help="store this metadata instead of the source's",
    )
    add(
        "--no-metadata",
        action="store_true",
        help="leave out the source's metadata and Burn's parameter ids",
    )
    add(
        "--files",
        action=argparse.BooleanOptionalAction,
        help="copy the config, the tokenizer and other companion files; default: .aiot to .aiot",
    )
    add(
        "--checksum",
        choices=["xxh3", "blake3"],
        help="default: blake3 if the source has it, else xxh3; --expect needs blake3",
    )
    add(
        "--max-shard-bytes",
        type=_parse_size,
        metavar="SIZE",
        help="write shards of at most this size, such as 5GB",
    )
    add("--compress", action="store_true", help="compress the copy, without loss")
    add("--sign-key-file", metavar="PATH", help="sign the copy with the private key in a PEM file")
    add("--prune", action="store_true", help="delete the shards of the replaced checkpoint")
    add("--no-overwrite", action="store_true", help="fail if the destination exists")
    add("--decrypt", action="store_true", help="write a plaintext copy of an encrypted source")
    _add_storage_option_flag(command, "--source-option")
    _add_storage_option_flag(command, "--destination-option")
    _add_key_flags(command, "", "for the source")
    _add_key_flags(command, "new-", "for the destination")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse or exit. The result has the chosen function as `command`, and its flags as `flags`."""
    parser = _build_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(_unknown_arguments_message(unknown))
    arguments.flags = {f"--{name.replace('_', '-')}" for name in vars(arguments)}
    return arguments


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="aiotensor", description="Inspect, verify and convert model weights.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="command")

    def add_command(
        run: Callable[[argparse.Namespace], None], *, has_url: bool = True
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(command=run)
        if has_url:
            command.add_argument("url", help="the path or URL of the checkpoint")
            _add_storage_option_flag(command, "-o", "--option")
            _add_key_flags(command, "", "that open the file")
        return command

    inspect = add_command(commands.inspect)
    inspect.add_argument("--root", help="list only this subtree, such as model")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    verify = add_command(commands.verify)
    _add_selection_flags(verify)
    verify.add_argument("--required", action="store_true", help="fail if there are no checksums")
    _add_convert_arguments(add_command(commands.convert, has_url=False))
    unpack = add_command(commands.unpack)
    unpack.add_argument("folder", help="the local folder to write the files to")
    unpack.add_argument("--no-overwrite", action="store_true", help="fail if a file exists")
    _add_trust_flags(unpack)
    ls = add_command(commands.ls, has_url=False)
    ls.add_argument("folder", help="the path or URL of the folder")
    _add_storage_option_flag(ls, "-o", "--option")
    rm = add_command(commands.rm)
    rm.add_argument("more_urls", nargs="*", metavar="url", help="further checkpoints")
    rm.add_argument("--missing-ok", action="store_true", help="succeed if there is none")
    diff = add_command(commands.diff)
    diff.add_argument("other_url", help="the path or URL of the checkpoint to compare it with")
    diff.add_argument("--root", help="compare only this subtree, such as model")
    diff.add_argument("--json", action="store_true", help="print JSON")
    _add_key_flags(add_command(commands.rekey), "new-", "that will open it instead")
    keygen = add_command(commands.keygen, has_url=False)
    keygen.add_argument(
        "--sign", action="store_true", help="write a key pair for signing, to PATH and PATH.pub"
    )
    keygen.add_argument(
        "path", nargs="?", help="the file to create; without it, the key is printed"
    )
    add_command(commands.bench).add_argument(
        "--device", default="cpu", help="the torch device to read to; default: cpu"
    )
    return parser
