import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.doctor.reduction.search import OutOfTime, fewest_needed, smallest_failing

CULPRITS = st.sets(st.integers(0, 39), min_size=1, max_size=4)


def patient_for(tests, judge):
    left = iter(range(tests))

    def limited(nodes):
        if next(left, None) is None:
            raise OutOfTime
        return judge(nodes)

    return limited


@given(CULPRITS)
def test_nodes_that_fail_only_together_are_all_that_is_left(culprits):
    found = smallest_failing(40, culprits.issubset)
    assert (found.nodes, list(found.suspects)) == (sorted(culprits), [max(culprits)])


@given(CULPRITS)
def test_the_first_of_several_faults_is_found(culprits):
    assert smallest_failing(40, culprits.intersection).nodes == [min(culprits)]


@pytest.mark.parametrize("culprit", [0, 2500, 4999])
def test_a_large_graph_takes_few_tests(culprit):
    assert smallest_failing(5000, patient_for(26, {culprit}.issubset)).nodes == [culprit]


@given(CULPRITS, st.integers(0, 8))
def test_a_search_that_is_cut_short_still_says_what_is_true(culprits, tests):
    found = smallest_failing(40, patient_for(tests, culprits.issubset))
    assert culprits.issubset(found.nodes)
    assert max(culprits) in found.suspects
    assert culprits.issubset(fewest_needed(40, patient_for(tests, culprits.issubset)))


@given(CULPRITS)
def test_only_the_needed_nodes_are_kept(culprits):
    assert fewest_needed(40, culprits.issubset) == sorted(culprits)
