"""Assign a table's columns to fields: by the source's options, then by their headers, then by their values."""

import re
from collections.abc import Callable

import pandas as pd

from petreid.data.layouts.columns import map_unique, parse_dates, parse_optional
from petreid.data.layouts.filenames import ANIMAL_NOUNS, extract_date, is_animal_noun, parse_split_name
from petreid.data.layouts.photo_paths import PhotoLocator, sample_rows
from petreid.data.layouts.table_io import is_photo_name, normalize_header
from petreid.data.schema import METADATA_PREFIX, TEST_SPLITS
from petreid.data.source import SourceOptions
from petreid.errors import InputError
from petreid.formatting import format_list

type Roles = dict[str, list[str]]
"""The headers of the columns that form each field."""

FIELDS = ("path", "identity", "species", "source", "split", "group", "date", "box", "angle")
"""Each has the source option ``FIELD_column``."""

_PET = "(animal|individual|pet|dog|cat)"
_KEY = "(id|no|nr|num|number|code)"
_HEADER_PATTERNS = {
    "path": [
        "(file|image|img|photo|relative)?path",
        "(image|photo)?file|(image)?filename",
        "(image|img|photo)(name)?|picture|mediaasset0",
        "(image|img|photo)(id|url)|url",
    ],
    "directory": ["(root|sub|image|photo)?(folder|directory|dir)(name)?|(relative|file|image)?path"],
    "identity": [
        "identity",
        f"{_PET}id|individual|pid",
        f"({ANIMAL_NOUNS}|marked(individual)?|organism|entity|subject|indiv|ind){_KEY}|uniquename|name0value",
        f"({ANIMAL_NOUNS})(name)?|name|id|label",
        f"(microchip|chip|eartag|tag|ring){_KEY}?|(object|identity|label){_KEY}|nickname",
        f"class({_KEY}|name)",
    ],
    "species": ["species", "speciesname|scientificname|taxon"],
    "genus": ["genus"],
    "epithet": ["specificepithet"],
    "source": ["dataset(name)?", "source"],
    "split": ["split", "originalsplit", "subset|set|partition"],
    "group": [
        "group(id)?",
        "(sighting|encounter|visit|session)(id)?",
        "(video|sequence)(id)?|tracklet",
        "clusterid",
        f"(sighting|encounter|visit|session|event|occurrence|occasion)({_KEY}|name)?",
        f"(video|sequence|seq|tracklet|track|clip|burst)({_KEY}|name)?",
    ],
    "date": [
        "day|date",
        "datetime|timestamp|datetaken|capturedate|capturetime|taken",
        "(event|observation|sighting|encounter|photo|image)date|date(captured|observed|timeoriginal)",
    ],
    "year": ["year|yyyy|yr"],
    "month": ["month|mm"],
    "day": ["day|dd|dayofmonth"],
    "time": ["(event)?time(ofday)?"],
    "box": ["(bbox|boundingbox)(xywh|xyxy)?|xywh|xyxy"],
    "left": ["boxleft", "(bbox|box)?(xmin|x1|left)|upperleftcornerx", "x|xtopleft|(bbox|box)x"],
    "top": ["boxtop", "(bbox|box)?(ymin|y1|top)|upperleftcornery", "y|ytopleft|(bbox|box)y"],
    "right": ["boxright", "(bbox|box)?(xmax|x2|right)|lowerrightcornerx"],
    "bottom": ["boxbottom", "(bbox|box)?(ymax|y2|bottom)|lowerrightcornery"],
    "center_x": ["cx|xc|xcent(er|re)|cent(er|re)x"],
    "center_y": ["cy|yc|ycent(er|re)|cent(er|re)y"],
    "width": ["(bbox|box)w(idth)?", "w", "width"],
    "height": ["(bbox|box)h(eight)?", "h", "height"],
    "image_width": ["(image|img)w(idth)?"],
    "image_height": ["(image|img)h(eight)?"],
    "angle": ["(bbox|box)?theta|(bbox|box)(angle|rotation)(deg|degrees|rad|radians)?"],
    "possible_angle": ["(angle|rotation)(deg|degrees|rad|radians)?"],
}
"""The normalized headers of each field, or part of a field, in tiers of descending priority."""

_BOX_PARTS = [
    ["box"],
    ["left", "top", "right", "bottom"],
    ["left", "top", "width", "height"],
    ["center_x", "center_y", "width", "height"],
]
_IGNORED_AFFIX_PATTERN = re.compile(
    r"^(Encounter|MarkedIndividual|Occurrence|Sighting|attributes)\.(?!id$)| \(\d+\)$|[ _(]+(px|pct|percent|%)\)?$",
    re.IGNORECASE,
)
_ATTRIBUTE_PATTERN = re.compile(
    "sex|gender|^age|stage|breed|colou?r|weight|size|width|height|area|view|side|flank"
    "|orientation|pose|position|camera|^cam|station|trap|site|location|locality|region|country|zoo|shelter|owner|observer"
    "|photographer|author|user|licen[sc]e|^lat|^lon|quality|score|conf|weather|note|comment|remark|status|fold|frame"
    "|year|month|^day|time|date|count$|^is[a-z]|split|type$|format|folder|directory|batch|predict|takenby|credit"
)
"""The headers of columns that describe a photo or an animal without identifying the animal."""
_OTHER_DATE_PATTERN = re.compile(
    "birth|born|dob|death|intake|upload|modif|updat|creat|import|classif|annot|label|review"
)
_DERIVED_PHOTO_PATTERN = re.compile("mask|thumb|segment|preview")
_SERIES_SUFFIX_PATTERN = re.compile(r"\d+|left|right|front|back|side|top")
_MIN_ROW_COUNT = 10
"""A smaller table gives no evidence that a column's values are unique."""


def is_header(cells: list[str]) -> bool:
    """Return whether a row has known headers for both required fields, `path` and `identity`."""
    return all(find_headers(cells, field) for field in ("path", "identity"))


def find_headers(headers: list[str], field: str) -> list[str]:
    """Return the `headers` in the highest tier of `field` that has a match."""
    return next(filter(None, list_header_tiers(headers, field)), [])


def list_header_tiers(headers: list[str], field: str) -> list[list[str]]:
    normalized = {header: _normalize(header) for header in headers if not header.startswith(METADATA_PREFIX)}
    return [
        [header for header, text in normalized.items() if re.fullmatch(tier, text)] for tier in _HEADER_PATTERNS[field]
    ]


def get_named_roles(headers: list[str], options: SourceOptions) -> Roles:
    """Return the fields that the options assign. A field is empty if it is `none`, or not in this table."""
    roles = {}
    for field in FIELDS:
        if (names := getattr(options, f"{field}_column")) is not None:
            matches = [match_header(name, headers) for name in names]
            roles[field] = [header for header in matches if header is not None] if None not in matches else []
    return roles


def match_header(name: str, headers: list[str]) -> str | None:
    matches = [header for header in headers if normalize_header(header) == normalize_header(name)]
    return name if name in headers else next(iter(matches), None)


def join_columns(cells: pd.DataFrame, headers: list[str], separator: str) -> pd.Series:
    """Concatenate the non-empty cells of each row."""
    joined = cells[headers[0]]
    for header in headers[1:]:
        joined = (
            joined + pd.Series(separator, cells.index).where((joined != "") & (cells[header] != ""), "") + cells[header]
        )
    return joined


def find_path_columns(cells: pd.DataFrame, locator: PhotoLocator) -> list[list[str]]:
    """Return the headers that form each photo's path. A row has several photos in a table such as Wildbook's."""
    headers, sample = list(cells.columns), sample_rows(cells)
    with_photos = [
        header
        for header in headers
        if _holds_mostly(cells[header], is_photo_name)
        and not (header.startswith(METADATA_PREFIX) or _DERIVED_PHOTO_PATTERN.search(_normalize(header)))
    ]
    named = [header for tier in list_header_tiers(headers, "path") for header in tier]
    directories = [header for header in find_headers(headers, "directory") if header not in with_photos]
    filenames = list(dict.fromkeys([*(header for header in named if header in with_photos), *with_photos, *named]))
    candidates = [[*directories, header] for header in filenames if directories and header not in directories]
    candidates += [[header] for header in filenames]
    if not with_photos:  # Any column may hold file names without an extension.
        is_complete = 2 * len(cells) >= len(locator.index.keys_by_path)
        candidates += [[header] for header in headers if is_complete and sample[header].is_unique]

    def is_found(candidate: list[str]) -> bool:
        return locator.measure_coverage(join_columns(cells, candidate, "/")) >= 0.5

    if not candidates or not (best := next(filter(is_found, candidates), filenames[:1])):
        return []
    stems = {header: _SERIES_SUFFIX_PATTERN.sub("", normalize_header(header)) for header in with_photos}
    series = [[*best[:-1], header] for header, stem in stems.items() if stem == stems.get(best[-1])]
    return [candidate for candidate in series if candidate == best or is_found(candidate)] or [best]


def assign_optional_roles(cells: pd.DataFrame, roles: Roles, table_name: str) -> Roles:
    """Return `roles` with the fields that known headers give, other than `path` and `identity`."""
    roles = dict(roles)

    def find_parts(*fields: str, reject: Callable[[pd.Series], bool] = lambda _: False) -> list[str]:
        """Return one header for each of `fields`, or none unless all are present."""
        free_headers = list_free_headers(cells, roles)
        tiers = [list_header_tiers(free_headers, field) for field in fields]
        tiers = [[[header for header in tier if not reject(cells[header])] for tier in part] for part in tiers]
        matches = [next(filter(None, part), []) for part in tiers]
        if not all(matches):
            return []
        return [
            select_equivalent(cells, headers, field, table_name) for field, headers in zip(fields, matches, strict=True)
        ]

    finders: dict[str, Callable[[], list[str]]] = {
        "species": lambda: find_parts("genus", "epithet") or find_parts("species"),
        "split": lambda: find_parts("split"),
        "source": lambda: find_parts("source", reject=lambda column: "split" not in roles and _holds_splits(column)),
        "group": lambda: find_parts("group", reject=_holds_one_word),
        "date": lambda: find_parts("date", reject=_holds_day_numbers) or find_parts("year", "month", "day"),
        "box": lambda: next(filter(None, (find_parts(*parts) for parts in _BOX_PARTS)), []),
        "angle": lambda: find_parts("angle") if roles["box"] else [],
    }
    for field, find in finders.items():
        if field not in roles:
            roles[field] = find()
            if not roles[field] and field in ("species", "split", "date"):
                del roles[field]  # `infer_optional_roles` may find it.
    return roles


def infer_optional_roles(cells: pd.DataFrame, roles: Roles, animals: pd.Series, table_name: str) -> Roles:
    """Return `roles` with the species, split and date that are evident from the values of the remaining columns."""
    free_headers = list_free_headers(cells, roles)
    species = [header for header in free_headers if _holds_species(cells[header])]
    dates = [
        header
        for header in free_headers
        if not _OTHER_DATE_PATTERN.search(_normalize(header))
        and _holds_dates(cells[header])
        and cells[header].groupby(animals).nunique().max() > 1
    ]
    inferred = {"species": species if len(species) == 1 else [], "date": dates if len(dates) == 1 else []}
    if "split" not in roles:
        splits = [header for header in free_headers if _holds_splits(cells[header])]
        inferred["split"] = _select_split_column(cells[splits], animals, table_name)
    return inferred | roles


def find_identity_headers(cells: pd.DataFrame, roles: Roles) -> list[str]:
    """Return the best known headers of the identity. Row ids and species are returned only if nothing else is."""
    tiers = list_header_tiers(list_free_headers(cells, roles), "identity")
    if tiers[0] or len(cells) < _MIN_ROW_COUNT:
        return next(filter(None, tiers), [])
    plausible = [
        [header for header in tier if not (_is_row_id(cells, header) or _holds_species(cells[header]))]
        for tier in tiers
    ]
    if best := next(filter(None, plausible), []):
        return best
    best = next(filter(None, tiers), [])
    candidates = list_identity_candidates(cells, roles | {"identity": best})
    return [*(header for header in best if _is_row_id(cells, header)), *candidates] if best and candidates else best


def list_identity_candidates(cells: pd.DataFrame, roles: Roles) -> list[str]:
    """Return the remaining columns whose values could be animals' names: repeated, and not of any other field."""
    counts = {}
    for header in list_free_headers(cells, roles):
        values = cells[header][parse_optional(cells[header]) != ""]
        is_other_field = any(test(values) for test in (_holds_splits, _holds_species, _holds_dates))
        is_measurement = _holds_mostly(values, lambda value: re.fullmatch(r"-?\d*[.,]\d+|True|False", value))
        is_attribute = header.startswith(METADATA_PREFIX) or _ATTRIBUTE_PATTERN.search(_normalize(header))
        if not (is_other_field or is_measurement or is_attribute) and 1 < values.nunique() < len(values):
            counts[header] = values.nunique()
    return [header for header, count in counts.items() if count >= min(5, max(counts.values()))]


def list_free_headers(cells: pd.DataFrame, roles: Roles) -> list[str]:
    assigned = {header for headers in roles.values() for header in headers}
    return [header for header in cells.columns if header not in assigned]


def select_equivalent(cells: pd.DataFrame, headers: list[str], field: str, table_name: str) -> str:
    """Return the first of `headers` that has values. Raise `InputError` if two columns divide the rows differently."""
    headers = [header for header in headers if (cells[header] != "").any()] or headers
    if len(headers) > 1 and len({cells[header].factorize()[0].tobytes() for header in headers}) > 1:
        raise create_choice_error(headers, field if field in FIELDS else "box", table_name)
    return headers[0]


def create_choice_error(headers: list[str], field: str, table_name: str) -> InputError:
    return InputError(
        f"In {table_name} the columns {format_headers(headers)} differ, and each could be the {field}. "
        f"Add ,{field}_column=HEADER to the path to select one."
    )


def format_headers(headers: list[str]) -> str:
    return format_list((f"'{header}'" for header in headers), 40)


def _select_split_column(cells: pd.DataFrame, animals: pd.Series, table_name: str) -> list[str]:
    """Select the published split that has separate test animals, and a gallery photo for the most queries."""
    unmatched_counts = {}
    for header, column in cells.items():
        splits = map_unique(column, parse_split_name)
        names = {split: set(animals[splits == split].unique()) for split in ("train", "database", *TEST_SPLITS)}
        test_names = names["test"] | names["query"] | names["gallery"]
        if 2 * len(test_names & (names["train"] or names["database"])) < len(test_names):
            unmatched_counts[header] = len(names["query"] - names["gallery"] - names["test"])
    best = [header for header, count in unmatched_counts.items() if count == min(unmatched_counts.values())]
    return [select_equivalent(cells, best, "split", table_name)] if best else list(cells.columns[:1])


def _normalize(header: str) -> str:
    return normalize_header(_IGNORED_AFFIX_PATTERN.sub("", header))


def _holds_mostly(cells: pd.Series, predicate: Callable[[str], object], fraction: float = 0.5) -> bool:
    """Return whether `predicate` holds for at least `fraction` of a sample of the non-null `cells`."""
    values = [value for value in parse_optional(sample_rows(cells[cells != ""])).tolist() if value]
    return bool(values) and sum(bool(predicate(value)) for value in values) >= fraction * len(values)


def _holds_splits(cells: pd.Series) -> bool:
    return _holds_mostly(cells, parse_split_name, 1)


def _holds_species(cells: pd.Series) -> bool:
    return _holds_mostly(cells, is_animal_noun, 1)


def _holds_one_word(cells: pd.Series) -> bool:
    """Return whether every cell has the same text without digits, which is a kind of event and not its id."""
    return cells.nunique() == 1 and len(cells) >= _MIN_ROW_COUNT and bool(re.fullmatch(r"\D+", cells.iloc[0]))


def _holds_day_numbers(cells: pd.Series) -> bool:
    return _holds_mostly(
        cells, lambda value: re.fullmatch(r"\d{1,3}(\.0)?|(?i:(mon|tue|wed|thu|fri|sat|sun)[a-z]*)", value), 1
    )


def _holds_dates(cells: pd.Series) -> bool:
    if not _holds_mostly(cells, lambda value: not value.isdigit() and extract_date(re.sub("[/:]", "-", value)), 1):
        return False
    try:
        parse_dates(cells, "")
    except InputError:
        return False
    return True


def _is_row_id(cells: pd.DataFrame, header: str) -> bool:
    return _normalize(header) in ("id", "name", "objectid", "subjectid", "entityid") and cells[header].is_unique
