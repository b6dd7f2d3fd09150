import openpyxl
import pandas as pd
import pytest

from petreid import InputError
from petreid.data.layouts.table_io import NotATableError, read_text
from petreid.data.schema import BOX_COLUMNS
from petreid.data.source import Source
from tests.data.datasets import get_labels, read_sources, write_photo, write_photos
from tests.data.listings import list_source

IDENTITY_BY_PATH = {
    "img/a 1.jpg": "007",
    "img/b.jpg": "7",
    "img/c.jpg": "NA",
    "img/d.jpg": "None",
    "img/Zoé.jpg": "Zoé Müller",
}
CLEAN_CSV = "path,identity\n" + "".join(f"{path},{name}\n" for path, name in IDENTITY_BY_PATH.items())


@pytest.fixture
def root(tmp_path):
    return write_photos(tmp_path / "set", IDENTITY_BY_PATH)


def write_table(root, text):
    (root / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return root / "labels.csv"


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "bom and crlf": CLEAN_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": CLEAN_CSV.replace(",", ";").replace("/", "\\").encode("cp1252"),
    "unicode text": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "headings": CLEAN_CSV.replace("path,identity", " File Name , Animal_ID "),
    "title and gaps": "Our cats, 2024\n\n" + CLEAN_CSV.replace("\n", ",,\n,,\n"),
    "separator line": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "joined exports": CLEAN_CSV + CLEAN_CSV,
    "bare names": CLEAN_CSV.replace("img/", ""),
    "no suffix": CLEAN_CSV.replace(".jpg", ""),
    "other case": CLEAN_CSV.replace("img/", "IMG/").replace(".jpg", ".JPG"),
    "another computer": CLEAN_CSV.replace("img/", "C:\\Users\\me\\set\\img\\"),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_read_table_accepts_common_csv_variants(root, text):
    for source in (write_table(root, text), root):
        photos = read_sources(source)
        assert (get_labels(photos.table, root), photos.skipped) == (IDENTITY_BY_PATH, [])


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Мурка Рыжая", "cp1251"), ("たまちゃん", "cp932"), ("Søren", "cp1252")],
)
def test_read_table_decodes_and_reports_windows_code_pages(tmp_path, name, encoding):
    expected = {f"{name}/{n}.jpg": name for n in range(4)}
    text = "path;name\n" + "".join(f"{path};{name}\n" for path in expected)
    photos = read_sources(write_table(write_photos(tmp_path, expected), text.encode(encoding)))
    assert get_labels(photos.table, tmp_path) == expected
    assert any(f"decoded as {encoding}" in note for note in photos.notes)


def test_read_table_finds_sheet_and_applies_number_format(root):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet()
    for row in (["Our cats"], [], ["Photo", "Name"], *IDENTITY_BY_PATH.items()):
        sheet.append(row)
    sheet["B4"], sheet["B5"] = 7, 7.0
    sheet["B4"].number_format = "000"
    workbook.save(root / "labels.xlsx")
    assert get_labels(read_sources(root / "labels.xlsx").table, root) == IDENTITY_BY_PATH


def test_wildlife_datasets_frame_is_read_directly_and_from_parquet(root):
    frame = pd.DataFrame(
        {
            "image_id": range(5),
            "identity": ["1", "1", "2", "2", "unknown"],
            "path": list(IDENTITY_BY_PATH),
            "bbox": [[4, 3, 8, 6], None, None, None, None],
            "date": pd.to_datetime(["2020-01-02 10:00", None, None, None, None]),
            "video": [3, 3, None, None, None],
        },
        index=[9, 9, 7, 6, 5],
    )
    frame.to_parquet(root / "labels.parquet")
    for source in (Source(frame, root=root), root / "labels.parquet"):
        photos = read_sources(source)
        first = photos.table.set_index("path").loc[str(root / "img/a 1.jpg")]
        assert first[["identity", "day", "group", *BOX_COLUMNS]].tolist() == [
            "1",
            "2020-01-02",
            "3",
            0.25,
            0.25,
            0.75,
            0.75,
        ]
        assert [file.reason for file in photos.skipped] == ["its animal is marked as unknown"]


@pytest.mark.parametrize(
    "text",
    [
        "path,id,x,y,w,h\nimg/b.jpg,1,4,3,8,6",
        "path,id,xmin,ymin,xmax,ymax,width,height\nimg/b.jpg,1,4,3,12,9,16,12",
        "path;id;left;top;right;bottom\nimg/b.jpg;1;0,25;0,25;0,75;0,75",
        'path,id,bbox\nimg/b.jpg,1,"[4.0, 3.0, 8.0, 6.0]"',
    ],
)
def test_parse_boxes_accepts_every_format(root, text):
    assert read_sources(write_table(root, text)).table[BOX_COLUMNS].to_numpy().tolist() == [[0.25, 0.25, 0.75, 0.75]]


@pytest.mark.parametrize("cells", ["10,5;20;1.300;1.000,5", "10.5;20;1,300;1,000.5", "10.500;20;1300;1000.5"])
def test_parse_boxes_infers_thousands_separator_from_other_cells(root, cells):
    listing = list_source(write_table(root, f"path;id;x;y;w;h\nimg/b.jpg;1;{cells}"))
    assert listing.rows[BOX_COLUMNS].to_numpy().tolist() == [[10.5, 20, 1310.5, 1020.5]]


@pytest.mark.parametrize(
    "dates",
    [
        ("2024-02-01 08:00", "2024/2/13"),
        ("01/02/2024", "13.02.2024"),
        ("2/1/24 8:00 AM", "2/13/24"),
        ("1 Feb 2024", "45335"),
    ],
)
def test_parse_dates_accepts_every_format(root, dates):
    text = "path,id,date\nimg/b.jpg,1,{}\nimg/c.jpg,1,{}\nimg/d.jpg,1,n/a".format(*dates)
    assert sorted(read_sources(write_table(root, text)).table["day"].fillna("")) == ["", "2024-02-01", "2024-02-13"]


def test_labels_are_normalized_across_typographic_variants(root):
    text = "path,id,species,visit\nimg/b.jpg,O'Hara,Cat.,S1\nimg/c.jpg,O\u2019Hara,\uff43at,s1"
    assert (
        read_sources(write_table(root, text)).table[["identity", "species", "group"]].values.tolist()
        == [["O'Hara", "cat", "s1"]] * 2
    )


def test_equal_names_in_two_species_are_two_identities(root):
    text = "path,id,species\nimg/b.jpg,12,Dog\nimg/c.jpg,12,cat"
    assert set(read_sources(write_table(root, text)).table["identity"]) == {"dog/12", "cat/12"}


def test_read_directory_tables_assigns_splits_by_filename(root):
    (root / "train.csv").write_text("file,id\nimg/b.jpg,1\nimg/c.jpg,1")
    (root / "test.csv").write_text("file,id\nimg/d.jpg,2\nimg/gone.jpg,2")
    photos = read_sources(root)
    assert get_labels(photos.table, root / "img", "split") == {"b.jpg": "train", "c.jpg": "train", "d.jpg": "test"}
    assert sorted(file.reason[:16] for file in photos.skipped) == [*["it is not listed"] * 2, "no such file or "]


def test_missing_photo_is_not_resolved_to_other_animal(tmp_path):
    write_photos(tmp_path, ["Rex/1.jpg", "Rex/2.jpg"])
    photos = read_sources(write_table(tmp_path, "path,id\nRex/2.jpg,Rex\nTom/1.jpg,Tom"))
    assert get_labels(photos.table, tmp_path) == {"Rex/2.jpg": "Rex"}


def test_filenames_are_resolved_in_animal_directory(tmp_path):
    write_photos(tmp_path, ["Rex/1.jpg", "Tom/1.jpg"])
    photos = read_sources(write_table(tmp_path, "file,name\n1.jpg,Rex\n1.jpg,Tom"))
    assert get_labels(photos.table, tmp_path) == {"Rex/1.jpg": "Rex", "Tom/1.jpg": "Tom"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "no header row"),
        ("path,id\n", "lists no photos"),
        ("path,id,name\nimg/b.jpg,1,Rex\nimg/c.jpg,2,Rex", "'id' and 'name' differ"),
        ("path,id\nimg/b.jpg,Rex\n\nimg/c.jpg,rex", "Row 4 .*'rex' and the earlier 'Rex'"),
        ("path,id\nimg/b.jpg,Rex, the dog", "Row 2 .* more cells"),
        ('path,id\nimg/b.jpg,"Rex\nimg/c.jpg,Tom', "Row 2 .* quote"),
        ('path,id,note\nimg/b.jpg,Rex,"shy\nimg/c.jpg,Tom,\n', "Row 2 .* quote"),
        ("path,id,split\nimg/b.jpg,1,trian", "Row 2 .*'trian' is not a split"),
        ("path,id,date\nimg/b.jpg,1,2024-02-01\nimg/c.jpg,1,01/02/2024", "Row 3 .* day or its month"),
        ("path,id,date\nimg/b.jpg,1,spring", "Row 2 .* not a date"),
        ("path,id,x,y,w,h\nimg/b.jpg,1,4,3,,6", "Row 2 .* four numbers"),
        ("path,id,x,y,w,h\nimg/b.jpg,1,400,300,8,6", "covers none of its 16 × 12"),
        ("path;id;x;y;w;h\nimg/b.jpg;1;4;3;1,200;6", "Row 2 .* thousands separator or a decimal comma"),
        ("path;id;x;y;w;h\nimg/b.jpg;1;4;3;1.200;6", "Row 2 .* thousands separator"),
        ("path,id\nimg/b.jpg,9.85112E+14", "Row 2 .* a spreadsheet rounded"),
        ("path,id\nb.jpg,1", "Row 2 .* could be any of"),
    ],
)
def test_read_table_error_names_ambiguous_input(root, text, message):
    write_photo(root / "thumbnails/b.jpg")
    with pytest.raises(InputError, match=message):
        read_sources(write_table(root, text))


@pytest.mark.parametrize(
    ("name", "encoding"), [("Niño", "cp1252"), *((name, "utf-8") for name in ("Bébé", "咪咪", "🐱"))]
)
def test_read_table_detects_encoding_from_one_non_ascii_name(root, name, encoding):
    text = f"file;name\r\nimg/b.jpg;{name}\r\nimg/c.jpg;{name}\r\nimg/d.jpg;Rex\r\n"
    assert set(read_sources(write_table(root, text.encode(encoding))).table["identity"]) == {name, "Rex"}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_read_text_detects_encoding_from_last_row_of_large_file(tmp_path, encoding):
    text = "path,name\n" + "img/a.jpg,Rex\n" * 30_000 + "img/b.jpg,Müller\n"
    assert read_text(write_table(tmp_path, text.encode(encoding))) == (text, encoding)


@pytest.mark.parametrize(
    ("names", "encoding"), [("咪咪 小白 旺财 大黄 豆豆 花花", "gb18030"), ("나비 초코 보리 콩이 두부 바둑이", "cp949")]
)
def test_read_text_detects_chinese_and_korean_from_six_names(tmp_path, names, encoding):
    text = "path,name\n" + "".join(f"img/{index}.jpg,{name}\n" for index, name in enumerate(2 * names.split()))
    assert read_text(write_table(tmp_path, text.encode(encoding))) == (text, encoding)


def test_read_text_accepts_empty_file(tmp_path):
    assert read_text(write_table(tmp_path, "")).text == ""


def test_read_text_rejects_binary_file(tmp_path):
    with pytest.raises(NotATableError, match="not text in a known encoding"):
        read_text(write_table(tmp_path, bytes(range(256))))


def test_parse_identities_treats_placeholders_as_unknown(root):
    rows = zip(IDENTITY_BY_PATH, ["?,cat", "#N/A,", "Unknown,dog", "unknown,cat", "N/A,cat"], strict=True)
    photos = read_sources(
        write_table(root, "path,name,species\n" + "".join(f"{path},{cells}\n" for path, cells in rows))
    )
    assert (photos.table["identity"].tolist(), len(photos.skipped)) == (["N/A"], 4)


def test_parse_species_merges_plural_with_singular(root):
    table_path = write_table(root, "path,id,species\nimg/b.jpg,Rex,dog\nimg/c.jpg,Rex,Dogs")
    assert (
        read_sources(f"{table_path},species=dogs").table[["identity", "species"]].values.tolist()
        == [["Rex", "dog"]] * 2
    )


def test_parse_dates_ignores_time_without_date(root):
    assert read_sources(write_table(root, "path,id,timestamp\nimg/b.jpg,1,00:10:30")).table["day"].isna().all()
