"""Values, shapes and gradients are those of distrax 0.1.9."""

import json

import pytest

from policysample import distrax_compat
from tests.distrax_compat.grid import CASES, GOLDEN, answers
from tests.support import assert_close

QUICK = {"Categorical", "Uniform", "MultivariateNormalDiag", "Transformed by Block and Chain"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_the_grid(name):
    found, expected = answers(distrax_compat, name), json.loads(GOLDEN.read_text())[name]
    assert found.keys() == expected.keys()
    assert found.pop("shapes") == expected["shapes"]
    for reading, x in found.items():
        try:
            assert_close(x, expected[reading], 2e-5)
        except AssertionError as error:
            raise AssertionError(reading) from error
