import json

from tests.data.datasets import write_animal_photos


def test_data_command_prints_counts_and_skipped_files_as_json(run_cli, tmp_path):
    write_animal_photos(tmp_path / "train", "ABCDE")
    write_animal_photos(tmp_path / "test", "XY")
    (tmp_path / "train/A/bad.jpg").touch()
    summary = json.loads(run_cli("data", tmp_path, "--json", "--set", "split.queries=all").out)
    assert (summary["photos"], summary["identities"]) == (21, 7)
    assert summary["splits"] == {
        split: {"photos": 3 * count, "identities": count}
        for split, count in {"train": 3, "val": 2, "query": 2, "gallery": 2}.items()
    }
    assert summary["skipped"] == [{"path": str(tmp_path / "train/A/bad.jpg"), "reason": "the file is empty"}]


def test_data_command_describes_dataset_too_small_to_split(run_cli, tmp_path):
    output = run_cli("data", write_animal_photos(tmp_path, ["[red]", ":dog:"]), status=2)
    assert "6 photos of 2 animals" in output.out
    assert ":dog: and [red]" in output.out
    assert output.err.startswith("Error: Too few animals")


def test_data_command_replaces_control_characters_in_names(run_cli, tmp_path):
    write_animal_photos(tmp_path / "pets", ["\x1b[31mRex", *range(9)])
    (tmp_path / "pets" / "0" / "\x1b[2J.jpg").touch()
    stdout = run_cli("data", tmp_path / "pets").out
    assert "?[31mRex" in stdout
    assert "?[2J.jpg: the file is empty" in stdout
