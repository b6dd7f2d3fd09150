import pandas as pd
import pytest

from petreid.audits.mask_review import compute_verdict_rates
from petreid.errors import InputError


def test_compute_verdict_rates_reproduces_the_published_intervals(tmp_path):
    verdicts = ["erased"] * 17 + ["damaged"] * 66 + ["intact"] * 317
    pd.DataFrame({"number": range(400), "verdict": verdicts}).to_csv(tmp_path / "verdicts.csv", index=False)
    rates = (100 * compute_verdict_rates(tmp_path / "verdicts.csv")[["rate", "low", "high"]]).to_numpy()
    assert rates.ravel() == pytest.approx([20.75, 17.1, 25.0, 4.25, 2.7, 6.7], abs=0.05)


@pytest.mark.parametrize(
    "content",
    [
        b"number,verdict,photo\n1,intact,a\n2,damaged,b\n3,,c\n4,erased,d\n",
        "Number; Verdict ;photo\r\n4;E;Zoë\r\n;;\r\n1; Intact;a\r\n3;;c\r\n2;d ;b\r\n".encode("cp1252"),
        "number\tverdict\n1\ti\n2\tDAMAGED\n3\n4\te\n".encode("utf-16"),
    ],
)
def test_compute_verdict_rates_reads_spreadsheet_delimiters_and_encodings(tmp_path, content):
    (tmp_path / "verdicts.csv").write_bytes(content)
    rates = compute_verdict_rates(tmp_path / "verdicts.csv")
    assert rates[["photos", "judged", "unjudged"]].to_numpy().tolist() == [[2, 3, 1], [1, 3, 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("number,verdict\n1,i\n2,fine\n", "Row 3 .* has the verdict 'fine'"),
        ("number,verdict\n1,i\n1,d\n", "Row 3 .* repeats"),
        ("number,verdict\n1,\n", "no verdicts yet"),
        ("number,opinion\n1,i\n", "one named 'verdict'"),
    ],
)
def test_compute_verdict_rates_rejects_an_invalid_form(tmp_path, content, message):
    (tmp_path / "verdicts.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        compute_verdict_rates(tmp_path / "verdicts.csv")


def test_mask_audit_samples_by_seed_and_never_overwrites_verdicts(
    run_cli, tmp_path, background_biased_table, fast_mask_settings
):
    form_path = tmp_path / "audits" / "masks" / "verdicts.csv"

    def run_mask_audit(*options, status=0, error=""):
        arguments = [
            f"--data={background_biased_table}",
            f"--out={tmp_path}",
            *(f"--set={setting}" for setting in fast_mask_settings),
        ]
        assert error in run_cli("audit", "masks", *arguments, *options, status=status).err
        return pd.read_csv(form_path)

    other_seed, smaller, sample = (
        run_mask_audit("--sample=6", "--seed=1"),
        run_mask_audit("--sample=3"),
        run_mask_audit("--sample=6"),
    )
    assert smaller["photo"].tolist() == sample["photo"].tolist()[:3] != other_seed["photo"].tolist()[:3]
    assert sample["photo"].str.contains("/train/").all()
    assert form_path.with_name("sheet.html").read_text().count("<figure>") == 6

    sample.assign(verdict=list("iiidde")).to_csv(form_path, index=False)
    assert run_mask_audit(status=2, error="already contains verdicts")["verdict"].tolist() == list("iiidde")
    assert "3 of 6" in run_cli("audit", "verdicts", form_path).out
    assert pd.read_parquet(form_path.with_name("verdicts-rates.parquet"))["photos"].tolist() == [3, 1]
