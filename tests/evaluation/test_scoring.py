import subprocess
import sys
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve
from sklearn.metrics.pairwise import cosine_similarity

from petreid.evaluation.scoring import compute_chance_metrics, score_trial, score_validation


def generate_trial(seed, photo_count=420, identity_count=30):
    """Return a split table and embeddings that cluster by identity and species. `day` and `group` have nulls."""
    rng = np.random.default_rng(seed)
    identities = rng.integers(identity_count, size=photo_count)
    table = pd.DataFrame(
        {
            "identity": identities.astype(str),
            "digest": np.arange(photo_count).astype(str),
            "source": np.where(identities % 2, "cats", "dogs"),
            "species": np.where(identities % 2, "cat", "dog"),
            "group": rng.choice(["v1", "v2", "v3", None], photo_count),
            "day": rng.choice(["2024-05-01", "2024-05-02", None], photo_count),
            "split": rng.choice(["train", "val", "query", "gallery", "gallery"], photo_count),
        }
    )
    rows = (
        rng.normal(size=(identity_count, 24))[identities]
        + rng.normal(size=(photo_count, 24))
        + 0.5 * (identities % 2)[:, None]
    )
    return table, {split: rows[table["split"] == split] for split in ("val", "query", "gallery")}


class DenseReference:
    """A naive reference implementation of the metrics, on dense matrices."""

    def __init__(self, table, embeddings, query="query", gallery="gallery"):
        self.query, self.gallery = table[table["split"] == query], table[table["split"] == gallery]
        self.similarity = cosine_similarity(embeddings[query], embeddings[gallery])
        self.impostor = ~self.is_same("identity")
        self.match = self.is_same("identity") & ~self.is_same("digest") & ~self.is_same("group")

    def is_known(self, column):
        return np.outer(self.query[column].notna(), self.gallery[column].notna())

    def is_same(self, column):
        return self.is_known(column) & np.equal.outer(
            *(rows[column].to_numpy(object) for rows in (self.query, self.gallery))
        )

    def compute_ap(self, match):
        return np.array(
            [
                average_precision_score(is_match[is_match | is_impostor], scores[is_match | is_impostor])
                if is_match.any()
                else np.nan
                for is_match, is_impostor, scores in zip(match, self.impostor, self.similarity, strict=True)
            ]
        )

    def get_pairs(self):
        used = self.match | (self.impostor & self.is_same("species"))
        return self.match[used], self.similarity[used]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("split", "compared_splits"), [("test", ("query", "gallery")), ("val", ("val", "val"))])
def test_score_trial_matches_reference_overall_and_across_days(seed, split, compared_splits):
    table, embeddings = generate_trial(seed)
    reference, scored = DenseReference(table, embeddings, *compared_splits), score_trial(table, embeddings)
    ap = reference.compute_ap(reference.match)
    other_day = reference.compute_ap(reference.match & reference.is_known("day") & ~reference.is_same("day"))

    np.testing.assert_allclose(scored.arrays[f"{split}_ap"], ap)
    assert scored.metrics[f"{split}_map"] == pytest.approx(np.nanmean(ap))
    assert scored.metrics[f"{split}_unmatched"] == np.isnan(ap).sum()
    assert scored.metrics[f"{split}_other_day_map"] == pytest.approx(np.nanmean(other_day))
    assert scored.metrics[f"{split}_other_day_queries"] == np.isfinite(other_day).sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("split", "compared_splits"), [("test", ("query", "gallery")), ("val", ("val", "val"))])
def test_source_scores_equal_those_of_the_source_without_the_others(seed, split, compared_splits):
    table, embeddings = generate_trial(seed)
    metrics = score_trial(table, embeddings).metrics
    for source, rows in table.groupby("source"):
        own = {name: array[table["source"][table["split"] == name] == source] for name, array in embeddings.items()}
        reference, alone = DenseReference(rows, own, *compared_splits), score_trial(rows, own).metrics
        assert metrics[f"{split}_map/{source}"] == pytest.approx(np.nanmean(reference.compute_ap(reference.match)))
        for name in ("rank1", "rank5", "queries", "animals", "chance_map", "chance_rank1"):
            assert metrics[f"{split}_{name}/{source}"] == pytest.approx(alone[f"{split}_{name}"])


def test_source_with_one_animal_has_no_score():
    table, embeddings = generate_trial(0)
    metrics = score_trial(table.assign(source=np.where(table["identity"] == "3", "one", "rest")), embeddings).metrics
    assert (metrics["test_map/one"], metrics["test_animals/one"]) == (None, 0)
    assert metrics["test_map/rest"] > 0


@pytest.mark.parametrize("seed", range(3))
def test_chance_metrics_equal_the_mean_over_all_rankings(seed):
    table, embeddings = generate_trial(seed, photo_count=40, identity_count=5)
    reference, metrics = DenseReference(table, embeddings), compute_chance_metrics(table)
    precisions, hits = [], []
    for is_match, is_impostor in zip(reference.match, reference.impostor, strict=True):
        if match_count := is_match.sum():
            ranks = np.array(list(combinations(range(1, match_count + is_impostor.sum() + 1), match_count)))
            precisions.append((np.arange(1, match_count + 1) / ranks).mean())
            hits.append((ranks[:, 0] == 1).mean())
    assert metrics["test_chance_map"] == pytest.approx(np.mean(precisions))
    assert metrics["test_chance_rank1"] == pytest.approx(np.mean(hits))
    assert metrics["test_animals"] == reference.query["identity"][reference.match.any(axis=1)].nunique()


@pytest.mark.parametrize("seed", range(3))
def test_all_pairs_verification_matches_scikit_learn(seed):
    table, embeddings = generate_trial(seed)
    genuine, scores = DenseReference(table, embeddings).get_pairs()
    far, tar, _ = roc_curve(genuine, scores, drop_intermediate=False)

    scored = score_trial(table, embeddings)

    assert scored.metrics["test_impostors"] == (~genuine).sum()
    assert scored.metrics["test_auc"] == pytest.approx(roc_auc_score(genuine, scores), abs=1e-6)
    assert scored.metrics["test_eer"] == pytest.approx(brentq(lambda x: 1 - x - np.interp(x, far, tar), 0, 1))
    assert scored.metrics["test_tar_1e2"] == tar[far <= 0.01].max()
    assert scored.metrics["test_tar_1e3"] == tar[far <= 0.001].max()
    assert scored.arrays["test_roc_tar"].tolist() == [
        tar[far <= max_far].max() for max_far in scored.arrays["test_roc_far"]
    ]


def test_balanced_verification_samples_one_impostor_per_match_deterministically():
    table, embeddings = generate_trial(0)
    metrics = score_trial(table, embeddings).metrics
    assert 100 <= metrics["test_balanced_impostors"] == DenseReference(table, embeddings).match.sum() < 1000
    assert metrics["test_balanced_auc"] == pytest.approx(metrics["test_auc"], abs=0.02)
    assert metrics["test_balanced_tar_1e2"] is not None
    assert metrics["test_balanced_tar_1e3"] is None
    assert score_trial(table, embeddings).metrics == metrics


@pytest.mark.parametrize("has_species", [True, False])
def test_verification_is_at_chance_for_species_only_embeddings(has_species):
    table, _ = generate_trial(0)
    rows = pd.get_dummies(table["species"]).to_numpy(float)
    embeddings = {split: rows[table["split"] == split] for split in ("val", "query", "gallery")}
    metrics = score_trial(table if has_species else table.assign(species=None), embeddings).metrics
    for name in ("test", "test_balanced"):
        assert (metrics[f"{name}_auc"], metrics[f"{name}_eer"], metrics[f"{name}_tar_1e2"]) == (0.5, 0.5, 0)


def test_open_set_rate_matches_exhaustive_threshold_search():
    table, embeddings = generate_trial(1, photo_count=700, identity_count=90)
    reference = DenseReference(table, embeddings)
    max_match_scores, max_impostor_scores = (
        np.where(mask, reference.similarity, -np.inf).max(axis=1) for mask in (reference.match, reference.impostor)
    )
    metrics = score_trial(table, embeddings).metrics
    for name, rate in {"1e1": 0.1, "1e2": 0.01}.items():
        allowed = [threshold for threshold in max_match_scores if (max_impostor_scores >= threshold).mean() <= rate]
        found = max(
            ((max_match_scores >= threshold) & (max_match_scores > max_impostor_scores))[
                reference.match.any(axis=1)
            ].mean()
            for threshold in allowed
        )
        assert metrics[f"test_found_{name}"] == pytest.approx(found)


def test_symmetric_split_excludes_self_matches_and_counts_pairs_once():
    table, embeddings = generate_trial(0)
    val = table[table["split"] == "val"]
    both = pd.concat([val, val.assign(split="query"), val.assign(split="gallery")])
    metrics = score_trial(both, dict.fromkeys(embeddings, embeddings["val"])).metrics
    assert metrics["test_map"] == metrics["val_map"] == score_validation(embeddings["val"], val).metrics["val_map"] < 1
    assert metrics["test_impostors"] == (~DenseReference(table, embeddings, "val", "val").get_pairs()[0]).sum() // 2


def test_score_trial_handles_refit_and_omits_inapplicable_metrics():
    table, embeddings = generate_trial(0)
    table = table[table["split"] != "val"].assign(day=None, source="pets")
    metrics = score_trial(table, embeddings | {"val": np.empty((0, 24))}).metrics
    assert not any(value for name, value in metrics.items() if name.startswith("val"))
    assert metrics["val_map"] is None
    assert metrics["test_map"] > 0
    assert not [name for name in metrics if "/" in name or "day" in name]


def test_scoring_does_not_import_slow_packages():
    code = "import sys, petreid.evaluation.scoring; print({'scipy', 'sklearn', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
