"""Write a record's numbers as TensorBoard's event files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class TensorBoardSink:
    def __init__(self, folder: Path, resumed_after: int | None) -> None:
        from tensorboardX import SummaryWriter

        # A resume repeats steps, and TensorBoard hides the earlier ones from `purge_step` on.
        repeated = None if resumed_after is None else resumed_after + 1
        suffix = f".{os.urandom(4).hex()}"  # else two starts in one second would share a file
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=repeated, filename_suffix=suffix)

    def log(self, record: Mapping[str, Any], tables: object = None) -> None:
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(name, value, record["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
