import bz2
import gzip
from itertools import zip_longest

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from switchid import InputError
from switchid.cli.readers import ReadOptions, read_table

from .sample_table import CLEAN, FRAME, VALUES

NAN = np.nan
BODY = CLEAN.partition("\n")[2]
DECIMAL_COMMAS = CLEAN.replace(",", ";").replace(".", ",")


def insert_below_header(lines):
    return CLEAN.replace("level\n", f"level\n{lines}\n")


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "tabs and spaces": CLEAN.replace(",", "\t", 1).replace(",", "  ").replace("  ", "\t", 1),
    "decimal commas": DECIMAL_COMMAS,
    "decimal commas and spaces": DECIMAL_COMMAS.replace(";", " "),
    "quoted decimal commas": '"'
    + DECIMAL_COMMAS.strip().replace(";", '","').replace("\n", '"\n"')
    + '"',
    "thousands points": DECIMAL_COMMAS.replace("1200", "1.200").replace("1013", "1.013"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "trailing separators": CLEAN.replace("\n", ",\n") + ",,,\n,,,\n",
    "blank lines": "\n" + CLEAN.replace("\n", "\n  \n"),
    "comments": "# rig 2, 3.5\n" + CLEAN.replace("\n2,", "\n#9,9,9\n% pause\n2,") + "# end\n",
    "commented header": "# " + CLEAN,
    "title": "Tank test, run 4\n\n" + CLEAN,
    "details": "sep=,\nOutput,level\nRate,100\nSamples,4,4\n2024\n" + CLEAN,
    "groups": ",Tank,Tank\n" + CLEAN,
    "units": insert_below_header("s,1/min,m^3"),
    "units of a ratio": insert_below_header("[s],1,[m]"),
    "letter case": CLEAN.upper().replace(",", " , "),
    "other notations": CLEAN.replace("-1.5", "\u22121.5").replace("980.5", "+9.805D+02"),
    "padded quotes": CLEAN.replace("980.5", ' "980.5" '),
    "wrapped name": CLEAN.replace("time", '"time\n(s)"'),
    "title with an open quote": '"Tank test\n\n' + CLEAN,
    "UTF-16": ("°C\n" + CLEAN).encode("utf-16"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows-1252": ("°C\n" + CLEAN).encode("cp1252"),
    "remarks": CLEAN.replace("level", "level,Comment").replace("980.5", '980.5,"a, b\nc"'),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("columns", [("level", "pump"), ("3", "2")])
@pytest.mark.parametrize("time", [None, "1"])
def test_every_form_gives_the_clean_values(read_content, form, columns, time):
    table = read_content(FORMS[form], *columns, time=time)
    np.testing.assert_array_equal(table.signals, VALUES)
    if form != "commented header":
        assert [name.lower() for name in table.signals] == ["level", "pump"]


LABVIEW = (
    "LabVIEW Measurement\t\nWriter_Version\t2\n***End_of_Header***\t\n\t\nChannels\t2\t\t\n"
    "Samples\t4\t4\t\nY_Unit_Label\tg\tm/s^2\t\nX0\t0,0E+0\t0,0E+0\t\n***End_of_Header***\t\t\t\n"
    "X_Value\tForce (N)\tAngle\tComment\n"
    "\t0,5\t1,25\tstart\n\t1,5\t2,25\n\t2,5\t3,25\n\t3,5\t4,25\n"
)


@pytest.mark.parametrize(
    ("content", "column", "name", "values"),
    [
        (LABVIEW, "2", "Force (N)", [0.5, 1.5, 2.5, 3.5]),
        (LABVIEW, "angle", "Angle", [1.25, 2.25, 3.25, 4.25]),
        ("x-axis,1,2\nsecond,Volt,Volt\n0,5,7\n1,6,8\n", "1", "1", [5, 6]),
        ("x-axis,1\nsecond,Volt\n0.0,5\n0.1,6\n", "1", "1", [5, 6]),
        ("t,1,2\n0,5,7\n1,6,8\n", "2", "2", [7, 8]),
        ("Channel,1\nt,y\n0.5,5\n1.5,6\n", "1", "t", [0.5, 1.5]),
        ("# 1\t2  3\n\n1.5\t2.5  3\n4.5\t5.5  6\n", "column2", "column2", [2.5, 5.5]),
        ("1,2\n5.5,6\n7.5,8\n", "2", "column2", [2, 6, 8]),
        (",\n5.5,\n7.5,8\n9.5,1\n", "2", "column2", [NAN, NAN, 8, 1]),
        ('"u","y","Ts",\n1,2,4,\n3,4,,\n5,6,,\n\n', "y", "y", [2, 4, 6]),
        ("u,y\n,\n1,\n,\nNA,n/a\n2,3\n", "y", "y", [NAN, NAN, NAN, NAN, 3]),
        ("u,y\n#N/A,1\n2,3\n", "y", "y", [1, 3]),
        ("u,y\nNA,3.5\n4.5,NA\n5.5,NA\n", "y", "y", [3.5, NAN, NAN]),
        ("state,y\nidle,NaN\nrun,1.5\nrun,2.5\n", "2", "y", [NAN, 1.5, 2.5]),
        ("u y\n1 1.5\n\t# pause\n2 2.5\n", "y", "y", [1.5, 2.5]),
        ("v,V\n1.5,2\n3.5,4\n", "V", "V", [2, 4]),
        ("%open,y\n1.5,2\n3.5,4\n", "%open", "%open", [1.5, 3.5]),
        ("De\u0301bit,y\n1.5,2\n3.5,4\n", "DÉBIT", "De\u0301bit", [1.5, 3.5]),
        ("quarter,inf\n1954Q3,\n1954Q4,2.5\n", "inf", "inf", [NAN, 2.5]),
        ("valve,y\nTRUE,1\nfalse,2\n", "valve", "valve", [1, 0]),
        ('water level\n1.5\n""\nNaN\n2\n\n', "water level", "water level", [1.5, NAN, NAN, 2]),
        ("y\n1,5\n2\n-3,25\n4,75\n", "y", "y", [1.5, 2, -3.25, 4.75]),
        ("a;y\n0,5;1,234\n1,5;987\n", "y", "y", [1.234, 987]),
        ("y,note\n1.5,10 20\n2.5,10 20\n", "y", "y", [1.5, 2.5]),
        ("a,y\n1,5\n2,25\n", "a", "a", [1, 2]),
    ],
)
def test_header_and_missing_values_are_detected(read_content, content, column, name, values):
    signals = read_content(content, column).signals
    assert list(signals) == [name]
    np.testing.assert_array_equal(signals[name], values)


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (CLEAN.replace("980.5", "ERR"), (), "Line 3, column 'level' holds 'ERR'"),
        (CLEAN.replace("1200.25", "ERR"), ("3",), "Line 2, column 'level' holds 'ERR'"),
        (CLEAN.replace("980.5", "1_000"), (), "Line 3, column 'level'"),
        (CLEAN.replace("980.5", "1e999"), (), "Line 3, column 'level' is infinite"),
        (CLEAN.replace("980.5", "1,980.5"), (), "Line 3.* has 4 cells"),
        (CLEAN.replace("-1.5,", ""), ("pump",), "Line 3.* has 2 cells"),
        (CLEAN.replace(",", " ").replace("-1.5", ""), ("pump",), "Line 3.* has 2 cells"),
        (CLEAN.replace("time,", ""), (), "2 names, and the rows have 3"),
        (CLEAN.replace("time", "time, s"), ("pump",), "4 names, and the rows have 3"),
        (CLEAN.replace("time", "time s").replace(",", " "), ("pump",), "4 names"),
        (CLEAN + CLEAN, (), "Line 6, column 'level'"),
        (CLEAN + "Total,1.375,3200.875\n", (), "Line 6.* a total"),
        ("day,y\n1 Jan,1\n2 Jan,2\nJan Total,3\n1 Feb,4\n2 Feb,5\n", ("y",), "Line 4.* a total"),
        ("t;y\n1;1\n2;2\nSUBTOTAL:;3\n3;4\n4;5\n", ("y",), "Line 4.* a total"),
        (insert_below_header("Gain,2,10"), (), "Line 2.* a sample or a part of the header"),
        (CLEAN.replace("time", "level"), (), "Columns 1 and 3 are both named"),
        (CLEAN, ("level", "3"), "requested twice"),
        (CLEAN, ("flow",), "no column 'flow'. The columns are 'time', 'pump', 'level'"),
        (BODY, ("level",), "No header was found: give a number from 1 to 3"),
        ("ERR,0.5,1.5\n" + BODY, ("2",), "Line 1.* a sample or a part of the header"),
        (",0,1\n" + BODY, ("2",), "Line 1.* a sample or a part of the header"),
        ("x,m\nm,kg\n1.5,2\n2.5,3\n", ("m",), "Lines 1 and 2 could both be the header"),
        ("y\nabout 12\n1\n2\n", ("y",), "Line 2, column 'y'"),
        ("day,y\n2024-01-01,ERR\n2024-01-02,1\n", ("y",), "Line 2, column 'y'"),
        ("y\n1\n\n2\n", ("y",), "Line 3 is blank"),
        ("u;y\n1;1,234\n2;2,345\n", ("y",), "Line 2.* decimal mark or a thousands"),
        ("u;y\n1;1.234\n2;987\n", ("y",), "Line 2.* decimal mark or a thousands"),
        ("u\ty\n0.5\t1,234\n1.5\t2,345\n", ("y",), "Line 2.* decimal mark or a thousands"),
        ("u;y\n0,5;1.234\n1,5;2.345\n", ("y",), "Line 2.* decimal mark or a thousands"),
        ("y\n1,234\n2,345\n", ("y",), "Line 2.* decimal mark or a thousands"),
        ("y\nERR\n1\n2\n", ("1",), "Line 2, column 'y' holds 'ERR'"),
        ("y\nwait\nwait\n1\n2\n", ("y",), "Line 2, column 'y' holds 'wait'"),
        ("t,y\n" + "1,2.5\n" * 8 + ",20\n", ("y",), "Line 10.* a total"),
        ("y,note\n1,\n2,\n1.5,Mean\n,\n# end\n", ("y",), "Line 4.* a total"),
        ("u;y\n1;1,5\n2;2.5\n", ("y",), "Line 3.* decimal mark is ','"),
        ("1,5\n2,25\n", ("1",), "one number or two"),
        ('y,note\n1,"\n2,x\n3,"\n4,x\n', ("y",), "Line 2 opens a quote"),
        ("u,y\n1,\n2,\n", ("y",), "'y' holds no numbers"),
        ("u,y\n", ("y",), "No rows of numbers"),
        ("", (), "No rows of numbers"),
        (b"\x81\x8d\x00\xd8\x00\xd8\xff" + CLEAN.encode() * 3, (), "--encoding"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), (), "HDF5 files are not supported"),
        ("t\ty\n1\t0.5\t7\n2\t1.5\t8\n", ("y",), "2 names, and the rows have 3"),
        ("u,y\n1,2,5\n2,3,25\n", ("y",), "2 names, and the rows have 3"),
        (",,u,y\nGain,,2,10\n,,1,2.5\n,,2,3.5\n", ("y",), "Line 2.* a sample or a part"),
        ('y,note\n1,"a\n\nb"\n# c\n2\nx,d\n' + "3,e\n" * 5, ("y",), "Line 7, column 'y' holds 'x'"),
    ],
)
def test_ambiguous_or_invalid_file_is_rejected_with_the_cause(
    read_content, content, columns, message
):
    with pytest.raises(InputError, match=f"data.csv: .*{message}"):
        read_content(content, *columns)


@pytest.mark.parametrize(
    ("content", "column", "options", "expected"),
    [
        ("u;y\n1;1,234\n2;2,345\n", "y", {"decimal": ","}, [1.234, 2.345]),
        ("u;y\n1;1,234\n2;2,345\n", "y", {"decimal": "."}, [1234, 2345]),
        ("1,5\n2,25\n", "1", {"decimal": ","}, [1.5, 2.25]),
        ("1,5\n2,25\n", "1", {"decimal": "."}, [1, 2]),
        ("1,5\n2,25\n", "1", {"delimiter": ","}, [1, 2]),
        ("u:y\n1:1.5\n2:2\n::\n", "y", {"delimiter": ":"}, [1.5, 2]),
        ("水位\n1.5\n2\n".encode("shift_jis"), "水位", {"encoding": "shift_jis"}, [1.5, 2]),
        ("x,m\nm,kg\n1.5,2\n2.5,3\n", "m", {"header_row": 1}, [2, 3]),
        ("x,m\nm,kg\n1.5,2\n2.5,3\n", "m", {"header_row": 2}, [1.5, 2.5]),
        ("450,550\n1.5,2\n2.5,3\n", "550", {"header_row": 1}, [2, 3]),
        ("u,y\n1,2,5\n2,3,25\n", "3", {"header_row": 0}, [5, 25]),
        pytest.param("a\n" * 2000 + "u,y\n1,2\n", "y", {"header_row": 2001}, [2], id="long title"),
    ],
)
def test_options_resolve_ambiguities(read_content, content, column, options, expected):
    assert read_content(content, column, **options).signals.iloc[:, 0].tolist() == expected


@pytest.mark.parametrize("header_row", [2, 99])
def test_empty_header_row_is_rejected(read_content, header_row):
    with pytest.raises(InputError, match=f"--header-row is {header_row}, but that line is empty"):
        read_content("Tank test\n\n" + CLEAN, header_row=header_row)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["ambient °C", "Füllstand", "Débit [m³/h]", "µ"])
def test_names_are_decoded(read_content, encoding, name):
    assert list(read_content(CLEAN.replace("level", name).encode(encoding), name).signals) == [name]


def test_utf8_past_the_encoding_detection_window_is_read(read_content):
    content = "u,y\n" + "1.5,2\n" * 1000 + ("#" + "x" * 999 + "\n") * 4100 + "1.5,\N{MINUS SIGN}3\n"
    assert read_content(content, "y").signals["y"].iloc[-1] == -3


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2)])
def test_compressed_text_is_read(read_content, suffix, module):
    table = read_content(module.compress(CLEAN.encode()), file_name=f"data.csv.{suffix}")
    np.testing.assert_array_equal(table.signals, VALUES)


def test_truncated_archive_is_rejected(read_content):
    with pytest.raises(InputError, match="not a readable file"):
        read_content(gzip.compress(CLEAN.encode())[:-9], file_name="data.csv.gz")


@pytest.mark.parametrize(
    ("delimiter", "row_names"),
    [
        (",", ['"140"', '"141"', '"142"', '"143"']),
        (" ", ['"a"', '"b"', '"c"', '"d"']),
        ("\t", "1234"),
    ],
)
def test_header_may_omit_the_row_names_of_r(read_content, delimiter, row_names):
    rows = [("pump", "level"), *zip(row_names, FRAME["pump"], FRAME["level"])]
    content = "".join(delimiter.join(map(str, row)) + "\n" for row in rows)
    np.testing.assert_array_equal(read_content(content).signals, VALUES)


@pytest.mark.parametrize("unit", ["", "Points"])
def test_oscilloscope_settings_beside_the_samples_are_ignored(read_content, rng, unit):
    values = rng.normal(size=(30, 2))
    settings = [f"Record Length,3.0e+01,{unit}", "Sample Interval,2e-05,", ",,", "Source,CH1,"]
    rows = zip_longest(settings, values, fillvalue=",,")
    content = "".join(f"{setting}, {first}, {second},\n" for setting, (first, second) in rows)
    np.testing.assert_array_equal(read_content(content, "4", "5").signals, values)


@pytest.mark.parametrize("form", [{}, {"sep": ";", "decimal": ","}, {"sep": " "}])
@pytest.mark.parametrize("minus_sign", ["-", "\N{MINUS SIGN}"])
def test_every_float_is_read_exactly(read_content, rng, form, minus_sign):
    values = rng.normal(size=(1500, 2)) * 10.0 ** rng.integers(-30, 30, size=(1500, 2))
    values[rng.random(values.shape) < 0.05] = NAN
    frame = pd.DataFrame(values, columns=["level", "pump"])
    content = frame.to_csv(index=False, na_rep="NaN", **form).replace("-", minus_sign)
    np.testing.assert_array_equal(read_content(content).signals, values)


def test_ragged_rows_keep_their_order_across_parser_blocks(read_content, rng):
    endings = rng.choice(["", "", "", ",", ",x", "\n", ",,,"], size=150_000)
    content = "u,y,note\n" + "".join(f"0.5,{row}{end}\n" for row, end in enumerate(endings))
    np.testing.assert_array_equal(read_content(content, "y").signals["y"], np.arange(len(endings)))


def test_invalid_cell_past_the_preview_is_reported_by_line(read_content):
    with pytest.raises(InputError, match="Line 5002, column 'pump' holds 'x'"):
        read_content("pump,level\n" + "1.5,2\n" * 5000 + "x,2\n1.5,2\n")


FRAGMENTS = [
    *',,;\t "#\n\n\n',
    "1",
    "2.5",
    "3,5",
    "y",
    "u",
    "NaN",
    "2024-01-01",
    "\x00",
    "1,2\n3,4\n",
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25), st.sampled_from("y12"), st.booleans())
def test_arbitrary_text_is_read_or_raises_input_error(
    tmp_path_factory, fragments, column, has_time
):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("".join(fragments))
    try:
        table = read_table(path, ReadOptions([column], time="1" if has_time else None))
    except InputError as error:
        assert path.name in str(error)
    else:
        assert np.isfinite(table.signals.to_numpy()).any()
