"""Decide which photos show the same animal: remove placeholders, and qualify the names that several animals have."""

import string

import pandas as pd

from petreid.data.layouts.columns import map_unique
from petreid.data.layouts.filenames import fold_name, is_animal_noun, is_context_parent
from petreid.data.layouts.listing import Listing
from petreid.data.layouts.placeholders import UNKNOWN, find_placeholders
from petreid.data.schema import METADATA_PREFIX, TEST_SPLITS
from petreid.data.source import SourceOptions
from petreid.errors import InputError
from petreid.formatting import format_count, format_list

_MIN_SYSTEMATIC_COUNT, _MIN_SYSTEMATIC_FRACTION = 3, 0.1
"""If fewer names repeat, as a count or as a fraction of all names, the repetition is a coincidence."""


def assign_identities(listing: Listing, options: SourceOptions) -> None:
    """Add the `identity` column to `listing`, with a note for each decision.

    The identity is the animal's name. If several animals have that name, it is prefixed with what distinguishes them:
    the parent directories, the species, the dataset or the split.
    """
    rows = listing.rows
    if "identity" in rows:  # A saved split or a public dataset has no placeholders but those that the user names.
        placeholders = list(options.unknown or ())
    else:
        placeholders, notes = find_placeholders(rows["animal"], options)
        listing.notes += notes
    is_unknown = rows["animal"].isin(placeholders)
    is_labeled = ~is_unknown & (rows["animal"] != "")
    rows = rows.assign(
        animal=rows["animal"].mask(is_unknown, UNKNOWN), split=_resolve_reference_split(rows["split"], is_labeled)
    )
    if "identity" not in rows:
        labeled = _qualify_names(rows[is_labeled], options, listing.notes)
        rows = pd.concat([labeled, rows[~is_labeled].assign(identity=rows["animal"][~is_labeled])]).sort_index()
    listing.rows = rows.drop(columns=["parent", "is_dataset"])


def _resolve_reference_split(splits: pd.Series, is_labeled: pd.Series) -> pd.Series:
    """Treat the reference photos as training data if the source has no other, as in AnimalCLEF."""
    labeled_splits = set(splits[is_labeled].unique()) - {""}
    if labeled_splits == {"gallery"} and (splits[~is_labeled] == "query").any():
        return splits.replace("gallery", "train")
    return splits.replace("database", "gallery" if "train" in labeled_splits else "train")


def _qualify_names(rows: pd.DataFrame, options: SourceOptions, notes: list[str]) -> pd.DataFrame:
    rows = rows.assign(identity=rows["animal"])
    if _are_different_by_parent(rows, options):
        is_within_species = _find_repeated(rows.assign(identity=rows["species"] + "/" + rows["animal"]), rows["parent"])
        rows = _add_prefix(rows, rows["parent"], "directories" if is_within_species.any() else "species", notes)
    else:
        rows = rows.assign(parent="")
    rows = _correct_species(_fill_species(rows), options, notes)
    rows = _add_prefix(rows, rows["species"], "species", notes)
    if _are_different_by_source(rows, options):
        rows = _add_prefix(rows, rows["source"], "datasets", notes)
    elif _find_repeated(rows, rows["source"]).any():
        notes.append("its datasets share animals, so they are not scored separately.")
        rows = rows.assign(**{"source": "", f"{METADATA_PREFIX}source": rows["source"]})
    rows = _add_prefix(rows, _assign_split_namespaces(rows, options), "splits", notes)

    first_spellings: dict[str, str] = {}
    for name in sorted(rows["identity"].unique()):
        if (first_spelling := first_spellings.setdefault(fold_name(name), name)) != name:
            _validate_spelling(rows, first_spelling, name)
    return rows


def _validate_spelling(rows: pd.DataFrame, first: str, second: str) -> None:
    """Raise `InputError` for two spellings of a name, unless they have different parent directories."""
    parents = [set(rows.loc[rows["identity"] == name, "parent"]) for name in (first, second)]
    if parents[0] & parents[1]:
        raise InputError(
            f"The animals {first!r} and {second!r} differ only in case or punctuation. Use one spelling per animal."
        )


def _find_repeated(rows: pd.DataFrame, namespaces: pd.Series) -> pd.Series:
    """Return whether each row's identity occurs in several `namespaces`."""
    if namespaces.nunique() < 2:
        return pd.Series(False, rows.index)
    return namespaces.groupby(rows["identity"]).transform("nunique") > 1


def _add_prefix(rows: pd.DataFrame, namespaces: pd.Series, plural_noun: str, notes: list[str]) -> pd.DataFrame:
    """Prefix each identity that occurs in several `namespaces` with its row's namespace."""
    is_repeated = _find_repeated(rows, namespaces)
    if not is_repeated.any():
        return rows
    identities = rows["identity"].mask(is_repeated & (namespaces != ""), namespaces + "/" + rows["identity"])
    examples = sorted(identities[is_repeated].unique(), key=lambda identity: identity.split("/")[::-1])
    hint = "" if plural_noun == "species" else " If they are the same animals, add ,equal_names=same to the path."
    notes.append(f"equal names in different {plural_noun} are different animals ({format_list(examples)}).{hint}")
    return rows.assign(identity=identities)


def _fill_species(rows: pd.DataFrame) -> pd.DataFrame:
    """Give each row without a species that of its animal's other rows."""
    is_missing = rows["species"] == ""
    if is_missing.all() or not is_missing.any():
        return rows
    species_by_name = rows["species"].mask(is_missing).groupby(rows["identity"])
    if (is_ambiguous := is_missing & (species_by_name.transform("nunique") > 1)).any():
        row = rows[is_ambiguous].iloc[0]
        raise InputError(
            f"{row['animal']!r} is the name of animals of several species. Fill in the species of {row['path']}."
        )
    return rows.assign(species=rows["species"].mask(is_missing, species_by_name.transform("first")).fillna(""))


def _correct_species(rows: pd.DataFrame, options: SourceOptions, notes: list[str]) -> pd.DataFrame:
    """Give an animal whose rows disagree on its species the most frequent one.

    A few codes such as `a3f9` under two species are label errors. Given names and numbers can recur in each species.
    """
    repeated = rows[_find_repeated(rows, rows["species"])]
    if options.equal_names == "different" or _is_systematic(repeated, rows):
        return rows
    coded = repeated[repeated["animal"].str.contains(r"\d") & ~repeated["animal"].str.isdecimal()]
    if coded.empty:
        return rows
    notes.append(
        f"the rows of {format_list(sorted(coded['identity'].unique()))} disagree on the species, so the most frequent "
        "one is used. If they are different animals, add ,equal_names=different to the path."
    )
    modes = coded.groupby("identity")["species"].transform(lambda species: species.mode().iloc[0])
    return rows.assign(species=modes.reindex(rows.index).fillna(rows["species"]))


def _are_different_by_parent(rows: pd.DataFrame, options: SourceOptions) -> bool:
    """Return whether equal names under different parent directories are different animals."""
    if options.equal_names:
        return options.equal_names == "different"
    nouns = map_unique(rows["parent"], lambda parent: "/".join(filter(is_animal_noun, parent.split("/"))))
    repeated = rows[_find_repeated(rows.assign(identity=nouns + "/" + rows["identity"]), rows["parent"])]
    if _is_systematic(repeated, rows) and not repeated["is_dataset"].all():
        raise _create_ambiguity_error(repeated, repeated["parent"], "directories")
    return True


def _are_different_by_source(rows: pd.DataFrame, options: SourceOptions) -> bool:
    """Return whether equal names with different values in the `source` column are different animals."""
    if options.equal_names:
        return options.equal_names == "different"
    repeated = rows[_find_repeated(rows, rows["source"])]
    if repeated.empty or (repeated["source"] == "").any():
        return False
    names = repeated["animal"].drop_duplicates()
    if 2 * len(names) > rows["animal"].nunique() and not names.str.contains(r"\d").any():
        return False  # Separate datasets would not have most of their given names in common.
    are_numbers = rows["animal"].str.isdecimal().all()
    are_renumbered = are_numbers and rows.groupby("source")["animal"].agg(_count_consecutive).all()
    is_dataset = repeated["is_dataset"].all()
    are_surveys = all(source.isdigit() or is_context_parent(source) for source in repeated["source"].unique())
    if is_dataset and are_renumbered and not are_surveys:
        return True
    if is_dataset or are_renumbered:
        raise _create_ambiguity_error(repeated, repeated["source"], "datasets")
    return False


def _assign_split_namespaces(rows: pd.DataFrame, options: SourceOptions) -> pd.Series:
    """Return `val` or `test` for the rows of a split that numbers its own animals, as in MSMT17, and else `train`."""
    sides = rows["split"].mask(rows["split"].isin(TEST_SPLITS), "test")
    namespaces = pd.Series("train", rows.index)
    if options.equal_names == "same" or not sides.isin(["val", "test"]).any():
        return namespaces
    for _, group in rows.groupby(["parent", "species", "source"]):
        group_sides = sides[group.index]
        train_names = set(group.loc[group_sides == "train", "animal"].unique())
        for side in ("val", "test"):
            names = group.loc[group_sides == side, "animal"]
            if options.equal_names:
                is_renumbered = side == "test" or set(names) != train_names
            else:
                is_renumbered = _is_renumbered(train_names, names, side)
            if is_renumbered:
                namespaces[names.index] = side
    return namespaces


def _is_renumbered(train_names: set[str], names: pd.Series, side: str) -> bool:
    """Return whether the `names` of a split restart the training split's numbering, and continue far past its end.

    Splits with the same numbers share their animals. Raise `InputError` for any other restart.
    """
    if train_names.isdisjoint(names.unique()):
        return False
    train_count, count = _count_consecutive(pd.Series(list(train_names))), _count_consecutive(names)
    if 0 in (train_count, count) or train_count == count:
        return False
    if count < 2 * train_count:
        if not min(names).isdecimal():  # Names such as dog1 more probably denote the same animals in every split.
            return False
        raise InputError(
            f"The {train_count:,} training animals and the {count:,} {side} animals are both numbered from "
            f"{min(names)}. If equal numbers are different animals, add ,equal_names=different to the path, or pass "
            "the splits as two sources with use=train and use=test. If they are the same, add ,equal_names=same."
        )
    return True


def _count_consecutive(names: pd.Series) -> int:
    """Return the number of distinct `names` if they are one prefix with consecutive numbers from 0 or 1, and else 0."""
    prefix = names.iloc[0].rstrip(string.digits)
    suffixes = (name.removeprefix(prefix) for name in names.unique())
    numbers = sorted(int(suffix) if suffix.isdecimal() else -1 for suffix in suffixes)
    if len(numbers) < _MIN_SYSTEMATIC_COUNT or numbers[0] not in (0, 1):
        return 0
    return len(numbers) if numbers == list(range(numbers[0], numbers[0] + len(numbers))) else 0


def _is_systematic(repeated: pd.DataFrame, rows: pd.DataFrame) -> bool:
    threshold = max(_MIN_SYSTEMATIC_COUNT, _MIN_SYSTEMATIC_FRACTION * rows["animal"].nunique())
    return bool(repeated["animal"].nunique() >= threshold)


def _create_ambiguity_error(repeated: pd.DataFrame, namespaces: pd.Series, plural_noun: str) -> InputError:
    name = min(repeated["animal"])
    return InputError(
        f"{format_count(repeated['animal'].nunique(), 'name')} occur in several {plural_noun}, such as '{name}' in "
        f"{format_list(sorted(namespaces[repeated['animal'] == name].unique()))}. If equal names are the same animal, "
        "add ,equal_names=same to the path. If they are different animals, add ,equal_names=different."
    )
