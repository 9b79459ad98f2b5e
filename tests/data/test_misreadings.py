"""Files that could be misread in silence: each is read rightly, or refused with the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ci_measures.cli.main import main
from ci_measures.data.tables import columns, files

NUMBERS = pd.DataFrame(np.random.default_rng(0).normal(50, 5, (90, 3)).round(1), columns=list("xzy"))
TEST = ["test", "t.csv", "--x=x", "--z=z", "--given=y"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(cells, wanted=None, **options):
    Path("t.csv").write_text("a,b\n" + "".join(f"{cell},x\n" for cell in cells))
    return files.read_table("t.csv", **options).column("a", wanted)


@pytest.mark.parametrize(
    ("cells", "pair"),
    [
        (["1.1", "1.2", "1.9", "1.10", "2.0"], "'1.10'.*'1.1'"),
        ([f"2024.{month}" for month in range(1, 13)], "'2024.10'.*'2024.1'"),
        (["1", "1-", "2", "2-", "3"], "'1-'.*'1'"),
    ],
)
def test_versions_and_grades_are_not_merged(cells, pair):
    with pytest.raises(ValueError, match=f"{pair}.*--types=a:category"):
        read(cells)
    assert read(cells, "category").labels() == cells and read(cells, "number").levels is None


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "1.50", "2.25"], [1.5, 1.5, 2.25]),
        (["1.1", "1.10", "1.05"], [1.1, 1.1, 1.05]),
        (["12-", "5-", "3"], [-12, -5, 3]),
        (["$ 5", "$ -", "$ 7"], [5, np.nan, 7]),
        (["2024-01-01 12:00 GMT+2", "2024-01-01 12:00 UTC-03:00"], [1704103200, 1704121200]),
    ],
)
def test_measurements_stay_numbers(cells, expected):
    np.testing.assert_array_equal(read(cells).values, expected)


def test_two_digit_years_follow_one_rule():
    with pytest.raises(ValueError, match="century"):
        read(["25/01/1975", "20/01/62"])
    assert "in the future" in read(["20/01/62 10:00 +0100", "21/01/63 10:00 +0100"]).note


def test_na_is_a_level_where_it_is_quoted_or_declared():
    assert read(['"NA"', '"EU"', "NA"]).labels() == ["NA", "EU", ""]
    assert read(['"NA"', '"EU"'], missing=["NA"]).labels() == ["", "EU"]
    assert read(['"NA"', '"1.5"']).labels() == ["", "1.5"]
    assert read(["NA", "EU", "null"], "category").labels() == ["NA", "EU", ""]
    assert read(["NA", "EU", "", "null"], "verbatim").labels() == ["NA", "EU", "(blank)", "null"]
    with pytest.raises(ValueError, match="--types=a:verbatim"):
        columns.complete_rows([read(["NA", "EU"])], False, "--drop-missing")


@pytest.mark.parametrize("label", ["All", "Итого", ""])
@pytest.mark.parametrize("summary", ["sum", "mean"])
def test_a_summary_row_is_told_by_its_values(label, summary, capsys):
    shops = NUMBERS.set_axis([f"s{row}" for row in NUMBERS.index])
    pd.concat([shops, shops.agg([summary]).set_axis([label]).round(2)]).to_csv("t.csv")
    assert main(TEST) == 1 and "row 91 holds the totals" in capsys.readouterr().err


@pytest.mark.parametrize("extra", [{}, {"note": ""}])
def test_rs_header_has_no_cell_for_the_row_names(extra):
    NUMBERS.assign(**extra).set_axis(range(1, 91)).to_csv("t.tsv", sep="\t", index_label=False)
    table = files.read_table("t.tsv", needed=["x", "y"])
    assert [table.column(name).values.tolist() for name in NUMBERS] == NUMBERS.T.to_numpy().tolist()
    assert "as R writes it" in table.notes[0]


@pytest.mark.parametrize("separator", ",\t")
def test_a_trailing_separator_shifts_nothing(separator):
    Path("t.csv").write_text("id,x\n7,1.5,\n9,2.5,\n4,0.5,\n".replace(",", separator))
    assert files.read_table("t.csv").column("x").values.tolist() == [1.5, 2.5, 0.5]


@pytest.mark.parametrize(
    ("encoding", "cities"),
    [
        ("cp1250", ["Łódź", "Gdańsk", "Kraków"]),
        ("cp1251", ["Москва", "Казань", "Самара"]),
        ("shift_jis", ["東京", "大阪", "さいたま"]),
        ("gbk", ["北京", "上海", "广州"]),
        ("cp1252", ["Zürich", "Genève", "Besançon"]),
    ],
)
def test_letters_are_right_and_a_guess_is_named(encoding, cities):
    NUMBERS.assign(z=cities * 30).to_csv("t.csv", index=False, encoding=encoding)
    table = files.read_table("t.csv")
    assert list(table.column("z").levels) == cities and "--encoding" in table.notes[0]
    assert not files.read_table("t.csv", encoding=encoding).notes


def test_the_listing_names_a_guessed_encoding(capsys):
    NUMBERS.assign(z=["Łódź", "Gdańsk"] * 45).to_csv("t.csv", index=False, encoding="cp1250")
    assert main(TEST) == 0 and "(Łódź, Gdańsk)\n  y  number" in (listing := capsys.readouterr().out)
    assert "1250. If letters are wrong, name one with --encoding" in listing


def test_compressed_files_folders_stata_and_arff():
    frame = NUMBERS.assign(kind=["a"] * 45 + ["b"] * 45)
    for name in ("t.csv.gz", "t.csv.bz2", "t.zip"):
        frame.to_csv(name, index=False)
    frame.to_parquet("folder", partition_cols=["kind"])
    frame.to_stata("t.dta", write_index=False)
    fields = "".join(f"@attribute {name} numeric\n" for name in NUMBERS) + "@attribute kind {a,b}\n"
    Path("t.arff").write_text(f"@relation t\n{fields}@data\n{frame.to_csv(index=False, header=False)}")
    for name in ("t.csv.gz", "t.csv.bz2", "t.zip", "folder", "t.dta", "t.arff"):
        x, kind = files.read_table(name).columns(["x", "kind"], {}).values()
        assert x.values.tolist() == frame["x"].tolist() and kind.labels() == frame["kind"].tolist(), name
    for name in ("t.csv.gz", "t.zip", "t.dta"):
        Path(name).write_bytes(Path(name).read_bytes()[:200])
        with pytest.raises(ValueError, match="cannot be"):
            files.read_table(name)
