"""Parse identities, splits, species and sightings from the names of files and directories."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from petreid.data.layouts.table_io import normalize_header

CONTROL_CHARACTERS = r"[\x00-\x1f\x7f-\x9f]"

_INVISIBLE_CHARACTERS = "\u00ad\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff"
_TYPOGRAPHY_TO_ASCII = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---", _INVISIBLE_CHARACTERS)

_SPLIT_ALIASES = {
    "train": ("train", "training", "trainset", "trainingset", "trainval", "boundingboxtrain"),
    "val": ("val", "valid", "validation", "valset", "validationset", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "testset", "holdout", "heldout"),
    "query": ("query", "queries", "queryset", "probe"),
    "gallery": ("gallery", "galleryset", "boundingboxtest"),
    "database": ("database",),  # The gallery if there is a training split, and otherwise the training split
}
_SPLIT_BY_ALIAS = {alias: split for split, aliases in _SPLIT_ALIASES.items() for alias in aliases}
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_A-Za-z]+")
_GENERIC_WORD_PATTERN = re.compile(
    r"(image|img|photo|picture|crop|file|set|data|dataset|split|list|label|annotation|instance)s?|metadata|(19|20)\d\d",
    re.IGNORECASE,
)

_SPECIES = (
    "bear|bird|cat|cattle|chimp|chinchilla|cow|degus|dog|elephant|ferret|giraffe|goat|guineapig|hamster|hedgehog"
    "|horse|javasparrow|leopard|lion|nyala|panda|parakeet|pig|rabbit|seal|sheep|stoat|tiger|turtle|whale|zebra"
)
_SPECIES_PATTERN = re.compile(f"({_SPECIES})s?")
ANIMAL_NOUNS = (
    f"{_SPECIES}|animal|individual|pet|beluga|bobcat|calf|cheetah|chicken|chimpanzee|deer|dolphin|fish|fox|frog|gorilla"
    "|hyena|jaguar|kitten|koala|lemur|lizard|lynx|macaque|manta|monkey|mouse|newt|orca|otter|penguin|puppy|rhino"
    "|salamander|shark|snake|toad|tortoise|wolf"
)
"""The alternatives of a regular expression. Only those in `_SPECIES` label a directory's species."""
_SEA_STAR_PATTERN = re.compile(r"(Anau|Asru)\d+")
_SEA_STAR_SPECIES = {"Anau": "anthenea australiae", "Asru": "asterias rubens"}

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?"
_YEAR = r"(?:19|20)\d\d"
YEAR_FIRST_DATE = rf"{_YEAR}[-_. ]?(?:0[1-9]|1[0-2])[-_. ]?(?:0[1-9]|[12]\d|3[01])"
"""The month and the day must be valid, because ids such as 20230001 are a year and a serial number."""
_DATE = (
    rf"(?<!\d){YEAR_FIRST_DATE}(?:\d{{4}}|\d{{6}})?(?!\d)"  # Not within a microchip number
    rf"|\d\d?[-_.]\d\d?[-_.]{_YEAR}"
    rf"|{_YEAR}[-_. ]?{_MONTH}[-_. ]?\d\d?|\d\d?[-_. ]?{_MONTH}[-_. ]?{_YEAR}|{_MONTH}[-_. ]?\d\d?[-_., ]+{_YEAR}"
)
VIDEO_WORDS = r"video|vid|clip|movie|mvi|gopr|g[hx](?=\d{6})|seq|sequence|track|tracklet"
"""The alternatives of a regular expression for the word before a recording's number."""
_SIGHTING = rf"(visit|sighting|encounter|event|session|day|burst|{VIDEO_WORDS})[-_ ]?\d+"
_VIEW = (
    r"(cam|camera|view|angle)[-_ ]?(\d+|[a-z])|(week|month|year)[-_ ]?\d+|left|right|front|back|rear|side|top|face|head"
    r"|body|indoors?|outdoors?|day|night|rgb|thermal|infrared|originals?|cropped"
)
_DATE_PATTERN = re.compile(_DATE, re.IGNORECASE)
_SIGHTING_DIRECTORY_PATTERN = re.compile(f"{_DATE}|^{_SIGHTING}", re.IGNORECASE)
_CONTEXT_PATTERN = re.compile(f"{_DATE}|{_SIGHTING}|{_VIEW}", re.IGNORECASE)
_DATE_COMPONENTS_PATTERN = re.compile(rf"(?<![^/])({_YEAR})/(0[1-9]|1[0-2])/([0-3]\d)(?=/)")
_RECORDING_PATTERN = re.compile(f"burst|{VIDEO_WORDS}", re.IGNORECASE)
_MONTH_PATTERN = re.compile(rf"{_MONTH}[-_. ]?{_YEAR}|{_YEAR}[-_. ](?:0[1-9]|1[0-2]|{_MONTH})", re.IGNORECASE)
_SIGHTING_FILENAME_PATTERN = re.compile(
    r"\d+_(v\d+)_f\d+"  # IPanda50: a video
    r"|\d+(C\d+T\d+)F\d+"  # PolarBearVidID: a tracklet
    r"|(\d+)_(?:left|right)photo"  # NyalaData: both flanks at one sighting
)
_MARKET_PATTERN = re.compile(
    r"([^_]+)_c\d+(?:_?s\d+)?_"  # Market-1501 and MPDD: 146_c1s3_2
    r"|(\d{1,5})_-1_\d+"  # IndivAID without cameras: 3_-1_12
)
_ANY_CAMERA_PATTERN = re.compile(
    r"(?!(?:19|20)\d\d_\d\d?_\d\d?|\d\d?_\d\d?_(?:19|20)\d\d)"  # Not a date
    r"(\d{1,5})_[A-Za-z0-9]+_\d+"  # IndivAID's Stoat: 3_CREK_12
)


def normalize_name(text: str) -> str:
    """Normalize Unicode, typographic punctuation and whitespace. macOS decomposes accents, and editors curl quotes."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY_TO_ASCII).split())


def fold_name(text: str) -> str:
    """Apply `normalize_name`, and also remove the differences that are usually typos: case and trailing periods."""
    return re.sub(CONTROL_CHARACTERS, "", normalize_name(text)).casefold().rstrip(".")


def parse_split_name(text: str) -> str:
    """Return the split that a directory name, file stem or cell denotes, or an empty string."""
    return _SPLIT_BY_ALIAS.get(normalize_header(text), "")


def parse_sibling_splits(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the split and the remaining words of each name that denotes a split, among sibling directories or files.

    A name with other words, such as ``Cows-training``, denotes a split only if a sibling with the same words denotes
    another. Generic words, as in ``train_images`` and ``val2020``, are ignored.
    """
    names_by_remainder: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        words = [name] if parse_split_name(name) else _WORD_PATTERN.findall(name)
        split_words = [word for word in words if word.lower() in _SPLIT_BY_ALIAS or word == name]
        if len(split_words) == 1 and (split := parse_split_name(split_words[0])):
            remainder = [
                word for word in words if word not in split_words and not _GENERIC_WORD_PATTERN.fullmatch(word)
            ]
            names_by_remainder[" ".join(remainder)][name] = split
    return {
        name: (split, remainder)
        for remainder, split_by_name in names_by_remainder.items()
        for name, split in split_by_name.items()
        if parse_split_name(name) or len(set(split_by_name.values())) > 1
    }


def is_animal_noun(text: str) -> bool:
    return bool(re.fullmatch(f"({ANIMAL_NOUNS})(e?s)?", normalize_header(text)))


def parse_species_name(text: str) -> str:
    """Return the singular form if `text` is a known species, or an empty string."""
    return _get_captured_text(_SPECIES_PATTERN.fullmatch(normalize_header(text)))


def to_singular(species: str) -> str:
    """Remove the plural suffix of a known species. Any other text is returned unchanged."""
    return species.removesuffix("s") if normalize_header(species) == f"{parse_species_name(species)}s" else species


def infer_species(animal: str) -> str:
    """Return the species that a SeaStarReID2023 animal name encodes, or an empty string."""
    return _SEA_STAR_SPECIES[match[1]] if (match := _SEA_STAR_PATTERN.fullmatch(animal)) else ""


def is_sighting_directory(name: str) -> bool:
    return bool(_SIGHTING_DIRECTORY_PATTERN.search(name))


def is_context_directory(name: str) -> bool:
    """Return whether all of `name` is a date, sighting, camera or view, so that it cannot be an animal's name."""
    return bool(_CONTEXT_PATTERN.fullmatch(name))


def join_date_components(components: tuple[str, ...]) -> tuple[str, ...]:
    """Replace consecutive year, month and day components with one, such as ``2023-08-14``."""
    return tuple(_DATE_COMPONENTS_PATTERN.sub(r"\1-\2-\3", "/".join(components)).split("/")) if components else ()


def is_recording_directory(name: str) -> bool:
    return bool(_RECORDING_PATTERN.match(name))


def is_context_parent(name: str) -> bool:
    """Return whether a directory that contains animals' directories says when or how they were photographed."""
    return is_sighting_directory(name) or is_context_directory(name) or bool(_MONTH_PATTERN.fullmatch(name))


def extract_date(name: str) -> str:
    """Return the part of `name` that is a date, or an empty string."""
    return match[0] if (match := _DATE_PATTERN.search(name)) else ""


def parse_camera(filename: str) -> str:
    """Return the camera in a Market-1501 file name."""
    return filename.partition("_")[2].partition("_")[0].partition("s")[0]


def parse_sighting(filename: str) -> str:
    """Return the video, tracklet or sighting id in a public dataset's file name, or an empty string."""
    return _get_captured_text(_SIGHTING_FILENAME_PATTERN.match(filename))


def parse_identity(filename: str, *, any_camera: bool = True) -> str:
    """Return the identity in a Market-1501 file name, or an empty string.

    `any_camera` accepts any alphanumeric camera id, which also matches ordinary names such as ``001_Rex_2024``.
    """
    match = _MARKET_PATTERN.match(filename) or (_ANY_CAMERA_PATTERN.match(filename) if any_camera else None)
    return _get_captured_text(match)


def _get_captured_text(match: re.Match[str] | None) -> str:
    """Return the group of the alternative that matched, or an empty string if `match` is None."""
    return match[match.lastindex or 0] if match else ""
