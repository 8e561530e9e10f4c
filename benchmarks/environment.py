"""The virtual environment in which every contender runs, apart from the project's own."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import ROOT

FOLDER = ROOT / ".venv-bench"
PYTHON = FOLDER / "bin" / "python"
REQUIREMENTS = ROOT / "benchmarks" / "requirements.txt"
OBAN_NEEDS = (3, 12)


def is_active():
    return Path(sys.prefix).resolve() == FOLDER.resolve()


def find_interpreter():
    """One that can run Oban, or failing that this one."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
    candidates = [sys.executable]
    for version in ("3.12", "3.13"):
        candidates += [shutil.which(f"python{version}"), *pyenv.glob(f"{version}.*/bin/python")]
    probe = f"import sys; sys.exit(sys.version_info < {OBAN_NEEDS})"
    for candidate in filter(None, candidates):
        if subprocess.run([candidate, "-c", probe], capture_output=True).returncode == 0:
            return candidate
    return sys.executable


def build(interpreter=None):
    """Create the environment, or update it if the requirements or the project's have changed."""
    if interpreter or not PYTHON.exists():
        command = [interpreter or find_interpreter(), "-m", "venv", "--clear", FOLDER]
        subprocess.run(command, check=True)
    stamp = FOLDER / "installed"
    inputs = REQUIREMENTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    digest = hashlib.sha256(inputs).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Installing the contenders in {FOLDER.name}", flush=True)
        install = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, "-r", REQUIREMENTS, "-e", ROOT], check=True)
        stamp.write_text(digest)


def enter(arguments):
    """Replace this process with the same command inside the environment."""
    os.chdir(ROOT)
    os.execv(PYTHON, [PYTHON, "-m", "benchmarks", *arguments])
