import pytest

from bench import tables

ROWS = [[1, 2.5], [3, 4.5], [5, 6.5]]


def read(tmp_path, text):
    (path := tmp_path / "data.csv").write_text(text, encoding="utf-8")
    return tables.read(path)


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ("# exported today, by hand\n1,2.5\n3,4.5\n5,6.5\n", None),
        ("a,b\n# in metres, and seconds\n1,2.5\n3,4.5\n5,6.5\n", ["a", "b"]),
        ('"# 3 rows, 2 columns"\n  # 3 2\nA B\n1 2.5\n# 9 9.5\n3 4.5\n5 6.5\n#end\n', ["a", "b"]),
        ("1,2.5,\n3,4.5,\n5,6.5,\n", None),
        ("1,2.5,2021-03-04\n3,4.5,2021-03-05\n5,6.5,2021-03-06\n", None),
        ("a,b,city\n1,2.5,New York\n3,4.5,Rome\n5,6.5,Route 66\n", ["a", "b"]),
    ],
)
def test_comments_and_names_do_not_change_the_numbers(tmp_path, text, header):
    table = read(tmp_path, text)
    assert (table.header, table.values.tolist()) == (header, ROWS)


@pytest.mark.parametrize(
    "cell", ["12%", "$1.50", "\N{MINUS SIGN}3.5", "5kg", "1'200", "1.5D+03", "<0.1", "NA", "?", ""]
)
@pytest.mark.parametrize("separator", [",", ";"])
def test_a_numeric_column_that_cannot_be_read_is_named(tmp_path, cell, separator):
    with pytest.raises(ValueError, match=r"its column 2 (has|is empty)"):
        read(tmp_path, "".join(f"{a}{separator}{cell}{separator}{b}\n" for a, b in ROWS))


def test_one_bad_cell_does_not_hide_a_column_of_decimal_commas(tmp_path):
    with pytest.raises(ValueError, match="its column 2 has '2,5'"):
        read(tmp_path, "1;2,5;7\n3;oops;8\n5;6,5;9\n")
