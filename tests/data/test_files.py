"""Reading tables as people save them, and the `test` command."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

from ci_measures.cli.main import main
from ci_measures.data.tables import files, rows

_rng = np.random.default_rng(0)
_risk, _minority = _rng.uniform(50, 300, 240).round(2), _rng.random(240) < 0.4
CLEAN = pd.DataFrame(
    {
        "region": _rng.choice(["Süd", "Nord", "Küste, alt"], 240),
        "risk": _risk,
        "minority": _minority,
        "prämie $=<": (900 + 3 * _risk + 40 * _minority + 20 * _rng.normal(size=240)).round(2),
    }
)
ROLES = ["--x=prämie $=<", "--z=minority", "--given=risk"]


def text(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options)


def with_prices(pattern):
    return CLEAN.assign(**{"prämie $=<": CLEAN["prämie $=<"].map(pattern)})


VARIANTS = {
    "semicolons": text(sep=";", decimal=",").encode("cp1252"),
    "tabs": text(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 without a mark": text().encode("utf-16-le"),
    "bom": text(lineterminator="\r").encode("utf-8-sig"),
    "titles": ("Quotes, 2024\n\nexported today,,,\n" + text() + "\n,,,\nSource: our own\n").encode(),
    "blank rows": text().replace("\n", "\n\n").encode(),
    "hint": ("sep=|\n" + text(sep="|")).encode(),
    "spaces": text(sep=" ").encode(),
    "quotes after spaces": text(quoting=1).replace('","', '", "').encode(),
    "booleans": text().replace("True", "TRUE", 9).replace("False", "false", 9).encode(),
    "padding": text(sep=";").replace(";", " ; ").encode(),
    "currency": text(with_prices("${:,.2f}".format)).encode(),
    "grouped": text(
        with_prices(lambda v: f"{v:,.2f} €".translate(str.maketrans(",.", ".,"))), sep=";", decimal=","
    ).encode(),
    "quoted commas": text(decimal=",").encode(),
    "repeated header": (text(CLEAN[:100]) + text(CLEAN[100:])).encode(),
    "joined files": text(CLEAN[:100]).encode("utf-8-sig") + text(CLEAN[100:]).encode("utf-8-sig"),
}


def assert_reads_clean(path):
    table = files.read_table(path)
    for name in ("risk", "prämie $=<"):
        assert table.column(name).levels is None
        np.testing.assert_allclose(table.column(name).values, CLEAN[name], rtol=1e-14)
    for name in ("region", "minority"):
        assert table.column(name).labels() == CLEAN[name].astype(str).tolist()


@pytest.mark.parametrize("name", VARIANTS)
def test_text_variants_read_as_the_clean_file(name, tmp_path):
    (tmp_path / "table.csv").write_bytes(VARIANTS[name])
    assert_reads_clean(tmp_path / "table.csv")


def test_excel_and_parquet_read_as_the_clean_file(tmp_path):
    CLEAN.to_excel(tmp_path / "table.xlsx", index=False, startrow=2)
    CLEAN.to_parquet(tmp_path / "table.parquet")
    assert_reads_clean(tmp_path / "table.xlsx")
    assert_reads_clean(tmp_path / "table.parquet")
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        for sheet in "ab":
            CLEAN.to_excel(book, sheet_name=sheet)
    with pytest.raises(ValueError, match="--sheet"):
        files.read_table(tmp_path / "two.xlsx", needed=["risk"])
    with pd.ExcelWriter(tmp_path / "notes.xlsx") as book:
        CLEAN[["region"]].to_excel(book, sheet_name="notes")
        CLEAN.to_excel(book, sheet_name="data")
    assert files.read_table(tmp_path / "notes.xlsx", needed=["region", "risk"]).column("risk").values[0] == _risk[0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["(1.5)", "−2", "3e2", "+4.", "５．２５"], [-1.5, -2, 300, 4, 5.25]),
        (["5%", "12.5 %"], [0.05, 0.125]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1 234,5", "-", "#N/A"], [1234.5, np.nan, np.nan]),
    ],
)
def test_signs_percentages_and_marks_are_read_as_numbers(cells, expected, tmp_path):
    (tmp_path / "t.csv").write_text("a;b\n" + "".join(f"{cell};x\n" for cell in cells))
    np.testing.assert_allclose(files.read_table(tmp_path / "t.csv").column("a").values, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a;b\n1.234;x\n2.500;y\n", "ambiguous.*--decimal"),
        (b"a,b\n988,x\n1.234,y\n", "ambiguous.*--decimal"),
        (b"a;b\n1.5;x\n2,5;y\n", "mixes decimal"),
        (b"a,b\n1,x\n2,y\n3o,z\n", "data row 3 has '3o'"),
        (b"a,b\n1,x\n2,y,9\n3,z\n4,z\n", "line 3 .* has 3 cells"),
        (b"a,b\n01/02/2024,x\n03/04/2024,y\n", "ambiguous.*--dates=dmy or --dates=mdy"),
        (b"a,b\n19/08/24,x\n18/02/24,y\n", "--dates=dmy or --dates=ymd"),
        (b"a,b\n13/02/2024,x\n02/13/2024,y\n", "mixes dates"),
        (b"a,b\n2024-02-01,x\n2024-02-30,y\n", "data row 2 has '2024-02-30'"),
        (b"a,b\n5/31/55,x\n5/31/85,y\n", "century"),
        (b'a,b\n1,"x\n2,y\n', "line 2 .* never closed"),
        (b'a,b\n1,"x\n2,"y, z"\n3,z\n', "line 2 .* stray quote"),
        (b'a,b\n1,"\n2,y\n3,"\n4,z\n', "looks like a row"),
        (b"a,a\n1,2\n", "2 columns named.*a#1 or a#2"),
        (b"1,2\n3,4\n", "no header"),
        (b"b,a\nx,1\ny,2\nTotal,3\n", "totals.*move it"),
        (b"", "empty"),
        (b"a,b\n", "no rows"),
        (pickle.dumps(CLEAN), "pickle"),
    ],
)
def test_unclear_files_are_refused_with_the_cause(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        files.read_table(tmp_path / "t.csv").column("a")


def test_the_needed_names_tell_the_separator_from_a_list_in_every_row(tmp_path):
    (tmp_path / "t.csv").write_text("a,tags\n" + "1,x;y;z\n" * 30)
    assert files.read_table(tmp_path / "t.csv", needed=["a", "tags"]).column("tags").levels == ("x;y;z",)


def test_kept_rows_stay_in_their_places(tmp_path):
    (tmp_path / "t.csv").write_text("key,a,b\n007,1,x\n\n-,-,-\n,,\n010,2\nNA,3,y\nlast\n\n")
    table = files.read_table(tmp_path / "t.csv", keep_rows=True)
    assert table.text("key") == ["007", "", "", "", "010", "NA", "last"]
    assert table.column("a").labels() == ["1", "", "", "", "2", "3", ""]
    assert table.column("b").labels() == ["x", "", "", "", "", "y", ""]


def test_a_file_beyond_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(rows.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="the limit is 2 GiB"):
        files.read_table(tmp_path / "t.csv")


@pytest.fixture
def command(tmp_path, capsys):
    def run(frame, *flags, status=0):
        path = tmp_path / "table.csv" if isinstance(frame, pd.DataFrame) else frame
        if path is not frame:
            frame.to_csv(path, index=False)
        assert main(["test", str(path), *flags]) == status
        output, errors = capsys.readouterr()
        if status:
            assert errors.startswith("error: ") and errors.count("\n") == 1
        return errors if status else json.loads(output) | {"input_sha256": None} if "--json" in flags else output

    return run


def test_the_command_reports_types_and_the_finding(command, tmp_path):
    report = command(CLEAN, *ROLES, f"--plot={tmp_path / 'plot.pdf'}")
    assert "category, 2 levels" in report and "Evidence that prämie $=< depends on minority, given risk." in report
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")
    overridden = command(CLEAN, *ROLES, "--types=minority:number", "--json")
    assert overridden["columns"]["minority"].startswith("number") and overridden["pvalue"] < 0.01


def test_by_gives_one_corrected_result_for_each_value(command, tmp_path):
    frame = pd.concat([CLEAN, CLEAN[:3].assign(region="tiny")])
    record = command(frame, *ROLES, "--by=region", "--json", f"--plot={tmp_path / 'by.png'}")
    assert [result["value"] for result in record["results"]] == ["Küste, alt", "Nord", "Süd"]
    assert all(result["pvalue"] <= result["adjusted_pvalue"] < 0.05 for result in record["results"])
    assert "too few rows" in record["not_tested"]["tiny"]
    assert "Holm" in command(frame, *ROLES, "--by=region")


def test_the_command_reports_missing_rows_groups_and_degenerate_columns(command):
    holes = CLEAN.assign(risk=CLEAN["risk"].mask(CLEAN.index < 3), unused=np.nan)
    assert "risk has 3" in command(holes, *ROLES, status=1)
    assert command(holes, *ROLES, "--drop-missing", "--json")["dropped_rows"] == 3
    repeated = pd.concat([CLEAN.assign(unit=CLEAN.index)] * 3)
    assert "--groups" in command(repeated, *ROLES)
    assert command(repeated, *ROLES, "--groups=unit", "--json")["groups"] == 240
    assert command(CLEAN.assign(minority=True), *ROLES, "--json")["pvalue"] == 1
    assert "Degenerate" in command(CLEAN.assign(minority=2 * CLEAN["risk"]), *ROLES)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--x=rsk", "--z=minority"], "did you mean 'risk'"),
        (["--x=risk", "--z=risk"], "two roles"),
        (["--x=risk"], "--z"),
        ([*ROLES, "--method=kic"], "did you mean 'kci'"),
        ([*ROLES, "--types=risk:category"], "identifiers"),
        ([*ROLES, "--plot=plot.doc"], "plot format"),
    ],
)
def test_mistakes_get_one_line(command, flags, message):
    assert message in command(CLEAN, *flags, status=1)


def test_sample_files_give_their_known_findings(command, shared):
    for column, dependent in (("premium", True), ("fair_premium", False)):
        flags = f"--x={column}", "--z=minority", "--given=risk,region", "--json"
        clean = command(shared("inputs/quotes.csv"), *flags)
        assert command(shared("inputs/quotes_excel_de.csv"), *flags) == clean
        assert (clean["pvalue"] < 0.05) == dependent
    student = command(shared("data/student/student-mat.csv"), "--x=G3", "--z=G2", "--given=G1,sex,Mjob", "--json")
    assert student["rows"] == 395 and student["columns"]["G2"].startswith("number") and student["pvalue"] < 0.01
