"""The commands and their arguments. Each command imports its implementation when it runs, so `--help` is quick."""

import json
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from orchestrator import api
from orchestrator.cli import display
from orchestrator.cli.display import as_text, results_only_on_stdout
from orchestrator.config.redaction import RedactedStream, redacted_errors, redacted_message
from orchestrator.core.errors import RunError, UsageError

app = typer.Typer(
    help="Train language-model agents by reinforcement learning in multi-turn text environments.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, including API keys.
)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a bundled one.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as steps=200.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue from --out, or start anew if it is empty.")]
Policy = Annotated[str, typer.Option(help="random, expert, constant:ACTION, model, RUN[@STEP] or a server's URL.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="The folder to write to. It is created if needed.")],
    kind: Annotated[
        Literal["env", "prompts", "code", "tools", "agent"], typer.Option(help="The kind of project.")
    ] = "env",
) -> None:
    """Write a small working project to start from."""
    from orchestrator.commands.init import write_project

    names = write_project(folder.expanduser(), kind)
    print(as_text(f"Wrote {', '.join(names)}. Next:\n  cd {shlex.quote(str(folder.expanduser()))}"))
    print("  drillyard audit recipe.yaml\n  drillyard train recipe.yaml --out runs/first")


@app.command()
def train(
    recipe: RecipeName,
    out: Annotated[str, typer.Option(help="The run folder: a path, or a URI such as s3://bucket/run.")],
    overrides: Overrides = None,
    resume: Resume = False,
    start_from: Annotated[str | None, typer.Option("--from", help="Start from RUN@STEP or RUN@best.")] = None,
) -> None:
    """Train a policy with GRPO or PPO."""
    from orchestrator.config.reading import read_recipe

    read_recipe(recipe, overrides or ())  # This reports a mistake before the slow imports.
    with (
        redirect_stdout(RedactedStream(sys.stdout)),
        api.training(recipe, out, overrides or (), resume, start_from) as (steps, run),
        display.step_progress(steps) as on_step,
    ):
        summary = run(on_step=on_step)
    display.show_summary(summary, out)


@app.command("eval")
def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    policy: Policy = "model",
    against: Annotated[str | None, typer.Option(help="A second policy to compare with on the same tasks.")] = None,
    out: Annotated[str | None, typer.Option(help="A folder for the result and the episodes.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a policy on held-out tasks."""
    with results_only_on_stdout():
        result = api.evaluate(recipe, policy, overrides or (), against=against, out=out)
    _emit(result, display.show_evaluation, as_json=as_json)


@app.command()
def rollout(
    recipe: RecipeName,
    episodes: Annotated[int, typer.Option(help="The total number of episodes to collect.")],
    out: Annotated[str, typer.Option(help="The folder or URI to store them in.")],
    overrides: Overrides = None,
    policy: Policy = "model",
    resume: Resume = False,
    as_json: AsJson = False,
) -> None:
    """Collect episodes across the cluster and store them, without training."""
    from orchestrator.commands.collect import collect, stored_overrides
    from orchestrator.commands.preflight import load_recipe
    from orchestrator.runs.stores import staged

    with results_only_on_stdout(), staged(out, resume=resume) as folder:
        changes = [*(stored_overrides(folder) if resume else ()), *(overrides or ())]
        resolved = load_recipe(recipe, changes, needs_model=policy == "model", resuming=folder if resume else None)
        result = collect(resolved, policy, episodes, folder, resume=resume, overrides=changes)
    _emit(result, display.show_rollout, as_json=as_json)


@app.command()
def sweep(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A YAML file, or the name of a bundled one.")],
    out: Annotated[str, typer.Option(help="The sweep's folder, or a URI.")],
    overrides: Overrides = None,
    resume: Resume = False,
) -> None:
    """Search for a recipe's best settings with Ray Tune. Overrides may set keys of FILE or of its recipe."""
    from orchestrator.cli.sweep import live_table, show_winner
    from orchestrator.sweep.plan import load_sweep
    from orchestrator.sweep.sweeping import run_sweep

    plan = load_sweep(file, overrides or ())
    with redirect_stdout(RedactedStream(sys.stdout)), live_table() as on_change:
        summary = run_sweep(plan, out, resume=resume, on_change=on_change)
    show_winner(summary, out)


@app.command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    nodes: Annotated[int | None, typer.Option(min=1, max=10_000, help="Plan for this many machines.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, max=1024, help="The number of GPUs on each machine.")] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="The memory of each GPU, such as 80GB.")] = None,
    cpus: Annotated[int | None, typer.Option(min=1, help="The number of CPUs on each machine.")] = None,
    memory: Annotated[str | None, typer.Option(help="The memory of each machine, such as 512GB.")] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate the memory and placement of each actor, without loading weights. Exits with 1 if it would not fit."""
    from orchestrator.cluster.machines import described_machines, present_machines
    from orchestrator.commands.plan import plan_run
    from orchestrator.commands.preflight import load_recipe

    with results_only_on_stdout():
        resolved = load_recipe(recipe, overrides or ())
        described = nodes, gpus, gpu_memory, cpus, memory
        result = plan_run(resolved, present_machines() if set(described) == {None} else described_machines(*described))
    _emit(result, display.show_plan, as_json=as_json)
    raise typer.Exit(0 if result["fits"] else 1)


@app.command()
def play(
    recipe: RecipeName,
    overrides: Overrides = None,
    stage: Annotated[str | None, typer.Option(help="The stage to play; by default the curriculum's first.")] = None,
    task: Annotated[int, typer.Option(min=0, help="The index of the training task to play.")] = 0,
    player: Annotated[str | None, typer.Option(help="In a game, your seat; by default the first.")] = None,
) -> None:
    """Play one episode yourself in the terminal, to see what the model will see."""
    from orchestrator.cli.play import play_episode
    from orchestrator.commands.preflight import load_recipe

    play_episode(load_recipe(recipe, overrides or (), needs_model=False), stage, task, player)


@app.command()
def serve(
    source: Annotated[str, typer.Argument(metavar="RECIPE_OR_RUN", help="A recipe, or RUN[@STEP] for --api openai.")],
    overrides: Overrides = None,
    protocol: Annotated[
        Literal["openenv", "openai", "tinker"], typer.Option("--api", help="What to serve.")
    ] = "openenv",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    sessions: Annotated[int | None, typer.Option(min=1, help="openenv: the most clients at once (1024).")] = None,
    out: Annotated[Path | None, typer.Option(help="tinker: the folder for checkpoints (runs/tinker).")] = None,
    models: Annotated[int | None, typer.Option(min=1, help="tinker: the most models in memory (4).")] = None,
) -> None:
    """Serve a recipe's environment over OpenEnv, a trained policy over OpenAI's API, or training over Tinker's API."""
    from orchestrator.commands.preflight import load_recipe
    from orchestrator.commands.serve import serve_policy, serve_recipe, serve_training

    for option, value, owner in (
        ("sessions", sessions, "openenv"),
        ("out", out, "tinker"),
        ("models", models, "tinker"),
    ):
        if value is not None and protocol != owner:
            raise UsageError(f"--{option} is for --api {owner}; leave it out")
    if protocol == "openai":
        serve_policy(source, overrides or (), host, port)
    elif protocol == "tinker":
        serve_training(source, overrides or (), host, port, out or Path("runs/tinker"), models or 4)
    else:
        serve_recipe(load_recipe(source, overrides or (), needs_model=False), host, port, sessions or 1024)


@app.command()
def scan(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A UTF-8 text file.", readable=False)],
    labelled: Annotated[
        bool, typer.Option("--labelled", help="Score the scanner on FILE, in Presidio's or ai4privacy's format.")
    ] = False,
    templates: Annotated[
        Literal["odd", "even"] | None,
        typer.Option(help="With --labelled, use only the examples with these template ids."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find personal data and secrets in a text file. Exits with 1 if a finding is severe enough to block the text."""
    from orchestrator.cli.scan import scan_file, score_file, show_findings, show_scores

    if templates and not labelled:
        raise UsageError(f"{file}: --templates selects labelled examples; add --labelled")
    result = score_file(file, templates) if labelled else scan_file(file)
    _emit(result, show_scores if labelled else partial(show_findings, file), as_json=as_json)
    if result["failed_scans"] if labelled else result["verdict"] == "block":
        raise typer.Exit(1)


@app.command()
def repair(
    table: Annotated[Path, typer.Argument(help="A CSV or Parquet file. It is never changed.")],
    target: Annotated[str, typer.Option(help="The column to predict.")],
    out: Annotated[Path, typer.Option(help="The file for the repaired table.")],
    policy: Policy = "expert",
    rule: Annotated[list[str] | None, typer.Option(help="A rule for rows, such as 'start <= end'. Repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Let a policy repair a table, and measure how much that improves a classifier's accuracy."""
    from orchestrator.cli.repair import repair_table, show_repair

    with results_only_on_stdout():
        result = repair_table(table, target, out, policy, rule or ())
    _emit(result, show_repair, as_json=as_json)


@app.command()
def audit(
    recipe: RecipeName,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(min=0, help="Roughly how long to search, over all stages.")] = 15,
    as_json: AsJson = False,
) -> None:
    """Search the environment for reward hacks and other faults, without a model. Exits with 1 on an error."""
    with results_only_on_stdout():
        result = api.audit(recipe, overrides or (), seconds=seconds)
    _emit(result, display.show_audit, as_json=as_json)
    raise typer.Exit(0 if result["passed"] else 1)


@app.command()
def rewards(
    source: Annotated[str, typer.Argument(metavar="TRACE_OR_RUN", help="A JSONL trace, an example's name, or a run.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[reward.KEY=VALUE]...")] = None,
    compare: Annotated[str | None, typer.Option(help="A second trace to compare with.")] = None,
    as_json: AsJson = False,
) -> None:
    """Analyse a trace of rewards term by term, or rescore a run's episodes under other reward settings."""
    from orchestrator.cli.rewards import inspect_rewards, show_rewards

    _emit(inspect_rewards(source, overrides or (), compare), show_rewards, as_json=as_json)


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One run, or several to compare.")],
    out: Annotated[str | None, typer.Option(help="By default report.html, in the run if it is local, or here.")] = None,
) -> None:
    """Write an HTML report about one or more runs, finished or not."""
    from orchestrator.commands import report as command

    print(as_text(f"Wrote {command.report(runs, out)}."))


@app.command()
def view(
    folders: Annotated[list[str], typer.Argument(metavar="FOLDER...", help="Runs, sweeps, or folders that hold them.")],
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default 8765, or else any free port.")] = None,
) -> None:
    """Serve a live page about runs on this machine, with their curves, alarms, episodes and tokens."""
    from orchestrator.viewer.server import serve

    serve(folders, port)


@app.command()
def transcripts(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, or the output of `rollout` or `eval`.")],
    step: Annotated[str | None, typer.Option(help="One step, or a range such as 10-20.")] = None,
    min_score: Annotated[float | None, typer.Option(help="Only episodes with at least this score.")] = None,
    max_score: Annotated[float | None, typer.Option(help="Only episodes with at most this score.")] = None,
    term: Annotated[str | None, typer.Option(help="Only episodes in which this reward term was not 0.")] = None,
    stage: Annotated[str | None, typer.Option(help="Only episodes of this stage.")] = None,
    player: Annotated[str | None, typer.Option(help="Only episodes of this player.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only episodes that failed.")] = False,
    held_out: Annotated[bool, typer.Option("--held-out", help="Show evaluation episodes instead.")] = False,
    limit: Annotated[int, typer.Option(min=0, max=10**9, help="The number of episodes to show; 0 shows all.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Show stored episodes, the newest steps first."""
    from orchestrator.commands.transcripts import EpisodeFilter, find_transcripts

    wanted = EpisodeFilter(
        steps=step,
        min_score=min_score,
        max_score=max_score,
        term=term,
        stage=stage,
        player=player,
        failed=failed,
        held_out=held_out,
    )
    _emit({"episodes": find_transcripts(run, wanted, limit)}, display.show_transcripts, as_json=as_json)


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN[@STEP]", help="A finished run, RUN@STEP or RUN@best.")],
    out: Annotated[str, typer.Option(help="A new folder, or a URI.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into its base model.")] = False,
    dtype: Annotated[Literal["fp32", "bf16", "fp16", "float32", "bfloat16", "float16"] | None, typer.Option()] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Allow running custom code from the model's repository.")
    ] = False,
) -> None:
    """Export a trained policy as a model folder for transformers or vLLM."""
    from envs.data.stores import shown
    from orchestrator.commands import trained

    precision = dtype and dtype.replace("bfloat", "bf").replace("float", "fp")
    trained.export(run, out, merge=merge, precision=precision, trust_remote_code=trust_remote_code)
    print(as_text(f"Wrote {shown(out)}."))


@app.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    from orchestrator.config.json_schema import recipe_schema

    print(json.dumps(recipe_schema(), indent=1))


def _emit(result: dict[str, Any], show: Callable[[dict[str, Any]], None], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
    else:
        show(result)


def main() -> None:
    """Run the `drillyard` command. Usage errors exit with status 2, and other expected errors with status 1."""
    display.show_log()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind as for Ctrl-C, so that Ray is stopped.
    try:
        with redacted_errors(), redirect_stderr(RedactedStream(sys.stderr)):
            app(prog_name="drillyard")
    except (UsageError, RunError, OSError) as error:
        print(f"drillyard: {as_text(redacted_message(str(error)))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
