import sys

from envs.loading import find_function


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
