"""Commands and their arguments. Each imports its work when it runs, so that `--help` is quick."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.cli.terminal import as_text, results_only_on_stdout, show_log
from orchestrator.errors import RunError, UsageError

app = typer.Typer(
    help="Train language-model agents by reinforcement learning in multi-turn text environments.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, keys among them
)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file or a bundled name.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as algorithm.lr=1e-4.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


@app.command()
def train(
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(help="The run folder.")],
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the folder, or start it if it is empty.")] = False,
) -> None:
    """Train a model with GRPO."""
    from orchestrator import training
    from orchestrator.cli.display import show_summary, step_progress
    from orchestrator.config.resolving import load_recipe

    resolved = load_recipe(recipe, overrides or ())
    with step_progress(resolved.steps) as on_step:
        summary = training.train(resolved, out, resume=resume, on_step=on_step)
    show_summary(summary, out)


@app.command("eval")
def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    policy: Annotated[str, typer.Option(help="random, expert, constant:ACTION, model or a run folder.")] = "model",
    as_json: AsJson = False,
) -> None:
    """Score a policy on held-out tasks."""
    from orchestrator import policies
    from orchestrator.cli.display import show_evaluation

    with results_only_on_stdout():
        result = policies.evaluate(recipe, policy, overrides or ())
    if as_json:
        print(json.dumps(result))
    else:
        show_evaluation(result)


@app.command()
def play(
    recipe: RecipeName,
    overrides: Overrides = None,
    stage: Annotated[str | None, typer.Option(help="Default: the curriculum's first.")] = None,
    task: Annotated[int, typer.Option(min=0, help="Which of the stage's training tasks.")] = 0,
) -> None:
    """Play an episode in the terminal."""
    from orchestrator.cli.play import play_episode
    from orchestrator.config.resolving import load_recipe

    play_episode(load_recipe(recipe, overrides or (), needs_model=False), stage, task)


@app.command()
def scan(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="UTF-8 text.", readable=False)],
    labelled: Annotated[
        bool, typer.Option("--labelled", help="Score the scanner on FILE, in Presidio's or ai4privacy's format.")
    ] = False,
    templates: Annotated[
        Literal["odd", "even"] | None, typer.Option(help="With --labelled: only these template ids.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find personal data and secrets in text. Exits with 1 if any of it blocks."""
    from orchestrator.cli.scan import scan_file, score_file, show_findings, show_scores

    if templates and not labelled:
        raise UsageError(f"{file}: --templates selects labelled examples; add --labelled")
    result = score_file(file, templates) if labelled else scan_file(file)
    if as_json:
        print(json.dumps(result))
    elif labelled:
        show_scores(result)
    else:
        show_findings(file, result)
    if result["failed_scans"] if labelled else result["verdict"] == "block":
        raise typer.Exit(1)


@app.command()
def repair(
    table: Annotated[Path, typer.Argument(help="A CSV or Parquet file. It is never changed.")],
    target: Annotated[str, typer.Option(help="The column to predict.")],
    out: Annotated[Path, typer.Option(help="The file for the repaired table.")],
    policy: Annotated[str, typer.Option(help="expert, random, constant:ACTION, model or a run folder.")] = "expert",
    rule: Annotated[list[str] | None, typer.Option(help="Such as 'start <= end'. May be repeated.")] = None,
    as_json: AsJson = False,
) -> None:
    """Let a policy repair a table, and measure what that gains."""
    from orchestrator.cli.repair import repair_table, show_repair

    with results_only_on_stdout():
        report = repair_table(table, target, out, policy, rule or ())
    if as_json:
        print(json.dumps(report))
    else:
        show_repair(report)


def main() -> None:
    show_log()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind as for Ctrl-C, so that Ray is stopped
    try:
        app(prog_name="drillyard")
    except (UsageError, RunError, OSError) as error:
        print(f"drillyard: {as_text(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
