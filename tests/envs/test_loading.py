import sys

import pytest

from envs.data.data_sets import clear_file_caches
from envs.prompts.graders import find_grader
from envs.runtime.loading import code_folder, find_function


def test_each_project_gets_its_own_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("first", "second"):
        (folder := tmp_path / name / "alike_package").mkdir(parents=True)
        for file in (folder / "__init__.py", folder / "part.py", folder.parent / "alike_module.py"):
            file.write_text(f"NAME = {name!r}")
        code = "import alike_module, alike_package.part as part\ndef whose(): return alike_module.NAME, part.NAME"
        (folder.parent / "code.py").write_text(code)
    functions = [find_function(f"{tmp_path / name / 'code.py'}:whose") for name in ("first", "second")]
    assert [whose() for whose in functions] == [("first", "first"), ("second", "second")]


@pytest.mark.parametrize("package", ["graded_package", "rewards", "not-a-name"])
@pytest.mark.parametrize("initialiser", [True, False])
def test_a_file_in_a_package_may_use_relative_imports(tmp_path, monkeypatch, package, initialiser):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / package / "inner").mkdir(parents=True)
    for place in (folder, folder.parent) if initialiser else ():
        (place / "__init__.py").touch()
    (folder.parent / "top.py").write_text(f"WHERE = {str(tmp_path)!r}")
    (folder / "near.py").write_text("NAME = 'near'")
    code = "from . import near\ndef both():\n    from ..top import WHERE\n    return near.NAME, WHERE"
    (file := folder / "rewards.py").write_text(code)
    assert find_function(f"{file}:both")() == ("near", str(tmp_path))
    assert code_folder(file) == tmp_path / package


def test_absolute_and_relative_imports_of_a_package_give_one_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / "shared_state_package").mkdir()
    (folder / "__init__.py").write_text("from .rewards import same")
    (folder / "state.py").touch()
    code = "import shared_state_package.state as other\nfrom . import state\ndef same(): return state is other"
    (folder / "rewards.py").write_text(code)
    function = find_function(f"{folder}/rewards.py:same")
    assert (function(), function) == (True, sys.modules["shared_state_package"].same)


@pytest.mark.parametrize("edited", ["edited_reward", "edited_helper", "edited_parts/part"])
@pytest.mark.parametrize("by_name", [False, True])
def test_the_next_command_imports_an_edited_project_again(tmp_path, monkeypatch, edited, by_name):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edited_parts").mkdir()
    for name in ("edited_helper", "edited_parts/part"):
        (tmp_path / f"{name}.py").write_text("N = 1")
    code = "from edited_helper import N\nfrom edited_parts import part\ndef total(): return 1 + N + part.N"
    (tmp_path / "edited_reward.py").write_text(code)
    reference, file = (
        "edited_reward:total" if by_name else f"{tmp_path}/edited_reward.py:total",
        tmp_path / f"{edited}.py",
    )
    first = find_grader(reference)
    clear_file_caches()
    assert (find_grader(reference), first()) == (first, 3)
    file.write_text(file.read_text().replace("1", "2"))
    assert find_grader(reference) is first
    clear_file_caches()
    assert find_grader(reference)() == 4
    file.unlink()
    clear_file_caches()
