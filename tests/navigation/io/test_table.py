import gzip

import numpy as np
import pytest

from nir_nav import Reading, read_recording, write_recording
from nir_nav.errors import DataError

CLEAN_TABLE = "t,ax,x,y\n0.0,1.5,0,0\n0.01,-2.25,,\n0.02,3,0.5,1\n"


def read_table(tmp_path, text, name="log.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_recording(tmp_path / name, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_TABLE,
        "\ufeff" + CLEAN_TABLE,
        CLEAN_TABLE.replace("\n", "\r\n"),
        CLEAN_TABLE.replace("\n", "\r"),
        CLEAN_TABLE.replace(",", ";").replace(".", ","),
        CLEAN_TABLE.replace(",", "\t"),
        CLEAN_TABLE.replace(",", " , "),
        CLEAN_TABLE.upper(),
        CLEAN_TABLE.rstrip(),
        CLEAN_TABLE.replace("-", "\u2212").replace("3", "\uff13"),
        f"```csv\n{CLEAN_TABLE}```\n",
        CLEAN_TABLE.replace("y\n", "y\ns,m/s²,-,\n"),
        CLEAN_TABLE.replace("t,ax,x", "t (sec),ax [m s^-2],x(metres)"),
        CLEAN_TABLE.replace("y\n", "y,x (px)\n").replace(",0\n", ",0,7\n"),
        "t,ax,x,y\n[ms],[m/s/s],[cm],[mm]\n0,1.5,0,0\n10,-2.25,,\n20,3,50,1000\n",
        "t (ms),ax,x (cm),y\n0,1.5,0,0\n10,-2.25,,\n20,3,50,1\n",
        "Walk of 3 May\n\n" + CLEAN_TABLE,
        "# " + CLEAN_TABLE,
        CLEAN_TABLE.replace("\n", "\n\n,,,\n"),
        CLEAN_TABLE.replace("\n", ",\n"),
        CLEAN_TABLE + "0.03,4",
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN_TABLE.splitlines()),
        "y,note,t,x,ax\n0,start,0.0,0,1.5\n,,0.01,,-2.25\n1,end,0.02,0.5,3\n",
        "t (s) ax [m/s2] x y\n0.0 1.5 0 0\n0.01 -2.25 nan nan\n0.02 3 0.5 1\n",
        "t  ax    x   y\n0.0 1.5 0 0\n0.01 -2.25 nan nan\n0.02 3 0.5 1\n",
    ],
)
def test_table_dialects_parse_to_the_same_recording(text, tmp_path):
    recording = read_table(tmp_path, text)
    np.testing.assert_equal(recording.t, [0, 0.01, 0.02])
    np.testing.assert_equal(
        dict(recording.channels),
        {"ax": [1.5, -2.25, 3], "x": [0, np.nan, 0.5], "y": [0, np.nan, 1]},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a log of a known format"),
        ("time,ax,ay\n0,1,1\n", "no header row with a column 't'"),
        ("time,ax\n0,1\n", "--column t=NAME"),
        ("t,ax\n", "no rows"),
        (
            "t,ax\ns,ft/s2\n0,1\n1,1\n",
            "line 2, column 'ax': 'ft/s2' is not a known unit of acceleration",
        ),
        ("t,ax\ns,g\n0,1\n1,one\n", "line 4, column 'ax'"),
        ("t,ax\n0,one\n1,1\n", "line 2, column 'ax': 'one' is not a number"),
        ("t,ax\n0,1\n", "at least 2"),
        ("t,ax,ax\n0,1,1\n1,1,1\n", "'ax' appears twice"),
        ("title\nt,ax\n0,1\n\n1,one\n", "line 5, column 'ax': 'one' is not a number"),
        ("t,ax\n0,1\n2,1\n1,1\n", "line 4, column 't': time runs backwards"),
        ("t,ax\n0,1\n,1\n1,1\n", "line 3, column 't': the value is blank"),
        ("t,ax\n0,1\n1,1,5\n", "line 3: the row does not split"),
        ("t,ax\n0,0,1,5\n1,0,1,5\n", "line 2: the row does not split"),
    ],
)
def test_invalid_table_is_rejected_with_its_location(text, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read_table(tmp_path, text)


def test_unit_option_overrides_the_declared_unit_and_is_applied_once(tmp_path):
    reading = Reading(columns={"t": "Time (ms)"}, units={"time": "ms", "acceleration": "m/s2"})
    recording = read_table(tmp_path, "Time (ms),ax (g)\n0,1\n500,2\n", reading=reading)
    np.testing.assert_equal([recording.t, recording.channels["ax"]], [[0, 0.5], [1, 2]])


def test_mapped_column_rejects_an_unknown_unit_but_accepts_an_axis_label(tmp_path):
    text = "t,acc[0],Acc (Y),East (ft)\n0,1,3,5\n1,2,4,6\n"
    axis_columns = {"ax": "acc[0]", "ay": "Acc (Y)"}
    recording = read_table(tmp_path, text, reading=Reading(columns=axis_columns))
    assert recording.dense(["ax", "ay"]).tolist() == [[1, 3], [2, 4]]
    with pytest.raises(DataError, match="'ft' is not a known unit of position"):
        read_table(tmp_path, text, reading=Reading(columns={"x": "East (ft)"}))


def test_truncated_gzip_is_rejected(tmp_path):
    with pytest.raises(DataError, match="cannot read"):
        read_table(tmp_path, gzip.compress(CLEAN_TABLE.encode())[:-12], "log.csv.gz")


def test_unrequested_columns_are_not_validated(tmp_path):
    assert list(read_table(tmp_path, "t,ax,x\n0,1,?\n1,2,?\n", channels=["ax"]).channels) == ["ax"]


@pytest.mark.parametrize("name", ["walk.csv", "walk.csv.gz"])
def test_round_trip_preserves_values_and_the_simulated_flag(walk, tmp_path, name):
    write_recording(walk, tmp_path / name)
    loaded = read_recording(tmp_path / name)
    assert loaded.simulated
    np.testing.assert_allclose(
        loaded.dense(list(walk.channels)), walk.dense(list(walk.channels)), atol=1e-14
    )


def test_block_size_changes_neither_values_nor_line_numbers(walk_file, monkeypatch):
    expected = read_recording(walk_file)
    monkeypatch.setattr("nir_nav.navigation.io.table.BLOCK_CHARACTER_COUNT", 9000)
    actual = read_recording(walk_file)
    np.testing.assert_equal(
        [actual.t, actual.lines, dict(actual.channels)],
        [expected.t, expected.lines, dict(expected.channels)],
    )


@pytest.mark.parametrize("header", ["GPS X,GPS Y", "gpsX,gpsY", "gps-x,gps-y"])
def test_optional_column_names_ignore_case_and_word_separators(header, tmp_path):
    (tmp_path / "log.csv").write_text(f"t,ax,{header}\n0,1,2,3\n1,1,4,5\n2,1,6,7\n")
    assert read_recording(tmp_path / "log.csv").channels["gps_y"][:2].tolist() == [3, 5]


@pytest.mark.parametrize("row", ["#DIV/0!,1,2", "1,#VALUE!,2"])
def test_spreadsheet_error_is_not_parsed_as_a_comment(row, tmp_path):
    (tmp_path / "log.csv").write_text(f"t,ax,ay\n0,1,2\n{row}\n2,1,2\n")
    with pytest.raises(DataError, match=r"line 3, column .* is not a number"):
        read_recording(tmp_path / "log.csv")


def test_dash_in_a_units_row_keeps_the_header_unit(tmp_path):
    (tmp_path / "log.csv").write_text("t (ms),ax\n-,g\n0,1\n500,1\n")
    assert read_recording(tmp_path / "log.csv").duration == 0.5
