"""Puts the commands together, and turns bad input into one line and exit status 2."""

import io
import sys
from typing import NoReturn

import click
import typer

from fl_dpftrl.cli.audit import audit
from fl_dpftrl.cli.compare import compare
from fl_dpftrl.cli.export import export
from fl_dpftrl.cli.plan import plan
from fl_dpftrl.cli.silo import silo
from fl_dpftrl.cli.silo_apps import approve, run, unpack, withdraw
from fl_dpftrl.cli.simulate import simulate
from fl_dpftrl.cli.status import status
from fl_dpftrl.cli.study import study
from fl_dpftrl.cli.theory import theory
from fl_dpftrl.cli.total import total
from fl_dpftrl.simulations import extras
from fl_dpftrl.simulations.user_functions import BrokenAppError
from fl_dpftrl.spelling import printable

app = typer.Typer(
    help="Differentially private federated learning for Flower, with correlated noise.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
)
for command in (plan, simulate, compare, study, total, status, export, audit, theory):
    app.command()(command)
for command in (unpack, approve, withdraw, run):
    silo.command()(command)
app.add_typer(silo, name="silo")


def main(arguments: list[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(arguments or ["--help"], prog_name="fl-dpftrl", standalone_mode=False) or 0)
    except click.ClickException as error:
        _refuse(error.format_message())
    except BrokenAppError as error:
        _refuse(str(error), status=1)
    except (ValueError, OSError) as error:
        _refuse(str(error))
    except extras.MissingExtraError as error:
        _refuse(str(error))
    except ModuleNotFoundError as error:
        if not (remedy := extras.remedy(str(error.name))):
            raise
        _refuse(remedy)


def _refuse(reason: str, status: int = 2) -> NoReturn:
    line = printable(" ".join(reason.split()))
    print("error:", "".join(c if c.isprintable() else repr(c)[1:-1] for c in line), file=sys.stderr)
    sys.exit(status)
