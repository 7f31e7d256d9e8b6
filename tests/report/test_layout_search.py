"""Searching for the best layout at each size within a budget."""

import itertools
import math
from statistics import fmean

import pytest

from scalability_report import InputError, search_layouts
from scalability_report.launch.search import Search
from tests.support.cost_model import make_cluster, replay

SIZES = (8, 16, 32)


def test_a_quarter_of_the_jobs_finds_the_best_whatever_the_order():
    shares = []
    for seed in range(3):
        cluster = make_cluster(seed, SIZES)
        tries, found = replay(search_layouts, cluster, seed=0)
        assert len(set(tries)) == len(tries) == sum(map(len, cluster.values())) // 4
        shares += found.values()
    assert fmean(share >= 0.97 for share in shares) >= 0.85
    assert replay(search_layouts, cluster, seed=1) == (tries, found)


def test_a_search_that_is_given_earlier_results_goes_on_where_it_stopped():
    cluster = make_cluster(0, SIZES)
    tries, _ = replay(search_layouts, cluster, seed=0, budget=0.1)
    search = Search({size: [layout for layout, _ in cluster[size]] for size in SIZES}, 0.1)
    for size in reversed(SIZES):
        for layout, speed in cluster[size]:
            if (size, *layout.items()) in tries[:12]:
                search.add(size, layout, speed)
    size, layout = next(search.next_tries())
    assert (size, *layout.items()) == tries[12]


def test_each_size_gets_one_try_however_small_the_budget():
    sizes = []
    candidates = {size: [{"a": 1}, {"a": 2}] for size in (1, 2, 4)} | {8: []}
    found = search_layouts(candidates, lambda size, _: sizes.append(size), budget=0.01)
    assert (sizes, found) == ([1, 2, 4], dict.fromkeys([1, 2, 4, 8]))
    assert search_layouts({}, max) == {}


def test_a_whole_budget_tries_each_distinct_layout_of_any_shape_once():
    layouts = [{}, {"a": None, 3: "x"}, {"a": [1, 2]}, {"a": True}, {"a": 0.5}, {"a": 0.5}]
    speeds = iter([1, math.nan, 0, 9, None])
    tries = []
    found = search_layouts({2: layouts}, lambda _, one: tries.append(one) or next(speeds), 1)
    assert len(tries) == 5
    assert found[2] is tries[3]


def test_the_peak_among_thousands_is_found_with_few_tries():
    layouts = [dict(zip("abc", row, strict=True)) for row in itertools.product(range(16), repeat=3)]

    def measure(_, one):
        return 1 / (1 + math.dist(list(one.values()), (3, 12, 9)) ** 2 / 50)

    assert search_layouts({1: layouts}, measure, 0.025) == {1: {"a": 3, "b": 12, "c": 9}}


@pytest.mark.parametrize(
    ("candidates", "speed", "budget", "expected"),
    [
        *(({1: [{}]}, 1, budget, "budget must be") for budget in (0, 25, math.nan, "1", True)),
        ([{"tp": 1}], 1, 1, "must be a dict"),
        ({"8": [{}]}, 1, 1, "A size"),
        ({8: {"tp": 1}}, 1, 1, "list of dicts"),
        ({8: None}, 1, 1, "list of dicts"),
        *(({1: [{}]}, speed, 1, "measure gave") for speed in (-1, "fast", math.inf)),
    ],
)
def test_bad_input_is_refused(candidates, speed, budget, expected):
    with pytest.raises(InputError, match=expected):
        search_layouts(candidates, lambda *_: speed, budget)
