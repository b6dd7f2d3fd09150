import numpy as np
import pandas as pd
import pytest
from PIL import Image

import petreid
from petreid.cropping.detector import FULL_IMAGE, DetectionResult
from petreid.data.schema import BOX_COLUMNS
from petreid.errors import InputError
from petreid.matching.gallery import SHORTLIST_SIZE, Gallery, compute_similarities, rerank_shortlist, select_top_indices
from petreid.matching.indexing import index_photos
from petreid.matching.result import Query
from petreid.matching.sheet import write_sheet
from tests import harness


@pytest.mark.parametrize("query_count", [1, 3])
def test_search_matches_naive_top_five(gallery_path, source_directory, model_directory, holdout_photos, query_count):
    model, query_paths = petreid.load_model(model_directory), holdout_photos[2][-query_count:]
    query_embeddings, scores = model.embed(query_paths), {}
    for animal_directory in source_directory.iterdir():
        rows = model.embed(animal_directory.iterdir())
        scores[animal_directory.name] = np.mean([max(query @ row for row in rows) for query in query_embeddings])
    matches = Gallery(gallery_path).search(query_paths, insist=True).matches
    assert [match.identity for match in matches] == sorted(scores, key=scores.get, reverse=True)[:5]
    assert [match.score for match in matches] == pytest.approx(sorted(scores.values())[:-6:-1], abs=1e-4)


def test_search_accepts_known_animal_and_rejects_most_impostors(gallery_path, source_directory, holdout_photos):
    gallery = Gallery(gallery_path)
    known = gallery.search(source_directory / "pet 4" / "1.jpg")
    assert (known.verdict, known.matches[0].identity) == ("likely match", "pet 4")
    assert known.matches[0].photos[0].path == str(source_directory / "pet 4" / "1.jpg")
    impostor_results = [gallery.search(photo, insist=True) for photos in holdout_photos[7:] for photo in photos[:3]]
    assert np.mean([result.verdict == "no confident match" for result in impostor_results]) >= 0.8
    assert all(len(result.matches) == 5 for result in impostor_results)
    strict = gallery.search(source_directory / "pet 4" / "1.jpg", false_alarms=0.001, top=50)
    assert (strict.verdict, len(strict.matches)) == ("uncalibrated", 7)


def test_threshold_is_rejected_when_gallery_impostors_exceed_it(model_directory, tmp_path):
    rng = np.random.default_rng(0)
    for animal_index in range(12):
        (animal_directory := tmp_path / "sheep" / str(animal_index)).mkdir(parents=True)
        Image.fromarray(rng.integers(200, 220, size=(96, 96), dtype=np.uint8)).save(animal_directory / "wool.png")
    index_photos(tmp_path / "sheep", tmp_path / "gallery", model=model_directory)
    threshold = Gallery(tmp_path / "gallery").threshold()
    assert threshold.score is None and "is not valid for this gallery" in threshold.basis


def test_reranking_changes_neither_scores_nor_verdicts(gallery_path, holdout_photos):
    gallery, reordered_count = Gallery(gallery_path), 0
    for photos in holdout_photos[:10]:
        plain, reranked = (gallery.search(photos[5], top=7, rerank=rerank, insist=True) for rerank in (False, True))
        assert sorted(plain.matches) == sorted(reranked.matches) and plain.verdict == reranked.verdict
        reordered_count += plain.matches != reranked.matches
    assert reordered_count


def test_rerank_shortlist_preserves_order_outside_shortlist():
    rows = np.random.default_rng(0).standard_normal((501, 8), np.float32)
    query, photos = np.split(rows / np.linalg.norm(rows, axis=1, keepdims=True), [1])
    nearest = np.argsort(-photos @ query[0])
    shortlist, remainder = np.split(nearest, [SHORTLIST_SIZE])
    order = select_top_indices(rerank_shortlist(query, photos, compute_similarities(query, photos))[0], 500)
    assert order[:50].tolist() == shortlist[petreid.rerank(query, photos[shortlist], top=50)[0]].tolist()
    assert order[SHORTLIST_SIZE:].tolist() == remainder.tolist()


def test_search_excludes_small_photo_unless_insist(gallery_path, holdout_photos):
    gallery, valid_photo = Gallery(gallery_path), holdout_photos[0][0]
    small_image = Image.open(holdout_photos[1][0]).resize((40, 40))
    with pytest.raises(InputError, match=r"resolution is too low.*--insist"):
        gallery.search(small_image)
    mixed = gallery.search([small_image, valid_photo])
    assert mixed.matches == gallery.search(valid_photo).matches and "Photo 1 was excluded" in mixed.warnings[0]
    assert "may match poorly" in gallery.search(small_image, insist=True).warnings[0]


def test_search_crops_query_if_model_was_trained_on_crops(pets, holdout_photos, tmp_path):
    """Without a detector, a query gets a center crop, and a gallery photo gets the box from its table."""
    trial = harness.run_test_trial(
        pets, tmp_path / "runs", {"method": "zero_shot", "crop": "soft", "detector.model": "none", "detector.margin": 0}
    )
    pair, wide = Image.new("RGB", (192, 96)), Image.new("RGB", (288, 96), "green")
    pair.paste(Image.open(holdout_photos[0][0]))
    pair.paste(Image.open(holdout_photos[1][0]), (96, 0))
    pair.save(tmp_path / "pair.png")
    wide.paste(Image.open(holdout_photos[1][0]), (96, 0))
    table = pd.DataFrame([(0, 0, 96, 96), (96, 0, 192, 96)], columns=BOX_COLUMNS)
    table = table.assign(path=str(tmp_path / "pair.png"), identity=["left", "right"])
    index_photos(table, tmp_path / "gallery", model=trial.path)
    gallery = Gallery(tmp_path / "gallery")
    result, uncropped = gallery.search(wide, insist=True), gallery.search(wide, crop=False, insist=True)
    best = result.matches[0]
    assert (best.identity, best.score) == ("right", pytest.approx(1, abs=1e-4))
    assert "No animal was found in Photo 1" in result.as_json()["warnings"][0]
    assert uncropped.matches[0].score < 0.95 and "No animal" not in str(uncropped.warnings)


def test_query_warns_about_multiple_animals():
    (warning,) = Query("lost.jpg", None, DetectionResult(FULL_IMAGE, 0.9, animal_count=2), None, used=True).warnings
    assert "lost.jpg shows 2 animals" in warning
    assert not list(Query("lost.jpg", None, DetectionResult(FULL_IMAGE, 0.9, animal_count=1), None, used=True).warnings)


def test_sheet_escapes_names_and_tolerates_missing_photo(gallery_path, source_directory, holdout_photos, tmp_path):
    (source_directory / "pet 0").rename(source_directory / "<b>Rex & co")
    index_photos(source_directory, gallery_path)
    (source_directory / "<b>Rex & co" / "1.jpg").unlink()
    write_sheet(Gallery(gallery_path).search(holdout_photos[0][0]), tmp_path / "sheet.html")
    page = (tmp_path / "sheet.html").read_text()
    assert "&lt;b&gt;Rex &amp; co" in page and "<b>Rex" not in page
    assert (page.count('src="data:image/jpeg'), page.count("No longer there")) == (5 * 4 - 1, 1)


def test_gallery_rejects_bad_input(gallery_path, holdout_photos, tmp_path):
    (tmp_path / "notes.jpg").write_text("not an image")
    for photos, options, message in [
        ([holdout_photos[0][0], tmp_path / "notes.jpg"], {}, "notes.jpg cannot be read"),
        (tmp_path / "missing.jpg", {}, "no such file"),
        ([], {}, "at least one photo"),
        (holdout_photos[0][0], {"false_alarms": 5}, "between 0 and 1"),
    ]:
        with pytest.raises(InputError, match=message):
            Gallery(gallery_path).search(photos, **options)
    with pytest.raises(InputError, match="no gallery"):
        Gallery(tmp_path)
    (gallery_path / "photos.arrow").write_bytes((gallery_path / "photos.arrow").read_bytes()[:-100])
    with pytest.raises(InputError, match="is damaged"):
        Gallery(gallery_path)
