import shutil

import pytest

from tests.support import ROOT


@pytest.fixture
def stored(tmp_path):
    """A copy of what earlier releases wrote. Its absolute paths stand as FOLDER in the repository."""
    shutil.copytree(ROOT / "tests" / "format_1", tmp_path, dirs_exist_ok=True)
    for pattern in ("*.yaml", "adapter_config.json", "sweep.json", "data.json"):
        for file in tmp_path.rglob(pattern):
            file.write_text(file.read_text().replace("FOLDER", str(tmp_path)))
    return tmp_path
