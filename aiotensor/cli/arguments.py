"""The commands' flags."""

import argparse
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from aiotensor._version import __version__
from aiotensor.cli import commands
from aiotensor.core.urls import printable
from aiotensor.format import dtypes, registry


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments") and re.search(
            "--[a-z-]*(key|pass)", message
        ):
            message = "keys are never arguments; use --key-file, --key-env or --passphrase-file"
        self.exit(2, f"{self.prog}: {printable(message)}\n")


def _setting(text: str) -> tuple[str, Any]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise argparse.ArgumentTypeError("must be NAME=VALUE")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def _pair(text: str) -> tuple[str, str]:
    return _setting(text)[0], text.partition("=")[2]


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(i?))?B?", text, re.IGNORECASE)
    if not found:
        raise argparse.ArgumentTypeError("must be a size, such as 500MB or 2GiB")
    power = " KMGT".index((found[2] or " ").upper())
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def _add_keys(command: argparse.ArgumentParser, prefix: str, purpose: str) -> None:
    group = command.add_argument_group(f"keys {purpose} (each may be repeated)")
    for kind, what in [("key", "a key as keygen writes it"), ("passphrase", "a passphrase")]:
        for place, metavar in [("file", "PATH"), ("env", "VARIABLE")]:
            flag = f"--{prefix}{kind}-{place}"
            group.add_argument(
                flag, action="append", default=[], metavar=metavar, help=f"holds {what}"
            )


def _add_settings(command: argparse.ArgumentParser, *flags: str) -> None:
    described = "a storage option; its value is JSON, or else text"
    command.add_argument(
        *flags, action="append", default=[], type=_setting, metavar="NAME=VALUE", help=described
    )


def _add_choice(command: argparse.ArgumentParser) -> None:
    command.add_argument("--root", help="take only this subtree")
    command.add_argument(
        "--select", action="append", metavar="GLOB", help="take only these tensors"
    )
    command.add_argument("--expect", metavar="DIGEST", help="refuse any other content")


def _add_convert(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("source")
    add("destination")
    _add_choice(command)
    add("--flat", action="store_true", help="leave out all that is not a tensor")
    add("--rename", action="append", type=_pair, metavar="OLD=NEW", help="rename a tensor")
    add("--strip-prefix", metavar="TEXT", help="remove this from the start of names")
    add("--dtype", choices=sorted(dtypes.CASTABLE), help="cast floats of 16 to 64 bits")
    add("--u16-as-bfloat16", action="store_true", help="for files that Paddle has mislabelled")
    add("--no-verify", action="store_true", help="skip the source's checksums")
    writable = [name for name, known in registry.FORMATS.items() if known.output]
    add("--format", choices=writable, help="default: from the destination's suffix, else aiot")
    add(
        "--metadata",
        action="append",
        type=_pair,
        metavar="KEY=TEXT",
        help="instead of the source's",
    )
    add("--no-metadata", action="store_true", help="leave out the source's metadata and ids")
    add("--checksum", choices=["xxh3", "blake3"], default="xxh3")
    add("--max-shard-bytes", type=_size, metavar="SIZE", help="write shards, such as of 5GB")
    add("--prune", action="store_true", help="delete the shards that this supersedes")
    add("--no-overwrite", action="store_true", help="fail if the destination exists")
    add("--decrypt", action="store_true", help="write an encrypted source in the clear")
    _add_settings(command, "--source-option")
    _add_settings(command, "--destination-option")
    _add_keys(command, "", "for the source")
    _add_keys(command, "new-", "for the destination")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="aiotensor", description="Inspect, verify and convert model weights.")
    top.add_argument("--version", action="version", version=__version__)
    subparsers = top.add_subparsers(required=True, metavar="command")

    def add(
        run: Callable[[argparse.Namespace], None], *, has_url: bool = True
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(command=run)
        if has_url:
            command.add_argument("url")
            _add_settings(command, "-o", "--option")
            _add_keys(command, "", "that open the file")
        return command

    add(commands.inspect).add_argument("--json", action="store_true", help="print JSON")
    verify = add(commands.verify)
    _add_choice(verify)
    verify.add_argument("--required", action="store_true", help="fail if there are no checksums")
    _add_convert(add(commands.convert, has_url=False))
    _add_keys(add(commands.rekey), "new-", "that will open it instead")
    add(commands.keygen, has_url=False).add_argument("path", nargs="?", help="default: print it")
    add(commands.bench).add_argument("--device", default="cpu")
    return top
