"""Functions, arguments, flags, recipe keys and JSON keys work in every later release."""

import pytest

from tests.support import surface


@pytest.fixture(scope="module")
def current():
    return surface.current()


def lacking(wanted, present):
    gaps = {heading: words - present.get(heading, set()) for heading, words in wanted.items()}
    return {heading: sorted(words) for heading, words in gaps.items() if words}


def test_nothing_that_was_promised_is_gone(current):
    """An argument that was required may gain a default."""
    kept = {name: words | {w.partition("=")[0] for w in words} for name, words in current.items()}
    assert lacking(surface.promised(), kept) == {}


def test_nothing_is_promised_by_accident(current):
    remedy = "To promise these for good, run: python -m tests.support.surface"
    assert lacking(current, surface.promised()) == {}, remedy
