"""The packages are released together, and none of them can be installed beside an older core."""

import re
from pathlib import Path

import pytest
import tomllib
import yaml
from packaging.requirements import Requirement

import despina

ROOT = Path(__file__).parents[2]
PACKAGES = sorted(str(file.parent.relative_to(ROOT)) for file in ROOT.glob("*/*/pyproject.toml"))
RELEASED = [name for name in PACKAGES if name.startswith(("backends/", "extensions/"))]


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]


def test_everything_has_the_cores_version():
    chart = yaml.safe_load((ROOT / "deploy/helm/despina/Chart.yaml").read_text())
    versions = {folder: project(folder)["version"] for folder in (".", *RELEASED)} | {"chart": chart["appVersion"]}
    assert versions == dict.fromkeys(versions, despina.__version__)


@pytest.mark.parametrize("folder", RELEASED)
def test_a_package_takes_this_release_of_the_others_and_no_earlier_one(folder):
    releases = re.findall(r"^## (\d+\.\d+\.\d+)$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    series = despina.__version__.rpartition(".")[0]
    earlier = [release for release in releases if release.rpartition(".")[0] != series]
    ours = [need for need in map(Requirement, project(folder)["dependencies"]) if need.name.startswith("despina")]
    assert earlier and "despina" in [need.name for need in ours]
    for need in ours:
        assert list(need.specifier.filter([*earlier, despina.__version__])) == [despina.__version__], need
