"""Indexed patterns match what plain matching does, and each is tried on few names."""

import fnmatch
import itertools
import re

import pytest

from aiotensor.format import tree
from aiotensor.pipeline import patterns
from aiotensor.pipeline.patterns import Pattern, PatternSet


def joined(pieces: list[str], longest: int) -> list[str]:
    lengths = range(longest + 1)
    return ["".join(chosen) for n in lengths for chosen in itertools.product(pieces, repeat=n)]


NAMES = [*joined(["a", "b", ".", "é"], 3), "a.b.a", "a[b", "a]b", "A.b", "a\nb"]


def check(pattern: Pattern, expected: list[str]) -> None:
    indexed = PatternSet([pattern], NAMES)
    assert list(filter(indexed.matches, NAMES)) == expected, pattern
    assert indexed.unmatched == ([] if expected else [pattern])
    assert list(filter(PatternSet([pattern], []).matches, NAMES)) == expected, pattern


def test_globs_match_as_fnmatch_does() -> None:
    for glob in joined(["a", ".", "*", "?", "[", "]", "[!b]"], 4):
        check(glob, [name for name in NAMES if fnmatch.fnmatchcase(name, glob)])


def test_regular_expressions_match_as_re_does() -> None:
    texts = joined(["a", "b", r"\.", ".", "é", r"\.?", "a*", r"\.{0}", r"\.+", "|"], 3)
    for text in [*texts, r"a\.(?#comment)?b", r"(?i)a\.b", r"a\.(b|a)", r"a\w\.", r"a\.\Z"]:
        pattern = re.compile(text)
        check(pattern, list(filter(pattern.fullmatch, NAMES)))


@pytest.mark.parametrize("form", ["experts.{}.*", "*.{}.w", r"experts\.{}\..*"])
def test_a_pattern_is_tried_only_on_names_with_its_words(
    form: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    tried: list[str] = []
    monkeypatch.setattr(patterns, "_matcher_for", lambda _: lambda name: not tried.append(name))
    names = [f"experts.{number}.w" for number in range(1000)]
    texts = [form.format(number) for number in range(0, 1000, 10)]
    indexed = PatternSet([re.compile(text) if "\\" in text else text for text in texts], names)
    assert list(filter(indexed.matches, names)) == names[::10]
    assert len(tried) == 2 * len(texts)


def test_many_subtrees_take_one_walk() -> None:
    walks = []

    class Counted(dict[str, int]):
        def items(self):
            walks.append(self)
            return super().items()

    state = Counted({f"layers.{number}.state.step": number for number in range(100)})
    found = tree.subtrees(state, [f"layers.{number}.state" for number in range(100)])
    assert list(found.values()) == [{"step": number} for number in range(100)]
    assert len(walks) == 1
