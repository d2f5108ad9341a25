import pytest

from afinar.formats import table
from tests.fuzzing.parsers import PARSERS, Cases

pytestmark = pytest.mark.slow

CASES = 40


def test_every_format_is_fuzzed():
    assert table.FORMATS.keys() - {"h5"} <= PARSERS.keys()  # it shares Keras's


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_file_gives_a_result_or_our_own_error(name, tmp_path):
    cases = Cases(name, tmp_path)
    uses = len(cases.parser.uses)
    assert all(cases.refusals(sample) < uses for sample in cases.samples)
    refusals = [cases.refusals(cases.damaged(number)) for number in range(CASES)]
    assert min(refusals) < max(refusals), "some damage is harmless, and some is not"
