import asyncio
import multiprocessing
import os

import pytest

from orchestrator.cluster.shipping import stamped
from orchestrator.cluster.transfer import FolderEnd, read_by, written_by
from orchestrator.core.files import files_in


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """An actor's end that sees the driver's disk, but as another user."""
    end = FolderEnd(tmp_path / "scratch")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)

    async def call(method, *args):
        return getattr(end, method)(*args)

    (tmp_path / "folder").mkdir()
    return call


def test_nested_and_empty_files_travel_both_ways_through_copies(tmp_path, remote):
    folder, contents = tmp_path / "folder", {"templates/tools.jinja": "x", "empty": ""}

    async def there_and_back():
        async with written_by(remote, folder) as there:
            assert there != folder
            (there / "templates").mkdir()
            for name, text in contents.items():
                (there / name).write_text(text)
        async with read_by(remote, folder) as there:
            return {str(file.relative_to(there)): file.read_text() for file in files_in(there)}

    assert asyncio.run(there_and_back()) == contents
    assert list((tmp_path / "scratch").iterdir()) == []


def test_the_copy_of_an_actor_that_was_lost_is_removed_and_a_living_ones_is_not(tmp_path, remote):
    folder, ends = stamped(tmp_path / "folder"), FolderEnd(tmp_path / "scratch")
    lost = multiprocessing.get_context("fork").Process(target=ends.copy_for, args=(folder,))
    lost.start()
    lost.join()
    assert len(list((tmp_path / "scratch").iterdir())) == 1
    assert {ends.copy_for(folder), ends.copy_for(folder)} == set((tmp_path / "scratch").iterdir())


def test_a_failed_save_leaves_no_copy(tmp_path, remote):
    async def failing():
        async with written_by(remote, tmp_path / "folder") as there:
            (there / "missing" / "weights").write_text("x")

    with pytest.raises(FileNotFoundError):
        asyncio.run(failing())
    assert list((tmp_path / "scratch").iterdir()) == []
