import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

from petreid.config.sections import DetectorSettings
from petreid.cropping.cropper import FILL_COLOR, Cropper, erase_animal, mask_outside_silhouette
from petreid.cropping.detector import Box
from petreid.cropping.huggingface import MASK_SIZE, Sam
from petreid.errors import InputError
from petreid.store.cache import Cache
from tests.cropping.small_sam import save_small_sam

BOX = Box(0.1, 0.2, 0.5, 0.7)
PIXELS = np.random.default_rng(0).integers(256, size=(200, 300, 3), dtype=np.uint8)


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "photo.png")
    return path


@pytest.fixture(scope="module")
def small_sam(tmp_path_factory):
    return save_small_sam(tmp_path_factory.mktemp("sam"))


def render_first_row(crop, table, cache, min_size=32, **settings):
    cropper = Cropper(crop, DetectorSettings(model="none", **settings), cache)
    cropper.prepare_detections(table)
    return np.asarray(cropper.render_row(next(table.itertuples()), min_size))


def test_soft_crop_is_the_box_with_its_margin(photo, make_table, cache):
    np.testing.assert_array_equal(render_first_row("soft", make_table(photo, box=BOX), cache), PIXELS[25:155, 12:168])


def test_soft_crop_falls_back_to_the_center_square(photo, make_table, cache):
    np.testing.assert_array_equal(render_first_row("soft", make_table(photo), cache), PIXELS[:, 50:250])
    without_table_boxes = render_first_row("soft", make_table(photo, box=BOX), cache, table_boxes=False)
    np.testing.assert_array_equal(without_table_boxes, PIXELS[:, 50:250])


def test_box_mask_fills_the_outside_of_the_box(photo, make_table, cache):
    expected = np.full_like(PIXELS, FILL_COLOR)
    expected[40:140, 30:150] = PIXELS[40:140, 30:150]
    np.testing.assert_array_equal(render_first_row("box_mask", make_table(photo, box=BOX), cache), expected)


def test_soft_crop_of_a_large_rotated_jpeg_is_upright_and_at_least_min_size(tmp_path, make_table, cache):
    upright, box = Image.new("RGB", (2400, 1600), "blue"), Box(0.1, 0.6, 0.3, 0.9)
    upright.paste("red", box.to_pixels(upright.size))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif)

    crop = render_first_row("soft", make_table(tmp_path / "rotated.jpg", box=box), cache, min_size=100, margin=0)

    assert 100 <= min(crop.shape[:2]) < 480
    assert crop.mean(axis=(0, 1)) == pytest.approx((255, 0, 0), abs=8)


def test_silhouette_and_erased_crops_keep_disjoint_pixels():
    silhouette = np.zeros((MASK_SIZE, MASK_SIZE), bool)
    silhouette[:128, 64:192] = True
    image = Image.new("RGB", (400, 100), "red")
    kept = np.asarray(mask_outside_silhouette(image, silhouette))
    erased = np.asarray(erase_animal(image, silhouette, Box(0.1, 0, 0.9, 0.8)))
    assert (kept[:49, 102:298] == (255, 0, 0)).all()
    assert (erased[55:] == (255, 0, 0)).all()
    assert ((kept == FILL_COLOR).all(axis=2) | (erased == FILL_COLOR).all(axis=2)).all()


def test_erase_animal_masks_an_animal_that_sam_or_the_detector_missed():
    background_mask = np.ones((MASK_SIZE, MASK_SIZE), bool)
    background_mask[:, 150:] = background_mask[60:170, 30:120] = False
    image = Image.fromarray(PIXELS)
    erased = np.asarray(erase_animal(image, background_mask, BOX))
    assert (erased[40:140, 30:150] == FILL_COLOR).all()
    np.testing.assert_array_equal(erased[:, 200:], PIXELS[:, 200:])
    assert (np.asarray(erase_animal(image, background_mask, None)) == FILL_COLOR).all()


def test_silhouette_is_segmented_once_per_photo_and_box(photo, make_table, cache, small_sam, monkeypatch):
    prompt_boxes, segment = [], Sam.segment_silhouette
    monkeypatch.setattr(
        Sam, "segment_silhouette", lambda *arguments: prompt_boxes.append(arguments[2]) or segment(*arguments)
    )
    table = make_table(photo, box=BOX)

    cold, warm = (render_first_row("silhouette", table, cache, segmenter=small_sam) for _ in range(2))
    render_first_row("erased", table, cache, segmenter=small_sam)
    render_first_row("silhouette", make_table(photo), cache, segmenter=small_sam)

    assert prompt_boxes == [BOX, Box.from_center_square((300, 200))]
    assert 0 < (cold == FILL_COLOR).all(axis=2).mean() < 1
    np.testing.assert_array_equal(cold, warm)
    np.testing.assert_array_equal(
        cold, render_first_row("silhouette", table, Cache.from_directory(cache.root / "0", 0), segmenter=small_sam)
    )


@pytest.mark.parametrize("crop", ["none", "soft", "box_mask", "silhouette", "erased"])
def test_crop_photos_matches_render_row(crop, photo, make_table, cache, small_sam):
    expected = render_first_row(crop, make_table(photo), cache, segmenter=small_sam)
    cropper = Cropper(crop, DetectorSettings(model="none", segmenter=small_sam), cache)
    by_path, by_image = cropper.crop_photos([photo, Image.fromarray(PIXELS)], 32)
    np.testing.assert_array_equal(by_path, expected)
    np.testing.assert_array_equal(by_image, expected)


def test_cropper_keys_depend_only_on_inputs_that_change_the_image(photo, make_table, cache, small_sam):
    def make_cropper(crop, **settings):
        return Cropper(crop, DetectorSettings(model="none", segmenter=small_sam, **settings), cache)

    croppers = [
        *map(make_cropper, ["none", "soft", "box_mask", "silhouette", "erased"]),
        make_cropper("soft", margin=0.3),
    ]
    assert len({cropper.key for cropper in croppers}) == len(croppers)
    assert make_cropper("box_mask", margin=0.3).key == make_cropper("box_mask").key
    rows = [next(table.itertuples()) for table in (make_table(photo), make_table(photo, box=BOX))]
    assert [len(set(map(make_cropper(crop).get_photo_key, rows))) for crop in ("none", "soft")] == [1, 2]


def test_cropper_rejects_an_invalid_detector_model(tmp_path, cache, small_sam, photo):
    messages = {"detr": "neither a directory nor", str(tmp_path): "no config.json", small_sam: "cannot be loaded"}
    for model, message in messages.items():
        with pytest.raises(InputError, match=f"detector.model: .*{message}"):
            next(Cropper("soft", DetectorSettings(model=model), cache).crop_photos([photo], 32))


def test_importing_the_cropper_does_not_import_torch():
    code = "import sys, petreid.cropping.cropper; print({'torch', 'transformers', 'ultralytics'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("quarter_turns", [1, 2, -1])
def test_soft_crop_turns_a_rotated_box_upright(photo, make_table, cache, quarter_turns):
    """The box is wider than the photo is high, so its unrotated rectangle is not what the crop may be clipped to."""
    table = make_table(photo, box=(-30 / 300, 80 / 200, 130 / 300, 120 / 200))
    padded = np.pad(PIXELS, ((0, 0), (30, 0), (0, 0)))
    padded[:, :30] = FILL_COLOR
    covered = PIXELS[20:180, 30:70] if quarter_turns % 2 else padded[80:120, :160]
    crop = render_first_row("soft", table.assign(box_angle=quarter_turns * np.pi / 2), cache, margin=0)
    np.testing.assert_allclose(crop.astype(int), np.rot90(covered, quarter_turns), atol=1)


def test_rotated_crop_matches_rotating_the_photo(tmp_path, make_table, cache):
    image = Image.fromarray(PIXELS[:20, :30]).resize((300, 200), Image.Resampling.BICUBIC)
    image.save(tmp_path / "smooth.png")
    table = make_table(tmp_path / "smooth.png", box=(0.3, 0.4, 0.7, 0.6)).assign(box_angle=0.5)
    expected = image.rotate(np.degrees(0.5), Image.Resampling.BICUBIC, center=(150, 100)).crop((72, 74, 228, 126))
    np.testing.assert_allclose(render_first_row("soft", table, cache).astype(int), expected, atol=1)


def test_masks_follow_a_rotated_box(photo, make_table, cache, small_sam, monkeypatch):
    table = make_table(photo, box=(70 / 300, 80 / 200, 230 / 300, 120 / 200)).assign(box_angle=np.pi / 2)
    is_kept = (render_first_row("box_mask", table, cache) == PIXELS).all(axis=2)
    assert is_kept[21:179, 131:169].all()
    assert is_kept.sum() == pytest.approx(160 * 40, rel=0.05)

    prompt_boxes, segment = [], Sam.segment_silhouette
    monkeypatch.setattr(Sam, "segment_silhouette", lambda *args: prompt_boxes.append(args[2]) or segment(*args))
    for angle in (0, np.pi / 2):
        render_first_row("silhouette", table.assign(box_angle=angle), cache, segmenter=small_sam)
    assert prompt_boxes[1] == pytest.approx((130 / 300, 0.1, 170 / 300, 0.9))


def test_photo_key_changes_only_with_a_rotation_or_a_color_conversion(photo, make_table, cache):
    def get_key(color_profiles=True, **columns):
        cropper = Cropper("soft", DetectorSettings(model="none"), cache, color_profiles=color_profiles)
        return cropper.get_photo_key(next(make_table(photo, box=BOX).assign(**columns).itertuples()))

    assert get_key() == get_key(box_angle=0.0, color_converted=False) == get_key(False, color_converted=True)
    assert get_key() == get_key(box_angle=np.nan, color_converted=np.nan)
    assert len({get_key(), get_key(box_angle=0.1), get_key(box_angle=0.2), get_key(color_converted=True)}) == 4
