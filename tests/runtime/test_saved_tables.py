"""Anchors and class names as spreadsheets save them, and with a slip in their first row."""

import pytest

from edgepack import EdgepackError
from edgepack.formats.anchors import read_anchors
from edgepack.formats.classes import read_classes

ROWS = "0.5,0.25,1,1\n0.75,0.5,2,2\n"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "table.csv").write_text(text)
        return tmp_path / "table.csv"

    return save


@pytest.mark.parametrize("heading", ["", "cx,cy,w,h\n"])
@pytest.mark.parametrize(
    "first",
    [
        "0.1,O.2,1,1",
        "0.1,0.2,n/a,n/a",
        "#DIV/0!,0.2,1,1",
        "#N/A,#N/A,#N/A,#N/A",
        "0.1 0.2 1 1",
        "a = 0.1,0.2,1,1",
    ],
)
def test_a_malformed_first_anchor_is_named(saved, heading, first):
    with pytest.raises(EdgepackError, match=f"line {1 + bool(heading)}"):
        read_anchors(saved(f"{heading}{first}\n{ROWS}"))


def test_a_spreadsheets_error_is_no_comment(saved):
    with pytest.raises(EdgepackError, match="line 3"):
        read_anchors(saved(f"{ROWS}#REF!,0.2,1,1\n"))


@pytest.mark.parametrize(
    "above", ["SSD 300 anchors for 6 maps\ncx,cy,w,h", "# 2 x 4\ncx,cy,w,h", "cx,cy,w,h\npx,px,px,px"]
)
def test_titles_and_units_leave_the_anchors_and_their_headings(saved, above):
    anchors = read_anchors(saved(f"{above}\n{ROWS}"))
    assert (anchors.rows.tolist(), anchors.format) == ([[0.5, 0.25, 1, 1], [0.75, 0.5, 2, 2]], "cxcywh")


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n0,cat\n1,traffic light\n",
        'sep=;\n"0";"cat"\n"1";"traffic light"\n;\n',
        "Pets,\n,\n0.0,cat,\n1.0,traffic light,\n",
    ],
)
def test_a_spreadsheet_of_classes_gives_their_names(saved, text):
    assert read_classes(saved(text)) == ["cat", "traffic light"]


def test_a_malformed_row_of_classes_is_named(saved):
    with pytest.raises(EdgepackError, match="line 2"):
        read_classes(saved("0,cat\nl,dog\n2,bird\n"))
