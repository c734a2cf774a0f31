import re
import shlex
import subprocess

import pytest
import yaml

from orchestrator.cli.app import app
from orchestrator.config.reading import read_recipe
from orchestrator.sweep.plan import load_sweep
from orchestrator.sweep.schema import SweepConfig
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / "reference" / f"{page}.md").read_text(), re.M | re.S
    )


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("drillyard ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page_and_the_references_every_command_and_key():
    readme, recipes, sweeps = (
        (ROOT / name).read_text() for name in ("README.md", "docs/reference/recipes.md", "docs/reference/sweeps.md")
    )
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
    names = [command.name or command.callback.__name__ for command in app.registered_commands]
    assert [name for name in names if f"| `{name} " not in recipes] == []
    assert [key for key in SweepConfig.model_fields if f"| `{key}` |" not in sweeps] == []


@pytest.mark.parametrize("page", ["learners", "openenv", "reasoning-gym", "sweeps"])
def test_the_yaml_is_valid(tmp_path, page):
    for block in blocks(page, "yaml"):
        (file := tmp_path / "example.yaml").write_text(block)
        assert load_sweep(file).size == 8 if page == "sweeps" else read_recipe(file).env.name


def test_the_rayjob_keeps_authentication_on_and_fits_its_recipe():
    job = yaml.safe_load((ROOT / "experiments" / "kuberay" / "rayjob.yaml").read_text())["spec"]
    cluster, (workers,) = read_recipe(job["entrypoint"].split()[2]).cluster, job["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = workers["template"]["spec"]["containers"]
    gpus = workers["replicas"] * int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert (job["rayClusterSpec"]["authOptions"]["mode"], gpus) == ("token", cluster.learners + cluster.samplers)


def test_a_newcomers_path_through_the_manual(tmp_path, tiny, cli, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parity.py").write_text(blocks("environments", "python")[0])
    subprocess.run(blocks("environments", "sh")[0].splitlines()[0], shell=True, check=True)
    small = [f"policy.model={tiny()}", "cluster.env_workers=0", "wandb.mode=disabled", "steps=2"]
    quick = [args for page in ("environments", "clusters") for args in commands(page) if args[0] != "play"]
    assert [args[0] for args in quick] == ["audit", "train", "rollout"]
    for args in quick:
        assert cli(*args, *small)[0] == 0
    own = f'"steps": 2, "policy": {{"model": "{tiny()}"}}, "cluster": {{"env_workers": 0}}'
    exec(blocks("python", "python")[0].replace('"steps": 20', own))
    assert capfd.readouterr().out.split()[-1] in ("even", "odd")
