import numpy as np
import pytest

from stabgap_pl.metrics.comparison import difference, holm

TRIALS = 1500


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("is_paired", [True, False])
def test_intervals_cover_the_true_difference_95_times_in_100(seeds, is_paired):
    draw, covered = np.random.default_rng(seeds), 0
    for _ in range(TRIALS):
        luck = draw.normal(0, 3, seeds) if is_paired else 0
        first, second = luck + draw.normal(7, 2, seeds), luck + draw.normal(5, 1, seeds)
        found = difference([*enumerate(first)], [*enumerate(second, 0 if is_paired else 100)])
        covered += found.low <= 2 <= found.high
    assert found.pairs == seeds * is_paired
    assert covered / TRIALS == pytest.approx(0.95, abs=0.02)


def test_welchs_interval_by_hand():
    # Equal variances of 1 and three runs a side give 4 degrees of freedom, for which t is 2.776.
    found = difference([(None, value) for value in (4, 5, 6)], [(None, value) for value in (1, 2, 3)])
    reach = 2.776445 * (2 / 3) ** 0.5
    assert (found.mean, found.pairs, found.low, found.high) == pytest.approx((3, 0, 3 - reach, 3 + reach))


@pytest.mark.parametrize(
    ("seeds", "pairs"), [([0, 1, 2, 3], 4), ([0, 1, 2, 9], 3), ([0, 1, 8, 9], 0), ([0, 0, 1, 2], 0), ([0, 1], 2)]
)
def test_runs_are_paired_where_most_have_a_partner(seeds, pairs):
    assert difference([*zip(seeds, (1, 4, 9, 16), strict=False)], [*enumerate((0, 1, 2, 3))]).pairs == pairs


def test_one_run_has_no_interval_and_equal_runs_do_not_differ():
    assert difference([(0, 5)], [(0, 3), (1, 4)]).p is None
    assert difference([(0, 5), (1, 6)], [(0, 5), (1, 6)]).p == 1


def test_a_lack_of_spread_is_no_certainty():
    assert difference([*enumerate([5] * 9)], [*enumerate([3] * 9)]).p is None  # the seed changed nothing
    assert difference([(0, 5.1), (1, 6.2), (2, 9.3)], [(0, 4.1), (1, 5.2), (2, 8.3)]).p == 0.25


def test_holm_counts_the_tests_that_are_not_given():
    assert holm([0.02, 0.001, 0.4], tests=5) == pytest.approx([0.08, 0.005, 1])
