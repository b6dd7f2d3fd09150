"""`petreid crop`: runs the detector on photos, and previews the crops."""

import json
from typing import Annotated

from typer import Argument, Option

from petreid.cli import options
from petreid.console import print_message
from petreid.errors import InputError


def command(
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH]...", help="Photos, directories or tables, as for --data.")
    ] = None,
    data: options.DataOption = None,
    out: options.OutOption = options.DEFAULT_OUT,
    changes: options.SetOption = None,
    sample: Annotated[int, Option(min=1, help="The maximum number of photos of each kind on the contact sheet.")] = 48,
    cache_dir: options.CacheOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Detect the animal in each photo. It stores the boxes for later sweeps, and writes a contact sheet."""
    from petreid.cli.crop_settings import parse_crop_settings
    from petreid.config.overrides import parse_assignments
    from petreid.cropping.cropper import Cropper
    from petreid.cropping.preview import CropPreview
    from petreid.data.loading import read_any_photos
    from petreid.store.cache import Cache
    from petreid.store.output_directory import OutputDirectory

    settings = parse_crop_settings({"crop": "soft"} | parse_assignments(changes), "crop")
    if settings.crop == "none":
        raise InputError("crop=none leaves photos unchanged, so there is nothing to preview. Set another crop.")
    if not (sources := [*(paths or ()), *(data or ())]):
        raise InputError("PATH is required. Pass the photos to crop: a directory, a table or single photos.")
    cache = Cache.from_directory(cache_dir, settings.cache.max_gb)
    table, skipped = read_any_photos(sources, cache)
    directory = OutputDirectory.create(out).path / "crops"
    preview = CropPreview.from_table(Cropper(settings.crop, settings.detector, cache), table)
    boxes_path, sheet_path = directory / "boxes.parquet", directory / "sheet.html"
    preview.write_boxes(boxes_path)
    preview.write_sheet(sheet_path, f"crop={settings.crop} with {settings.detector.model}", sample)

    if as_json:
        files = {"skipped": [file._asdict() for file in skipped], "boxes": str(boxes_path), "sheet": str(sheet_path)}
        print(json.dumps(preview.count_outcomes() | files))
    else:
        print_message(*skipped, *preview.format_summary(), f"Boxes: {boxes_path}", f"Contact sheet: {sheet_path}")
