import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import policysample as ps
from tests.support import assert_close, inf, nan, raises


@pytest.fixture
def ax():
    return Figure().subplots()


def test_bars_are_probabilities_and_dots_are_shares(ax):
    assert ps.plot.probabilities([0, np.log(3), -inf], [1, 1, 0, 0], ax=ax) is ax
    assert_close([bar.get_height() for bar in ax.patches], [0.25, 0.75, 0])
    assert_close(ax.lines[0].get_ydata(), [0.5, 0.5, 0])


def test_a_density_is_the_heads(ax):
    ps.plot.density(ps.normal, ps.normal.Params(np.ones(1), np.log([2.0])), [0.5, 1.5], ax=ax)
    x, y = ax.lines[0].get_data()
    assert_close(y, stats.norm(1, 2).pdf(x))
    assert x[0] < -4 < 6 < x[-1]


def test_ellipses_lie_at_their_distances(ax):
    mean, cov = np.array([1, -2]), np.array([[2, 1.2], [1.2, 1]])
    ps.plot.ellipses(mean, cov, sigmas=(1, 3), ax=ax)
    for line, sigma in zip(ax.lines, (1, 3), strict=True):
        gaps = line.get_xydata() - mean
        assert_close((gaps @ np.linalg.inv(cov) * gaps).sum(1), np.full(len(gaps), sigma**2))


def test_a_curve_is_the_mean_of_the_seeds_that_have_a_return(ax):
    ps.plot.learning_curve([1, 2, 3], [[nan, 2, 4], [nan, nan, 8]], label=r"$\cost$", ax=ax)
    assert_close(ax.lines[0].get_ydata(), [nan, 2, 6])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {2, 4, 8}
    ax.figure.draw_without_rendering()  # The label would not parse as mathematics.


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ax: ps.plot.probabilities(np.zeros((2, 2)), ax=ax), "one row"),
        (lambda ax: ps.plot.probabilities([0, 0], [-1], ax=ax), "samples must be classes"),
        (lambda ax: ps.plot.density(ps.categorical, np.zeros(2), ax=ax), "continuous"),
        (lambda ax: ps.plot.ellipses([0, 0], [[1, 2], [2, 1]], ax=ax), "positive semidefinite"),
        (lambda ax: ps.plot.learning_curve([1, 2], [1, 2, 3], ax=ax), "steps fit"),
    ],
)
def test_errors_name_the_cause(draw, message, ax):
    with raises(ValueError, message):
        draw(ax)
