"""The types of a bundle's inputs and outputs."""

import json
from pathlib import Path

import pytest

from edgepack.boards.store import Version
from edgepack.formats.bundle import read_manifest, with_dtypes
from edgepack.util.errors import EdgepackError

UNTYPED = Path(__file__).parents[1] / "released/version1/bundle"
STORED = json.loads((UNTYPED / "bundle.json").read_text())


def test_a_bundle_that_names_no_types_is_of_float32():
    manifest = read_manifest(UNTYPED)
    assert "input_dtypes" not in STORED
    assert manifest.input_dtypes == manifest.output_dtypes == ["float32"]
    deployed = Version("another checksum", with_dtypes(STORED), ("origin",))
    assert deployed.difference(manifest, "origin") is None
    assert "types" in deployed.difference(manifest.model_copy(update={"input_dtypes": ["bit"]}), "origin")


def test_an_unknown_type_is_refused(tmp_path):
    (tmp_path / "bundle.json").write_text(json.dumps(STORED | {"input_dtypes": ["complex64"]}))
    with pytest.raises(EdgepackError, match=r"input_dtypes\.0"):
        read_manifest(tmp_path)
