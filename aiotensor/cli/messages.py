"""Prints errors and warnings, with the command line's flags in place of the library's options."""

import re
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from aiotensor.core.urls import printable
from aiotensor.core.warnings import AiotensorWarning

# What to say for a phrase of the library. The first word of a replacement is its flag.
_PHRASES = {
    "flat=True": "--flat",
    "files=True": "--files",
    "files=False": "--no-files",
    "sign=": "--sign-key-file",
    "sign needs": "--sign-key-file needs",
    "sign must be": "--sign-key-file must hold",
    "trust needs": "--trust-file needs",
    "trust cannot": "--trust-file cannot",
    "trust must be": "--trust-file must hold",
    "honour sign": "honour --sign-key-file",
    "honour compress": "honour --compress",
    "prune=True": "--prune",
    "u16_as_bfloat16=True": "--u16-as-bfloat16",
    "metadata={}": "--no-metadata",
    "verify=False": "--no-verify",
    "verify='required'": "--required",
    "overwrite=False": "--no-overwrite",
    "overwrite is false": "--no-overwrite was given",
    "max_shard_bytes": "--max-shard-bytes",
    "new_key": "--new-key-file or another of the --new- flags",
    "honour key": "honour a key",
    "honour checksum": "honour --checksum",
    "no key was given": "no key was given; see --key-file and the flags beside it in --help",
}
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_TOKEN = re.compile(
    r"(?<![^\s(`])(?:"
    rf"(?P<phrase>{'|'.join(map(re.escape, _PHRASES))}|storage_options)(?![\w/])"
    rf"|(?P<option>root|select|format|checksum|dtype)=(?P<value>{_QUOTED})"
    r"|(?:^|(?<=[:;] ))(?P<subject>root|expect|prune|rename)(?= ['\"a-z])"
    rf"|{_QUOTED})"  # a name from a file or from the user, which stays as it is
)


def with_flags(message: str, flags: Collection[str]) -> str:
    """Rewrite the options that `message` mentions, for a command that has `flags`."""

    def rewrite(token: re.Match[str]) -> str:
        if token["phrase"] == "storage_options":
            return "-o" if "--option" in flags else "--source-option or --destination-option"
        if token["phrase"]:
            text = _PHRASES[token["phrase"]]
        elif token["option"]:
            text = f"--{token['option']} {token['value']}"
        elif token["subject"] and f"--{token['subject']}" in flags:
            text = f"--{token['subject']}"
        else:
            return token[0]
        flag = text.split()[0].replace("--no-files", "--files")  # two forms of one flag
        # `convert` has every flag that another command's message can advise.
        return f"`convert {text}`" if flag.startswith("--") and flag not in flags else text

    return _TOKEN.sub(rewrite, message)


def report(message: str, flags: Collection[str], prefix: str = "") -> None:
    """Print one line on standard error."""
    print(f"aiotensor: {prefix}{printable(with_flags(message, flags))}", file=sys.stderr)


@contextmanager
def reporting_warnings(flags: Collection[str]) -> Iterator[None]:
    """Print the block's warnings when it ends, once each, without Python's file and line."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AiotensorWarning)
        try:
            yield
        finally:
            lines = [line for warning in caught for line in str(warning.message).split("\n")]
            for line in dict.fromkeys(lines):
                report(line, flags, "warning: ")
