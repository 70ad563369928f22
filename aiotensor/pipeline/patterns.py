"""Matches names against many globs and regular expressions, without trying every pair.

A caller may pass a pattern for each expert of a model, so that the patterns grow in number with the
names. Most patterns spell out some *words*, which are whole runs of letters and digits: every name
that `*.experts.17.*` matches has the words `experts` and `17`. A pattern is filed under its rarest
word, and is tried only on the names that have that word. A pattern that spells out no word is tried
on every name.
"""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

Pattern: TypeAlias = str | re.Pattern[str]
"""A glob or a compiled regular expression. Either must match the whole of a name."""

_Matcher: TypeAlias = Callable[[str], object]

_WORD = re.compile(r"[A-Za-z0-9]+")
# A word of a glob that has no wildcard beside it, which could lengthen it.
_WHOLE_WORD = re.compile(r"(?<![A-Za-z0-9*?])[A-Za-z0-9]+(?![A-Za-z0-9*?])")
_CHARACTER_CLASSES = re.compile(r"\[.*\]", re.DOTALL)
# The plain characters and escaped dots that open a regular expression. It stops at a character that
# a quantifier makes optional. A comment may stand between a character and its quantifier.
_LITERAL_PREFIX = re.compile(r"(?:(?:\w|\\\.)(?![*?{]|\(\?#))*")


class PatternSet:
    """Several patterns, indexed for `names`. Other names are matched correctly too."""

    def __init__(self, patterns: Sequence[Pattern], names: Collection[str]) -> None:
        self.unmatched: list[Pattern] = []
        """The patterns that match none of `names`."""
        self._by_word: dict[str, list[_Matcher]] = {}
        self._without_words: list[_Matcher] = []
        required_words = {pattern: _required_words(pattern) for pattern in patterns}
        names_with = _names_by_word(names, (w for words in required_words.values() for w in words))
        for pattern, words in required_words.items():
            matcher, candidates = _matcher_for(pattern), names
            if words:
                rarest = min(words, key=lambda word: len(names_with[word]))
                self._by_word.setdefault(rarest, []).append(matcher)
                candidates = names_with[rarest]
            else:
                self._without_words.append(matcher)
            if not any(map(matcher, candidates)):
                self.unmatched.append(pattern)

    def matches(self, name: str) -> bool:
        """Return whether any of the patterns matches `name`."""
        for word in _WORD.findall(name) if self._by_word else ():
            for matcher in self._by_word.get(word, ()):
                if matcher(name):
                    return True
        return any(matcher(name) for matcher in self._without_words)


def _matcher_for(pattern: Pattern) -> _Matcher:
    compiled = re.compile(fnmatch.translate(pattern)) if isinstance(pattern, str) else pattern
    return compiled.fullmatch


def _required_words(pattern: Pattern) -> list[str]:
    """Return words that every name that matches `pattern` must have. The list may be empty."""
    if isinstance(pattern, str):
        return _WHOLE_WORD.findall(_CHARACTER_CLASSES.sub("*", pattern))
    # A flag may change what the text means, and an alternative need not start with the prefix.
    if pattern.flags != re.UNICODE or "|" in pattern.pattern:
        return []
    prefix = _LITERAL_PREFIX.findall(pattern.pattern)[0]
    glob = prefix.replace("\\", "") + ("" if prefix == pattern.pattern else "*")
    return _WHOLE_WORD.findall(glob)


def _names_by_word(names: Iterable[str], words: Iterable[str]) -> dict[str, list[str]]:
    """Return, for each of `words`, the names that have it."""
    names_with: dict[str, list[str]] = {word: [] for word in words}
    for name in names if names_with else ():
        for word in names_with.keys() & _WORD.findall(name):
            names_with[word].append(name)
    return names_with
