"""Numbers in a call's arguments stay what JSON can carry."""

import pytest

from litcache.text.calls.cursor import MalformedCallError
from litcache.text.calls.literals import parse_literal


@pytest.mark.parametrize("text", ["1e999", "-1e999", '{"a": [2.5E400]}'])
def test_a_number_that_would_become_infinity_is_malformed(text):
    with pytest.raises(MalformedCallError):
        parse_literal(text)


@pytest.mark.parametrize(("text", "number"), [("1e308", 1e308), ("1" + "0" * 400, 10**400)], ids=["float", "integer"])
def test_a_large_number_is_kept(text, number):
    assert parse_literal(text) == number
