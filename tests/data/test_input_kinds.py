"""Dates, spellings, marks, codes and containers: each gives the result of the plain form, or says why not."""

import datetime
import json
import tracemalloc
import zipfile

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from ci_measures import ci_test, screen
from ci_measures.cli.main import main
from ci_measures.data.schema import Schema
from ci_measures.data.tables import columns, files, spellings
from ci_measures.data.tasks import encoding, examples
from ci_measures.data.tasks.file_spec import FileSpec
from ci_measures.inference import query

ROWS = 60
_rng = np.random.default_rng(1)
DAYS = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(_rng.choice(360, ROWS, replace=False), "D"))
LOANS = pd.DataFrame(
    {
        "applied": DAYS,
        "income": _rng.integers(20_000, 90_000, ROWS),
        "gender": _rng.choice(["male", "female"], ROWS),
        "rate": _rng.normal(7, 1, ROWS).round(2),
    }
)
CODES = np.arange(ROWS) % 25


@pytest.fixture
def saved(tmp_path):
    def save(frame):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return tmp_path / "t.csv"

    return save


@pytest.fixture
def result(saved, capsys):
    """The command's JSON, or its error."""

    def run(frame, *flags):
        status = main(["test", str(saved(frame)), "--x=rate", "--z=gender", "--given=income,applied", "--json", *flags])
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output) | {"input_sha256": None}

    return run


def changed(name, value):
    """The loans with another first cell."""
    return LOANS.assign(**{name: [value, *LOANS[name][1:]]})


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y", "%m/%d/%Y %I:%M %p", "%d.%m.%Y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%m/%d/%y", "%Y/%m/%d"]
)
def test_dates_are_read_in_any_unambiguous_form(form, saved):
    column = files.read_table(saved(LOANS.assign(applied=DAYS.dt.strftime(form)))).column("applied")
    assert column.values.tolist() == [day.timestamp() for day in DAYS]


def test_a_flag_settles_dates_that_fit_both_orders(result):
    early = DAYS.map(lambda day: day.replace(day=1 + day.day % 12))
    written = LOANS.assign(applied=early.dt.strftime("%d/%m/%Y"))
    assert "--dates=dmy or --dates=mdy" in result(written)
    assert result(written, "--dates=dmy") == result(LOANS.assign(applied=early)) != result(written, "--dates=mdy")


def test_the_last_row_of_a_long_file_can_settle_it(tmp_path):
    (tmp_path / "t.csv").write_bytes(
        ("a;b;c\n" + "01/02/2024;1.234;x\n" * 70_000 + "13/02/2024;0,5;€\n").encode("cp1252")
    )
    a, b, c = files.read_table(tmp_path / "t.csv").columns(["a", "b", "c"], {}).values()
    assert (a.values[-1] - a.values[0], b.values[0], b.values[-1], c.levels) == (12 * 86400, 1234, 0.5, ("x", "€"))


def test_letter_case_is_warned_of_and_merged_on_request(result):
    shouted = changed("gender", LOANS["gender"][0].upper())
    assert any("--merge-spellings" in text for text in result(shouted)["warnings"])
    assert any("count as different" in text for text in ci_test("rate", "gender", data=shouted).warnings)
    assert result(shouted, "--merge-spellings") == result(LOANS.rename(columns=str.upper)) == result(LOANS)


def test_identical_columns_of_one_name_merge_and_different_ones_are_numbered(result, saved):
    twins, rivals = (pd.concat([LOANS, LOANS[["rate"]] + shift], axis=1) for shift in (0, 1))
    assert files.read_table(saved(twins)).names == list(LOANS) and result(twins) == result(LOANS)
    assert "use rate#1 or rate#2" in result(rivals)
    assert files.read_table(saved(rivals)).column("rate#2").values == pytest.approx(LOANS["rate"] + 1)
    assert main(["screen", str(saved(rivals)), "--target=income", "--exclude=rate,applied"]) == 0
    assert ci_test("rate", "gender", data=twins) == ci_test("rate", "gender", data=LOANS)
    with pytest.raises(ValueError, match="2 columns named 'rate', which differ"):
        ci_test("rate", "gender", data=rivals)


def test_further_marks_for_missing_values_can_be_named(result, tmp_path):
    assert "--missing" in result(changed("income", "*"))
    assert any("--missing" in text for text in result(changed("gender", "*"))["warnings"])
    expected = result(LOANS[1:])["pvalue"]
    for name, mark in (("income", "*"), ("gender", "*"), ("rate", -999.0)):
        assert result(changed(name, mark), "--missing=*,-999", "--drop-missing")["pvalue"] == expected
    changed("income", -999).to_parquet(tmp_path / "t.parquet")
    assert np.isnan(files.read_table(tmp_path / "t.parquet", missing=["-999"]).column("income").values).sum() == 1


def test_text_of_digits_is_a_category(saved, tmp_path):
    frame = pd.DataFrame({"zip": [f"{1034 + 400 * code:05}" for code in CODES], "ward": (CODES + 1).astype(str)})
    frame.to_parquet(tmp_path / "t.parquet")
    parquet, text = files.read_table(tmp_path / "t.parquet"), files.read_table(saved(frame))
    for name in frame:
        found = (
            parquet.column(name),
            *columns.from_values(name, frame[name]),
            *columns.from_values(name, [*frame[name]]),
        )
        assert all(column.levels and column.labels() == frame[name].tolist() for column in found)
    assert text.column("zip").levels[0] == "01034" and text.column("ward").levels is None
    assert text.column("zip", "number").values[0] == parquet.column("zip", "number").values[0] == 1034
    assert any("If they are amounts" in text for text in ci_test(LOANS["rate"], frame["ward"]).warnings)


def test_declared_categories_stay_categories(tmp_path):
    frame = pd.DataFrame({"code": pd.Categorical(CODES), "region": pd.Categorical(["NA", "EU", None] * (ROWS // 3))})
    arrow = pa.table({"code": pa.array(CODES).dictionary_encode(), "region": pa.array(frame["region"])})
    frame.to_parquet(tmp_path / "pandas.parquet")
    pq.write_table(arrow, tmp_path / "arrow.parquet")
    tables = [files.read_table(tmp_path / name) for name in ("pandas.parquet", "arrow.parquet")]
    for code, region in [columns.from_values("data", data) for data in (frame, arrow)] + [
        table.columns(table.names, {}).values() for table in tables
    ]:
        assert len(code.levels) == 25 and region.labels()[:3] == ["NA", "EU", ""]
    assert all(table.column("code", "number").values.tolist() == CODES.tolist() for table in tables)


def test_long_identifiers_beside_a_missing_one_stay_apart(tmp_path):
    ids = [None, *(2**60 + CODES[1:]).tolist()]
    for values in (pd.Series(ids, dtype="Int64"), pd.array(ids), pl.Series(ids), pa.array(ids), [np.nan, *ids[1:]]):
        assert len(columns.from_values("id", values, labels=True)[0].levels) == 25
    pq.write_table(pa.table({"id": ids}), tmp_path / "t.parquet")
    table = files.read_table(tmp_path / "t.parquet")
    assert len(table.column("id", "category").levels) == 25 and table.text("id")[:2] == ["", str(ids[1])]


def test_a_long_quoted_cell_is_read(result):
    letter = 'Dear Sir, or "Madam",\n' * 25 + "x" * 200_000
    assert result(LOANS.assign(letter=[letter] + ["none"] * (ROWS - 1))) == result(LOANS)


def built(x, z, given, data=None):
    found = query.build(x, z, given, data=data)
    return [(v.values.tolist(), v.categorical) for v in (found.x.values, found.z.values, found.y)]


def test_names_in_any_container_and_frames_of_any_library_give_one_query():
    frame = LOANS[["rate", "gender", "applied", "income"]]
    expected = built("rate", "gender", ["applied", "income"], frame)
    for names in (frame.columns[2:], ("applied", "income"), frame.columns.to_numpy()[2:]):
        assert built("rate", "gender", names, frame) == expected
    for names in (np.arange(2, 4), range(2, 4), [np.int64(2), np.int64(3)]):
        assert built(np.int64(0), np.int32(1), names, frame.set_axis(range(4), axis=1)) == expected
    for data in (pa.Table.from_pandas(frame), pl.from_pandas(frame).lazy()):
        assert built("rate", "gender", ["applied", "income"], data) == expected
        assert built(frame["rate"], frame["gender"], data.select(["applied", "income"])) == expected
    assert list(screen("rate", data=data.select("rate", "income")).results) == ["income"]


def test_periods_times_and_durations_are_seconds():
    seconds = 60 * CODES
    for values in (
        pd.Series(pd.to_datetime(seconds, unit="s")).dt.to_period("min"),
        pd.to_datetime(seconds, unit="s").to_period("min"),
        [datetime.time(0, code) for code in CODES],
        [datetime.timedelta(minutes=int(code)) for code in CODES],
    ):
        (column,) = columns.from_values("t", values)
        assert column.levels is None and column.values.tolist() == seconds.tolist()


def test_sparse_matrices_and_bfloat16_read_as_dense_floats():
    dense = np.column_stack([CODES, CODES % 2]).astype(np.float32)
    expected = built(LOANS["rate"], LOANS["gender"], dense)
    for given in (scipy.sparse.csr_matrix(dense), scipy.sparse.coo_array(dense), jnp.asarray(dense, jnp.bfloat16)):
        assert built(LOANS["rate"], LOANS["gender"], given) == expected
    torch = pytest.importorskip("torch")
    assert built(LOANS["rate"], LOANS["gender"], torch.tensor(dense, requires_grad=True).bfloat16()) == expected


def test_columns_out_of_use_are_not_held(tmp_path):
    unused = f",{'x' * 60}" * 40
    header = ",".join(["a", *(f"b{index}" for index in range(40))])
    (tmp_path / "t.csv").write_text(f"{header}\n" + "".join(f"{row}{unused}\n" for row in range(24_000)))
    table = files.read_table(tmp_path / "t.csv")
    tracemalloc.start()
    column = table.column("a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert column.values[-1] == 23_999 and peak < (tmp_path / "t.csv").stat().st_size / 3


def test_a_run_reads_labels_as_it_stored_them(tmp_path):
    grade, region = pd.array([1, None, 2], "Int64"), pd.Categorical(["EU", "EU", "NA"])
    pd.DataFrame({"grade": grade, "region": region}).to_parquet(tmp_path / "new.parquet")
    cells = files.read_table(tmp_path / "new.parquet")
    grade, region = Schema([["2.0", "1.0"], ["EU"]], ["grade", "region"]).read(cells)
    assert grade.labels() == ["1.0", "", "2.0"] and region.labels() == ["EU", "EU", ""]
    assert Schema([["NA", "EU"]], ["region"]).read(cells)[0].labels()[2] == "NA"


def test_different_columns_of_one_name_are_dropped_together(tmp_path):
    (tmp_path / "t.csv").write_text(
        "rate,a,rate,z,y\n" + "".join(f"{i},{i % 7},{-i},{i % 3},{i % 5}\n" for i in range(9))
    )
    spec = FileSpec(path=str(tmp_path / "t.csv"), target=("y",), protected=("z",), drop=("rate",))
    assert [column.name for column in examples.from_table(spec, spec.path).inputs] == ["a", "z"]


def test_durations_are_read_and_unclear_centuries_and_error_cells_are_warned_of(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("took,born,kind\n25:08:00,15/03/60,a\n0 days 12:00:01,16/03/67,#REF!\n01:00:00,17/03/66,\\N\n")
    table = files.read_table(path, date_order="dmy")
    assert table.column("took").values.tolist() == [90_480, 43_201, 3600]
    assert "in the future" in table.column("born").note
    assert [remark.split("'")[1] for remark in spellings.remarks(table.column("kind"))] == ["#REF!", "\\\\N"]


@pytest.mark.parametrize("written", ["utf-8", "utf-8-sig", "cp1252"])
def test_utf_8_is_read_as_such_whatever_is_named(written, tmp_path):
    (tmp_path / "t.csv").write_text("id,a\nJörg,1\n", encoding=written)
    assert files.read_table(tmp_path / "t.csv", encoding="cp1252").text("id") == ["Jörg"]


def test_a_key_keeps_its_spaces_beside_padded_quotes_and_a_repeated_header(tmp_path):
    (tmp_path / "t.csv").write_text('a, id\n1, "b, c"\na, id\n2,  7\n3, "d"\n')
    assert files.read_table(tmp_path / "t.csv").text("id") == ["b, c", "  7", "d"]


def test_a_partly_labelled_column_of_stata_is_no_category(tmp_path):
    labels = {"age": {89: "89 or older"}, "sex": {0: "m", 1: "f"}, "pay": {-99: "refused"}}
    frame = pd.DataFrame({"age": [24, 89, 53], "sex": [0, 1, 0], "pay": [0.5, 1.5, 2]})
    frame.to_stata(tmp_path / "t.dta", value_labels=labels)
    table = files.read_table(tmp_path / "t.dta")
    with pytest.raises(ValueError, match=r"age holds numbers, but data row 2 has '89 or older'.*--missing"):
        table.column("age")
    assert table.column("pay").values.tolist() == [0.5, 1.5, 2] and table.column("sex").labels() == ["m", "f", "m"]
    age = files.read_table(tmp_path / "t.dta", missing=["89 or older"]).column("age")
    np.testing.assert_array_equal(age.values, [24, np.nan, 53])


def test_integers_that_floats_would_merge_stay_apart(saved):
    codes = 2**60 + CODES % 3
    for values in (codes, -codes, codes.astype(object), pd.array([None, *codes], "Int64"), pl.Series([None, *codes])):
        assert len(columns.from_values("z", values)[0].levels) == 3
    table = files.read_table(saved(pd.DataFrame({"z": codes, "nanoseconds": 2**60 + 10**9 * CODES})))
    assert len(table.column("z").levels) == 3 and table.column("nanoseconds").levels is None


def test_the_stored_order_settles_later_dates(saved):
    first = files.read_table(saved(pd.DataFrame({"day": ["13/02/2020", "01/02/2020"], "a": 1}))).column("day")
    later = files.read_table(saved(pd.DataFrame({"day": ["01/02/2020"], "a": 1})))
    for schema in (Schema.infer([first]), Schema.from_json([encoding.learn(first, np.arange(2))])):
        assert schema.read(later)[0].values[0] == pd.Timestamp("2020-02-01").timestamp()


@pytest.mark.parametrize("cells", [["1.234", "988.000"], ["988", "1.234", "1.25"], ["0", "1", "1.234"]])
def test_decimals_between_commas_are_decimals(cells, saved):
    column = files.read_table(saved(pd.DataFrame({"a": cells, "b": "x"}))).column("a")
    assert column.values.tolist() == list(map(float, cells))


def test_durations_are_not_dates():
    dates, durations = (columns.from_values("t", values) for values in (DAYS, DAYS - DAYS[0]))
    with pytest.raises(ValueError, match="holds durations, where the first table had dates"):
        Schema.infer(dates).apply(durations)


def test_a_zip_of_several_files_is_refused_and_digits_in_folder_names_stay_labels(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        for name in ("t.csv", "u.csv"):
            archive.writestr(name, "a,b\n1,x\n")
    with pytest.raises(ValueError, match=r"Only one file.*u\.csv"):
        files.read_table(tmp_path / "t.zip")
    pd.DataFrame({"a": [1, 2, 3], "z": ["007", "07", "7"]}).to_parquet(tmp_path / "parts", partition_cols=["z"])
    assert files.read_table(tmp_path / "parts").column("z").labels() == ["007", "07", "7"]


def test_months_and_quarters_are_dates_and_seasons_are_not(saved):
    written = {"a": ["2019-10", "2020-01"], "b": ["2019Q4", "2020-Q1"], "c": ["Oct 2019", "January 2020"]}
    path = saved(pd.DataFrame({**written, "season": ["2011-12", "2012-13"], "t": [0.5, 1]}))
    *periods, season = files.read_table(path).columns([*written, "season"], {}).values()
    assert all(c.values.tolist() == [1569888000, 1577836800] for c in periods) and season.levels
