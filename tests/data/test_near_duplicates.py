import json
import re
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import combinations
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

from petreid import InputError
from petreid.config.sections import SplitSettings
from petreid.data import file_scan
from petreid.data.splits import split_photos, summarize_dataset
from petreid.data.thumbnails import ThumbnailIndex, encode_thumbnail
from petreid.evaluation.scoring import score_trial
from tests.data.datasets import get_identities, read_sources, split_sources, write_animal_photos

START_TIME = datetime(2024, 3, 1, 9, 41, 7)


def render_scene(seed, size=(160, 120)):
    """Return a smooth random image that is determined by `seed`."""
    return Image.frombytes("RGB", (8, 6), Random(str(seed)).randbytes(144)).resize(size, Image.Resampling.BICUBIC)


def save_photo(image, path, seconds=None, quality=90, **tags):
    """Save a JPEG that was captured `seconds` after `START_TIME`. `tags` are EXIF tags by name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif.update({ExifTags.Base[name]: value for name, value in tags.items()})
    if seconds is not None:
        timestamp = f"{START_TIME + timedelta(seconds=seconds):%Y:%m:%d %H:%M:%S}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = timestamp
    image.save(path, "JPEG", quality=quality, exif=exif)
    return str(path)


def shift_image(image, pixels):
    return image.crop((pixels, 0, image.width, image.height))


def paste_animal(background, seed, position, size=(40, 30)):
    image = background.copy()
    image.paste(render_scene(seed, size), position)
    return image


def write_table(path, rows, columns):
    pd.DataFrame(rows, columns=columns).to_csv(path, index=False)
    return path


def list_groups(table):
    """Return the sorted file stems of each group."""
    rows = table.drop_duplicates(["path", "identity"])
    return sorted(sorted(Path(path).stem for path in paths) for _, paths in rows.groupby(["identity", "group"])["path"])


@pytest.fixture(scope="module")
def other_animals(tmp_path_factory):
    """A source with enough animals for a split, and no near-duplicates."""
    return write_animal_photos(tmp_path_factory.mktemp("others"), range(8), photos=2)


@pytest.fixture
def find_groups(other_animals):
    return lambda source, **settings: list_groups(split_sources(other_animals, f"{source},use=train", **settings).table)


EDITS = {
    "resized": lambda image: image.resize((70, 52)),
    "enlarged": lambda image: image.resize((1203, 901)),
    "squashed": lambda image: image.resize((64, 64)),
    "recompressed": lambda image: image,
    "grayscale": lambda image: image.convert("L"),
    "darkened": lambda image: image.point(lambda value: 0.9 * value),
    "cropped": lambda image: shift_image(image, 3),
    **{method.name.lower(): lambda image, method=method: image.transpose(method) for method in Image.Transpose},
}


def test_edited_copies_are_grouped_with_their_originals(tmp_path, find_groups):
    for name, edit in EDITS.items():
        save_photo(render_scene(name), tmp_path / "Rex" / f"{name}.jpg")
        save_photo(edit(render_scene(name)), tmp_path / "Rex" / f"{name} copy.jpg", quality=50)
    assert find_groups(tmp_path) == sorted([name, f"{name} copy"] for name in EDITS)


def test_setting_selects_the_near_duplicates_to_group(tmp_path, find_groups):
    for name, image in {"a": render_scene(0), "b": EDITS["resized"](render_scene(0))}.items():
        save_photo(image, tmp_path / "Rex" / f"{name}.jpg")
    for index in range(2):
        save_photo(render_scene(index + 1), tmp_path / "Rex" / f"clip7_{index}.jpg")
    assert find_groups(tmp_path) == [["a", "b"], ["clip7_0", "clip7_1"]]
    assert find_groups(tmp_path, near_duplicates="copies") == [["a", "b"]]
    assert find_groups(tmp_path, near_duplicates="none") == []


@pytest.mark.parametrize(
    ("template", "is_clip"),
    [
        ("2025040{clip}093214_20250401093754_00{frame}8_cls0", True),
        ("J4{clip}_2025.03.2709_37_33_manual_00000{frame}_obj{frame}_cls0", True),
        ("328-{clip}-10-6({frame})", True),
        ("VID_2024010{clip}_101500.mp4_frame{frame}", True),
        ("clip{clip}-{frame}", True),
        ("v{clip}_f00{frame}", True),
        ("{word}_frame_{frame}", True),
        ("frame{frame}_video{clip}", True),
        ("walk{clip}_frame{frame}_x{frame}0_y7", True),
        ("IMG_2024010{clip}_10150{frame}", True),
        ("{word}_jpg.rf.{frame}123456789abcdef0123456789abcdef", True),
        ("IMG_00{clip}{frame}", False),
        ("rex_{clip}{frame}", False),
        ("Rex ({clip}{frame})", False),
        ("frame_00{clip}{frame}", False),
        ("video_{clip}{frame}", False),
        ("rex_{word}_{frame}", False),
        ("2024-01-0{clip}_{frame}", False),
        ("IMG-2024010{clip}-WA000{frame}", False),
        ("WhatsApp Image 2024-01-05 at 12.3{clip}.56 ({frame})", False),
        ("IMG_2024010{clip}_00000{frame}", False),
        ("cam{clip}_{frame}", False),
        ("batch{clip}_{frame}", False),
    ],
)
def test_names_alone_group_only_the_frames_of_a_clip(tmp_path, find_groups, template, is_clip):
    clips = [
        [template.format(clip=clip, word=word, frame=frame) for frame in (1, 2, 3)]
        for clip, word in ((1, "left"), (2, "right"))
    ]
    for name in [*clips[0], *clips[1]]:
        save_photo(render_scene(name), tmp_path / "Rex" / f"{name}.jpg")
    assert find_groups(tmp_path) == (clips if is_clip else [])


def test_directory_names_a_clip_but_the_animal_does_not(tmp_path, find_groups):
    rows = [("clip_07/1.jpg", "Rex"), ("clip_07/2.jpg", "Rex"), ("other/3.jpg", "Rex"), ("other/4.jpg", "Rex")]
    rows += [(f"{name}_{index}.jpg", name) for name in ("20190101123456", "track12") for index in range(2)]
    for path, _ in rows:
        save_photo(render_scene(path), tmp_path / path)
    assert find_groups(write_table(tmp_path / "labels.csv", rows, ["path", "identity"])) == [["1", "2"]]


def test_name_prefix_is_a_clip_if_its_photos_share_their_lighting(tmp_path, find_groups):
    clips = [[f"b{clip}_{frame}" for frame in range(3)] for clip in range(3)]
    for names, tint in zip(clips, ("orange", "teal", "black"), strict=True):
        for name in names:
            image = Image.blend(render_scene(name), Image.new("RGB", (160, 120), tint), 0.4)
            save_photo(image, tmp_path / "Rex" / f"{name}.jpg")
    assert find_groups(tmp_path) == clips


def test_consecutive_names_group_frames_that_move_further(tmp_path, find_groups):
    for index, name in enumerate(["IMG_0007", "IMG_0008", "IMG_0009"]):
        save_photo(render_scene(0, (200, 120)).crop((9 * index, 0, 160 + 9 * index, 120)), tmp_path / f"Rex/{name}.jpg")
    save_photo(render_scene(1), tmp_path / "Rex/IMG_0010.jpg")
    assert find_groups(tmp_path) == [["IMG_0007", "IMG_0008", "IMG_0009"]]


@pytest.mark.parametrize(
    ("seconds", "tags", "expected"),
    [
        ([0, 0, 2, 40, 3600, 3600], {}, [["0", "1", "2"], ["4", "5"]]),
        ([0, 1, 30], {"Software": "Editor", "Make": "Canon"}, [["0", "1"]]),
        ([0, 1, 2], {"Software": "Editor"}, []),
        ([0, 0, 0], {}, []),
        ([53, 53, 86453, 86453], {}, []),
    ],
    ids=["bursts", "edited", "stamped by an editor", "constant", "whole minutes"],
)
def test_capture_times_group_bursts(tmp_path, find_groups, seconds, tags, expected):
    for index, offset in enumerate(seconds):
        save_photo(render_scene(index), tmp_path / "Rex" / f"{index}.jpg", offset, **tags)
    assert find_groups(tmp_path) == expected


def test_times_in_a_table_group_bursts(tmp_path, find_groups):
    times = ["2024-03-01 09:41:07", "2024-03-01 09:41:09", "2024-03-01 09:50:00"]
    rows = [
        (save_photo(render_scene(time), tmp_path / f"{index}.jpg"), "Rex", time) for index, time in enumerate(times)
    ]
    assert find_groups(write_table(tmp_path / "labels.csv", rows, ["path", "identity", "timestamp"])) == [["0", "1"]]


def test_copy_merges_the_groups_that_a_table_gives(tmp_path, find_groups):
    images = [render_scene(0), render_scene(1), EDITS["resized"](render_scene(1)), *map(render_scene, (3, 4, 5))]
    paths = [save_photo(image, tmp_path / f"{index}.jpg") for index, image in enumerate(images)]
    rows = [(path, "Rex", f"visit {index // 2}") for index, path in enumerate(paths)]
    table_path = write_table(tmp_path / "labels.csv", rows, ["path", "identity", "group"])
    assert find_groups(table_path) == [["0", "1", "2", "3"], ["4", "5"]]


@pytest.mark.parametrize("has_boxes", [False, True])
def test_fixed_camera_links_no_distinct_photos(tmp_path, has_boxes):
    rng, rows, size = Random(0), [], (24, 18) if has_boxes else (80, 60)
    for index in range(32):
        position = (rng.randrange(240), rng.randrange(180))
        image = paste_animal(render_scene("background", (320, 240)), index, position, size)
        rows.append((save_photo(image, tmp_path / f"IMG_{index}.jpg"), index // 4, *position, *size))
    columns = ["path", "identity", "x", "y", "w", "h"][: 6 if has_boxes else 2]
    result = split_sources(write_table(tmp_path / "labels.csv", [row[: len(columns)] for row in rows], columns))
    assert (list_groups(result.table), result.skipped) == ([], [])


def test_boxes_are_compared_by_their_content_and_decoded_once(tmp_path, find_groups, monkeypatch):
    rows = [
        (save_photo(paste_animal(render_scene(name), animal, (x, 8)), tmp_path / f"{name}.jpg"), "Rex", x, 8, 40, 30)
        for name, animal, x in (("a", 0, 8), ("b", 0, 96), ("c", 1, 8))
    ]
    table_path = write_table(tmp_path / "labels.csv", rows, ["path", "identity", "x", "y", "w", "h"])
    assert find_groups(table_path) == [["a", "b"]]
    monkeypatch.delattr(file_scan, "_encode_boxes")
    assert find_groups(table_path) == [["a", "b"]]


def test_animals_with_their_own_boxes_in_group_photos_are_not_duplicates(tmp_path):
    rng = Random(0)
    herds = [rng.sample(range(12), 3) for _ in range(40)] + [[index // 2] for index in range(24)]
    rows = [
        (save_photo(render_scene(index), tmp_path / f"{index}.jpg"), animal, 50 * position, 0, 50, 120)
        for index, herd in enumerate(herds)
        for position, animal in enumerate(herd)
    ]
    photos = read_sources(write_table(tmp_path / "labels.csv", rows, ["path", "identity", "x", "y", "w", "h"]))
    result = split_photos(photos, SplitSettings())
    table = result.table.assign(side=result.table["split"].replace("query", "gallery"))
    assert table["identity"].nunique() == 12
    assert table.groupby("path")["side"].nunique().max() == 1
    training_rows = photos.table[photos.table["identity"].isin(get_identities(table, "train"))]
    assert (table["split"] == "train").sum() == len(training_rows)
    assert all(file.reason.startswith("it shows both") for file in result.skipped)
    assert summarize_dataset(photos, result)["photos"] == len(table)


def test_resized_copy_of_a_source_is_rejected(tmp_path):
    for index in range(16):
        save_photo(render_scene(index), tmp_path / f"large/{index // 2}/{index}.jpg")
        save_photo(EDITS["resized"](render_scene(index)), tmp_path / f"small/{index // 2}/{index}.jpg")
    with pytest.raises(InputError, match="given twice"):
        split_sources(tmp_path / "large", tmp_path / "small")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Two sources with near-duplicates of every kind, some under another animal, and the scene of each path."""
    root, rng, scene_by_path = tmp_path_factory.mktemp("scenes"), Random(0), {}
    directories = [root / source / f"{source}{animal}" for source in ("cat", "dog") for animal in range(18)]
    for scene in range(7 * len(directories)):
        directory, image = directories[scene // 7], render_scene(scene)
        kind = rng.choice(["single", "single", "copy", "clip", "burst", "misfiled"])
        if kind == "clip":
            paths = [save_photo(render_scene((scene, n)), directory / f"video{scene}_{n}.jpg") for n in range(3)]
        elif kind == "burst":
            frames = [(render_scene((scene, n)), directory / f"{rng.getrandbits(32)}.jpg") for n in range(3)]
            paths = [save_photo(*frame, 1000 * scene + n) for n, frame in enumerate(frames)]
        else:
            paths = [save_photo(image, directory / f"{rng.getrandbits(32)}.jpg")]
        if kind in ("copy", "misfiled"):
            destination = rng.choice(directories) if kind == "misfiled" else directory
            edit = EDITS[rng.choice(["resized", "squashed", "recompressed", "cropped", "rotate_90"])]
            paths.append(save_photo(edit(image), destination / f"{rng.getrandbits(32)}.jpg", quality=60))
        scene_by_path |= dict.fromkeys(paths, scene)
    return read_sources(root / "cat", root / "dog"), scene_by_path


@pytest.mark.parametrize("seed", range(12))
def test_no_photo_or_near_copy_is_on_both_sides_of_any_comparison(scenes, seed):
    photos, scene_by_path = scenes
    folds = 1 + 2 * (seed % 2)
    settings = SplitSettings(
        seed=seed, test=0.3, queries=("half", "one", "all")[seed % 3], folds=folds, fold=seed // 2 % folds
    )
    table = split_photos(photos, settings).table
    table["scene"] = table["path"].map(scene_by_path)
    split_rows = {split: table[table["split"] == split] for split in ("train", "val", "query", "gallery")}
    for first, second in combinations(split_rows, 2):
        if (first, second, settings.queries) != ("query", "gallery", "all"):
            assert not set(split_rows[first]["scene"]) & set(split_rows[second]["scene"]), (first, second)

    # Validation compares each photo with all others, except for those of its animal and group.
    val_rows = split_rows["val"].assign(unit=table["identity"] + table["group"].fillna(table["path"]))
    assert val_rows.groupby("scene")["unit"].nunique().max() == 1
    test_rows = table[table["split"].isin(["query", "gallery"])]
    assert test_rows.groupby("scene")["identity"].nunique().max() == 1

    # The similarity is 0.6 within a scene, -0.2 for the animal's other photos and 0 for other animals, so any ranking
    # or verification pair within one scene would raise a score above 0.
    scene_codes, animal_codes = (pd.get_dummies(test_rows[key]).to_numpy(float) for key in ("scene", "identity"))
    embeddings = {
        split: np.hstack([scene_codes, sign * animal_codes / 2])[test_rows["split"] == split] / np.sqrt(1.25)
        for split, sign in (("query", 1), ("gallery", -1))
    }
    metrics = score_trial(test_rows, embeddings).metrics
    assert (metrics["test_rank1"], metrics["test_auc"]) == (0, 0)


@pytest.mark.parametrize("seed", range(4))
def test_test_photos_do_not_affect_training_or_validation_rows(scenes, seed):
    photos, _ = scenes
    table = split_photos(photos, SplitSettings(seed=seed)).table
    is_test = photos.table["identity"].isin(get_identities(table, "query", "gallery"))
    thumbnails = photos.table["thumbnail"].copy()
    thumbnails[is_test] = [encode_thumbnail(render_scene(("other", index))) for index in range(is_test.sum())]
    edited = split_photos(replace(photos, table=photos.table.assign(thumbnail=thumbnails)), SplitSettings(seed=seed))
    pd.testing.assert_frame_equal(*(rows.query("split in ('train', 'val')") for rows in (table, edited.table)))


def test_groups_contain_only_one_scene(scenes):
    photos, scene_by_path = scenes
    table = split_photos(photos, SplitSettings()).table
    assert table["path"].map(scene_by_path).groupby(table["group"]).nunique().max() == 1


@pytest.mark.parametrize("near_duplicates", ["all", "none"])
def test_saved_split_is_not_regrouped(scenes, tmp_path, near_duplicates):
    sources = scenes[0].sources.values()
    saved = split_sources(*sources, near_duplicates=near_duplicates)
    saved.table.to_parquet(tmp_path / "saved.parquet")
    loaded = split_sources(tmp_path / "saved.parquet")
    assert (loaded.cohort, loaded.skipped) == (saved.cohort, [])
    assert any("from the same moment" in note for note in loaded.notes) == (near_duplicates == "none")


def test_published_queries_exclude_only_copies(tmp_path):
    write_animal_photos(tmp_path / "train", "ABCD")
    for animal in "XY":
        image = render_scene(animal)
        save_photo(image, tmp_path / "query" / animal / "a.jpg")
        save_photo(EDITS["resized"](image), tmp_path / "gallery" / animal / "b.jpg")
        save_photo(shift_image(image, 5), tmp_path / "gallery" / animal / "c.jpg")
    result = split_sources(tmp_path)
    assert list_groups(result.table) == [["a", "b"]] * 2
    assert result.table["split"].value_counts()[["query", "gallery"]].tolist() == [2, 4]
    assert any("2 queries can match a photo from the same moment" in note for note in result.notes)


def test_search_finds_every_copy_among_many_images():
    rng = np.random.default_rng(0)
    originals = rng.integers(40, 216, size=(10_000, 268))
    copies = originals[:500] + rng.integers(-2, 3, size=(500, 268))
    index = ThumbnailIndex(map(bytes, np.concatenate([originals, copies]).astype(np.uint8)))
    pairs = index.find_candidates(np.arange(10_500), np.zeros(10_500, int), window=8, max_bits=10)
    assert set(map(tuple, pairs.tolist())) >= {(number, 10_000 + number) for number in range(500)}
    assert len(pairs) < 1000


def test_data_command_lists_groups_with_their_reasons(run_cli, tmp_path):
    write_animal_photos(tmp_path, range(8))
    paths = [save_photo(render_scene(0, (size, size)), tmp_path / "3" / f"{size}px.jpg") for size in (50, 99)]
    expected = {"identity": "3", "reasons": ["resized or recompressed copies"], "paths": paths}
    assert json.loads(run_cli("data", tmp_path, "--json").out)["groups"] == [expected]
    assert "3: 50px.jpg and 99px.jpg (resized or recompressed copies)" in run_cli("data", tmp_path).out


def test_error_names_the_setting_if_every_animal_is_one_clip(tmp_path):
    for index in range(16):
        save_photo(render_scene(index), tmp_path / f"cow{index // 2}" / f"video_900{index // 2}_frame{index}.jpg")
    with pytest.raises(InputError, match=r"16 photos are grouped as near-duplicates.*split\.near_duplicates"):
        split_sources(tmp_path)


@pytest.mark.parametrize("name", ["MPDD", "Lion_Data_Zero"])
def test_published_benchmarks_are_unchanged(real_data, name):
    photos = read_sources(real_data / name)
    grouped, ungrouped = (split_photos(photos, SplitSettings(near_duplicates=value)) for value in ("all", "none"))
    assert (list_groups(grouped.table), grouped.skipped, grouped.cohort) == ([], [], ungrouped.cohort)


def test_cattle_clips_are_groups(real_data):
    table = split_sources(real_data / "Cattle").table
    stems = table["path"].map(lambda path: Path(path).stem)
    clips = stems.str.extract(re.compile(r"(.*?)(?:_\d+(?:_obj\d+)?_cls0|\(\d+\))$"))[0]
    units = table["group"].fillna(table["digest"])
    assert clips.count() > 3300
    assert units.groupby([table["identity"], clips]).nunique().eq(1).mean() > 0.98
    assert units.groupby(table["identity"]).nunique().min() >= 4
