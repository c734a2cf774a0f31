"""Fill the report's template."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from orchestrator.core.errors import UsageError
from orchestrator.core.files import write_file
from orchestrator.report.pooling import pools
from orchestrator.report.run import Run, read_run
from orchestrator.report.verdict import judge

MAX_RUNS = 10


def write_report(paths: Sequence[Path], out: Path, names: Mapping[Path, str] | None = None) -> None:
    paths = list(dict.fromkeys(path.expanduser().resolve() for path in paths))
    if len(paths) > MAX_RUNS:
        raise UsageError(f"a report compares at most {MAX_RUNS} runs, as their lines could not be told apart")
    common = os.path.commonpath([path.parent for path in paths])
    runs = [read_run(path, (names or {}).get(path) or str(path.relative_to(common))) for path in paths]

    from orchestrator.report import charts

    sections = [(run, judge(run), charts.details(run)) for run in runs]
    page = render(
        "report.html.j2",
        sections=sections,
        overview=charts.overview(runs),
        differing=_differing(runs),
        pools=pools(runs),
    )
    write_file(out, page)


def render(template: str, **values: Any) -> bytes:
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    templates.filters["figure"] = lambda value: "\u2013" if value is None else f"{value:.2f}"
    return templates.get_template(template).render(**values).encode()


def _differing(runs: Sequence[Run]) -> dict[str, list[Any]]:
    settings = [run.settings for run in runs]
    values = {
        key: [run_settings.get(key) for run_settings in settings] for run_settings in settings for key in run_settings
    }
    return {key: found for key, found in values.items() if any(value != found[0] for value in found)}
