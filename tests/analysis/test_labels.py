from hypothesis import given, settings
from hypothesis import strategies as st

from petreid.analysis.labels import MAX_LABEL_LENGTH, make_row_labels, shorten_labels
from tests.analysis.fake_sweep import BASE, ZERO_SHOT, make_dve_settings


def test_make_row_labels_names_the_varied_settings():
    labels = make_row_labels(
        [ZERO_SHOT, BASE, make_dve_settings(3, 0.2), make_dve_settings(6, 0.2)], BASE, ["zero_shot"]
    )
    assert labels == ["zero_shot", "dve.weight=0", "dve.block=3 weight=0.2", "dve.block=6 weight=0.2"]


def test_make_row_labels_omits_settings_that_a_method_implies():
    rows = [BASE | {"method": "resnet", "backbone": "resnet50"}, BASE, make_dve_settings(3, 0.2)]
    assert make_row_labels(rows, BASE, ["zero_shot"]) == ["resnet", "dual_stream", "dual_stream dve.weight=0.2"]


def test_make_row_labels_names_only_the_overrides_of_an_ablation():
    changes = [{"loss": "triplet"}, {"train.lr": 0.1}, {"train.steps": 5}, {"backbone": "tiny"}]
    labels = make_row_labels([BASE, *(BASE | change for change in changes)], BASE, ["zero_shot"])
    assert labels == ["dual_stream", "loss=triplet", "train.lr=0.1", "train.steps=5", "backbone=tiny"]


def test_make_row_labels_adds_digits_to_distinguish_close_values():
    rows = [BASE | {"train.lr": lr} for lr in (0.00012341, 0.00012342, 0.0056789)]
    assert make_row_labels(rows, BASE, ["zero_shot"]) == [
        "train.lr=0.00012341",
        "train.lr=0.00012342",
        "train.lr=0.00568",
    ]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.sampled_from(["method", "loss", "a.x", "b.x"]), st.sampled_from("pq")), max_size=8))
def test_make_row_labels_returns_unique_nonempty_labels(changes):
    labels = make_row_labels([BASE | change for change in changes], BASE, ["zero_shot"])
    assert all(labels)
    assert len(set(labels)) == len(changes)


def test_shorten_labels_gives_search_points_names_that_are_stable_across_studies():
    points = [
        BASE | dict.fromkeys(["train.backbone_lr", "neck.dropout", "arcface.margin", "a.b"], n / 7) for n in (1, 2, 3)
    ]

    def make_short_labels(rows):
        return shorten_labels(make_row_labels(rows, BASE, ["zero_shot"]), rows)

    base, *point_labels = make_short_labels([BASE, *points])
    assert base == "dual_stream"
    assert all(len(label) == len("point 3fa2") for label in point_labels)
    assert make_short_labels(points[1:]) == point_labels[1:]


def test_shorten_labels_keeps_a_label_with_one_long_value():
    rows = [BASE, BASE | {"backbone": "vit_base_patch14_reg4_dinov2.lvd142m", "train.lr": 0.01, "train.steps": 5}]
    labels = make_row_labels(rows, BASE, ["zero_shot"])
    assert len(labels[1]) > MAX_LABEL_LENGTH
    assert shorten_labels(labels, rows) == labels
