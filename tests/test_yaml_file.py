import pytest

from afinar import InputError
from afinar.yaml_file import read_yaml


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps:\n\ta: 1\n", "Line 2 has a tab"),
        ("version:\xa01\nsteps: {}\n", "Line 1 has a no-break space"),
    ],
)
def test_a_character_that_looks_like_a_space_is_named(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        read_yaml(tmp_path / "a.yaml")


def test_a_boolean_with_an_anchor_stays_one(tmp_path):
    content = read_yaml(tmp_path / "a.yaml", "a: &flag true\nb: *flag").content
    assert repr(content) == "{'a': True, 'b': True}"
