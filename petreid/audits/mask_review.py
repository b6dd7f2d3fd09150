"""The mask audit: writes a sample of silhouettes for manual review, and computes rates from the verdicts."""

from pathlib import Path

import pandas as pd
from scipy.stats import binomtest

from petreid.cropping.cropper import Cropper
from petreid.cropping.preview import build_preview_item, write_contact_sheet
from petreid.data.layouts.table_io import normalize_header, read_cells
from petreid.errors import InputError
from petreid.formatting import format_count
from petreid.rendering.tables import Table
from petreid.store.file_io import write_bytes

SHEET_FILE, FORM_FILE = "sheet.html", "verdicts.csv"
VERDICT_DESCRIPTIONS = {
    "intact": "the mask keeps all of the eyes, nose, ears and coat markings that the photo shows",
    "damaged": "the mask removes some of them",
    "erased": "the mask removes the animal",
}
VERDICTS_BY_OUTCOME = {"damaged or erased": ("damaged", "erased"), "erased": ("erased",)}
_REQUIRED_COLUMNS = ("number", "verdict")


def write_sample(cropper: Cropper, rows: pd.DataFrame, directory: Path) -> None:
    """Write a contact sheet of `rows` and an empty verdict form. A form that has verdicts is never overwritten."""
    form_path = directory / FORM_FILE
    if form_path.exists() and any(_read_verdicts(form_path)):
        raise InputError(f"{form_path} already contains verdicts. Move that file, or pass another --out.")
    cropper.prepare_detections(rows)
    items = (build_preview_item(cropper, row, str(number)) for number, row in enumerate(rows.itertuples(), 1))
    instructions = [
        f"In {FORM_FILE}, give each number one of these verdicts, or its first letter.",
        *(f"{verdict}: {description}." for verdict, description in VERDICT_DESCRIPTIONS.items()),
        "The order is random, so you may stop at any number. Skipping photos would bias the rates.",
    ]
    sections = {format_count(len(rows), "photo"): items}
    write_contact_sheet(directory / SHEET_FILE, "Silhouettes to review", instructions, sections)
    form = pd.DataFrame({"number": range(1, len(rows) + 1), "verdict": "", "photo": rows["path"].tolist()})
    write_bytes(form_path, form.to_csv(index=False).encode("utf-8-sig", errors="replace"))


def compute_verdict_rates(form_path: Path) -> pd.DataFrame:
    """Return the rate of each outcome among the photos that have a verdict, with its 95% Wilson interval."""
    cells = _read_verdicts(form_path)
    verdicts = [verdict for verdict in cells if verdict]
    if not verdicts:
        choices = ", ".join(VERDICT_DESCRIPTIONS)
        raise InputError(f"{form_path} has no verdicts yet. Fill in its verdict column with one of: {choices}.")
    rows = []
    for outcome, matching_verdicts in VERDICTS_BY_OUTCOME.items():
        test = binomtest(sum(verdict in matching_verdicts for verdict in verdicts), len(verdicts))
        low, high = test.proportion_ci(method="wilson")
        rows.append((outcome, test.k, test.n, len(cells) - test.n, test.statistic, low, high))
    return pd.DataFrame(rows, columns=["outcome", "photos", "judged", "unjudged", "rate", "low", "high"])


def build_rates_table(rates: pd.DataFrame) -> Table:
    cells = [
        [row.outcome, f"{row.photos} of {row.judged}", f"{row.rate:.1%}", f"{row.low:.1%} to {row.high:.1%}"]
        for row in rates.itertuples()
    ]
    unjudged_count = rates["unjudged"].iloc[0]
    notes = [f"Not counted: {format_count(unjudged_count, 'photo')} without a verdict."] if unjudged_count else []
    return Table(
        "Effect of the silhouette mask on the animal", ["outcome", "photos", "rate", "95% interval"], cells, notes
    )


def _read_verdicts(form_path: Path) -> list[str]:
    """Return the unabbreviated verdict of each row, or an empty string for a row without one."""
    if not form_path.is_file():
        raise InputError(f"The file {form_path} does not exist. Run `petreid audit masks` to create it.")
    cells = read_cells(
        form_path,
        lambda header: all(list(map(normalize_header, header)).count(name) == 1 for name in _REQUIRED_COLUMNS),
    )
    if cells is None:
        raise InputError(f"{form_path} needs exactly one column named 'number' and one named 'verdict'.")
    cells = cells.rename(columns=normalize_header)
    if len(duplicates := cells["number"][cells["number"].duplicated()]):
        raise InputError(f"Row {duplicates.index[0]} of {form_path} repeats the number '{duplicates.iloc[0]}'.")
    aliases = {"": ""} | {alias: verdict for verdict in VERDICT_DESCRIPTIONS for alias in (verdict, verdict[0])}
    for row_number, text in cells["verdict"].items():
        if text.lower() not in aliases:
            choices = ", ".join(VERDICT_DESCRIPTIONS)
            raise InputError(f"Row {row_number} of {form_path} has the verdict '{text}'. Use one of: {choices}.")
    return [aliases[text.lower()] for text in cells["verdict"]]
