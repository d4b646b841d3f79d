"""Ends a ServerApp after a good rehearsal, before its own code can save a model."""

from contextlib import suppress
from typing import NoReturn


def end_the_app() -> NoReturn:
    """A simulation takes a SystemExit for the app's end. A deployment would call the run failed.

    So there, set the outcome that its exit handler reports, and leave as Flower does. If Flower's
    private names have changed, the run shows as failed, and nothing else is different.
    """
    with suppress(ImportError, AttributeError):
        from flwr.common.constant import SubStatus
        from flwr.supercore.exit import ExitCode, flwr_exit
        from flwr.supercore.exit.exit_handler import registered_exit_handlers

        for registered in registered_exit_handlers:
            handler = registered.exit_handler
            if getattr(handler, "__qualname__", "").startswith("run_serverapp."):
                cells = dict(
                    zip(handler.__code__.co_freevars, handler.__closure__ or (), strict=True)
                )
                if cells.keys() >= {"sub_status", "details"}:
                    cells["sub_status"].cell_contents = SubStatus.COMPLETED
                    cells["details"].cell_contents = "Rehearsed only. Nothing was spent."
                    flwr_exit(ExitCode.SUCCESS)
    raise SystemExit(0)
