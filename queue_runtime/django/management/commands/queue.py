"""`manage.py queue`: the whole command line, on the project's runtime."""

import argparse
import contextlib
import os
import sys
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError

from queue_runtime import cli

_EVERY_TASK = {"app": "queue_runtime.django.project:with_every_task"}
_ON_THE_PROJECT: dict[str, Any] = {
    "obj": "queue_runtime.django.project:set_up",
    "default_map": {"worker": _EVERY_TASK, "enqueue": _EVERY_TASK},
}


class Command(BaseCommand):
    help = "Run workers, and inspect and mend the job queue."
    requires_system_checks = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """Every argument is the queue's own, but for the two that Django has already used."""
        djangos = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        _, args = djangos.parse_known_args(argv[2:])
        if args[:1] == ["worker"]:
            os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the processes that it starts
            try:
                self.check()
            except CommandError as error:
                sys.exit(str(error))
        cli.main(args, f"{os.path.basename(argv[0])} queue", **_ON_THE_PROJECT)

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.run_from_argv([prog_name, subcommand, "--help"])

    def handle(self, *args: str, **options: Any) -> None:
        """For `call_command`."""
        try:
            with contextlib.redirect_stdout(options.get("stdout") or sys.stdout):
                cli.main(args, "queue", standalone_mode=False, **_ON_THE_PROJECT)
        except click.ClickException as error:
            raise CommandError(error.format_message()) from None
