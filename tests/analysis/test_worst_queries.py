import pytest

from petreid.analysis.loading import load_studies
from petreid.analysis.worst_queries import find_worst_queries
from tests.analysis.fake_sweep import BASE


@pytest.mark.parametrize("groups", [False, True])
def test_find_worst_queries_reproduces_the_scored_ranking(directory, sweep, groups):
    sweep.add_photos(sweep.add_trial(BASE, 42), groups=groups)
    ((trial,),) = (study.trials for study in load_studies(directory.path))
    failures = find_worst_queries(trial)
    assert failures[0].average_precision == trial.scores["test_ap"].min()
    assert len({failure.query["identity"] for failure in failures}) == 6
    for failure in failures:
        is_match = list(failure.top_results["identity"] == failure.query["identity"])
        assert [*is_match, True].index(True) + 1 == min(failure.first_match_rank, 6)
