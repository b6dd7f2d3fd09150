import pytest

from petreid.config.overrides import from_dotted, parse_assignments, to_dotted
from petreid.errors import InputError


def test_from_dotted_converts_strings_and_round_trips():
    assignments = ["dve.weight = 0.2", "dve.detach=true", "augment.views=4", "train.lr=3e-4", "train.steps=auto"]
    settings = from_dotted(parse_assignments(assignments))
    assert (settings.dve.weight, settings.dve.detach, settings.augment.views) == (0.2, True, 4)
    assert from_dotted(to_dotted(settings)) == settings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dve.wieght": 1}, "Did you mean 'dve.weight'"),
        ({"epochs": 1}, "Did you mean 'train.epochs'"),
        ({"dve": 1}, "no setting 'dve'"),
        ({"train.lr": "fast"}, "train.lr cannot be 'fast'"),
        ({"train.lr": "nan"}, "finite"),
        ({"dve.weight": "0,2"}, "dve.weight cannot be '0,2'"),
        ({"augment.views": "many"}, "integer.*or.*'unlimited'"),
        ({"arcface.margin": 28.6}, "arcface.margin cannot be 28.6"),
    ],
)
def test_from_dotted_names_the_invalid_setting(values, message):
    with pytest.raises(InputError, match=message):
        from_dotted(values)


@pytest.mark.parametrize("assignments", [["dve.weight"], ["=3"], ["seed=1", "seed=2"]])
def test_parse_assignments_rejects_malformed_or_conflicting_input(assignments):
    with pytest.raises(InputError):
        parse_assignments(assignments)
