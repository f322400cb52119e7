import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from scripts.generate_docs import DOCS, generated

ROOT = DOCS.parent
GUIDE = re.findall(r"```(\w+)\n(.*?)```", (DOCS / "publishing.md").read_text(), re.DOTALL)
HOOKS, WORKFLOW = (yaml.safe_load(text) for language, text in GUIDE if language == "yaml")
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def run(command, folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


def test_generated_pages_are_current():
    stale = [path.name for path, text in generated().items() if path.read_text() != text]
    assert stale == [], "run `make docs`"


def test_every_link_has_its_page_and_heading():
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        for name, anchor in re.findall(r"\]\(([\w./]+)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.+)", (page.parent / name).read_text(), re.MULTILINE)
            assert anchor in ("", *(heading.lower().replace(" ", "-") for heading in headings))


@pytest.mark.slow
def test_every_example_in_the_guide_runs(hub, tiny, tmp_path):
    hub.host("org/original", tiny.write("README.md", "---\nlicense: apache-2.0\n---\n"))
    (work := tmp_path / "work").mkdir()
    for language, text in GUIDE:
        if language == "sh":
            run(["bash", "-e", "-c", text], work)
        elif language == "python":
            (work / "example.py").write_text(text)
            run(
                [sys.executable, *(["-m", "pytest"] if "def test_" in text else []), "example.py"],
                work,
            )
    assert "model.safetensors" in hub.repos["org/converted-8bit"].files

    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert hook["id"] == HOOKS["repos"][0]["hooks"][0]["id"]
    assert run([*shlex.split(hook["entry"]), *hook["args"]], work / "converted").startswith("PASS")

    inputs = WORKFLOW["jobs"]["model"]["steps"][-1]["with"]
    (tmp_path / "validate-model").symlink_to(sys.prefix)
    variables = {name.upper(): value for name, value in inputs.items()} | {
        "RUNNER_TEMP": str(tmp_path)
    }
    assert "1 pass" in run(
        ["bash", "-eo", "pipefail", "-c", ACTION["runs"]["steps"][-1]["run"]], work, **variables
    )


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_action_passes_actionlint(tmp_path):
    # actionlint reads workflows, so the action's steps are put into one, beside the guide's.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    inlined = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}
    (workflows := tmp_path / ".github" / "workflows").mkdir(parents=True)
    (workflows / "inlined.yml").write_text(yaml.safe_dump(inlined))
    (workflows / "guide.yml").write_text(
        [text for language, text in GUIDE if language == "yaml"][1]
    )
    shutil.copy(ROOT / "action.yml", tmp_path)
    shutil.copy(ROOT / ".github" / "workflows" / "test.yml", workflows)
    run(["git", "init", "--quiet"], tmp_path)
    assert run(["actionlint"], tmp_path) == ""
