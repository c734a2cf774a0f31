"""Where records go, besides the run folder's own files."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from orchestrator.config.schema import Recipe
from orchestrator.monitor.tensorboard_sink import TensorBoardSink
from orchestrator.monitor.wandb_sink import WandbSink

Tables = Mapping[str, Sequence[Mapping[str, Any]]]


class Sink(Protocol):
    def log(self, record: Mapping[str, Any], tables: Tables | None = None) -> None: ...

    def close(self) -> None: ...


class Sinks:
    """All that a recipe asks for, as one."""

    def __init__(self, recipe: Recipe, folder: Path, resumed_after: int | None) -> None:
        self._sinks: list[Sink] = [TensorBoardSink(folder, resumed_after)] if recipe.tensorboard else []
        self._sinks.append(WandbSink(recipe, folder))

    def log(self, record: Mapping[str, Any], tables: Tables | None = None) -> None:
        for sink in self._sinks:
            sink.log(record, tables)

    def close(self) -> None:
        with ExitStack() as stack:
            for sink in self._sinks:
                stack.callback(sink.close)
