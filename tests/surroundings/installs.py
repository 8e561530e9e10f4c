"""Interpreters, servers and libraries of chosen versions, kept in `.venv-*` folders."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Missing(Exception):
    """Something that a run needs cannot be had here."""


def environment(version, lowest=False):
    """The interpreter of a virtual environment with the project and its test dependencies."""
    folder = ROOT / f".venv-python-{version}{'-lowest' * lowest}"
    python, stamp = folder / "bin/python", folder / "installed.toml"
    project = (ROOT / "pyproject.toml").read_text()
    if not python.exists():
        _run(_interpreter(version), "-m", "venv", folder)
    if not stamp.exists() or _installable(stamp.read_text()) != _installable(project):
        print(f"Installing into {folder.name}...", flush=True)
        install = (python, "-m", "pip", "install", "--quiet", "--no-compile")
        _run(*install, "pip>=25.1")
        declared = tomllib.loads(project)["project"]["dependencies"] if lowest else []
        pinned = [requirement.replace(">=", "==") for requirement in declared]
        group = "tests" if lowest else "dev"
        _run(*install, "-e", ".[dashboard,otel,prometheus,reload]", "--group", group, *pinned)
        stamp.write_text(project)
    return python


def _installable(project):
    tables = tomllib.loads(project)
    return tables["project"], tables["dependency-groups"], tables["tool"]["setuptools"]


def postgres_binaries(version):
    return _from_conda_forge("postgresql", version, "bin/initdb").parent


def sqlite_library(version):
    return _from_conda_forge("sqlite", version, "lib/libsqlite3.so.0")


def _interpreter(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for python in filter(None, found):
        # pyenv puts a shim on the path for every version, but only the selected ones start.
        if subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return python
    return _from_conda_forge("python", version, "bin/python")


def _from_conda_forge(package, version, file):
    folder = ROOT / f".venv-conda-{package}-{version}"
    if not (folder / file).exists():
        if not shutil.which("micromamba"):
            raise Missing(f"{package} {version} comes from conda-forge; install micromamba")
        print(f"Installing into {folder.name}...", flush=True)
        options = ("--yes", "--quiet", "--channel", "conda-forge", "--prefix", folder)
        _run("micromamba", "create", *options, f"{package}={version}")
    return folder / file


def _run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Missing(f"`{' '.join(map(str, command))}` failed:\n{done.stderr or done.stdout}")
