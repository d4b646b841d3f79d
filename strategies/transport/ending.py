"""Ends a ServerApp after a good rehearsal, before its own code can save a model."""

from contextlib import suppress
from typing import NoReturn

from fl_dpftrl import flower_private


def end_the_app() -> NoReturn:
    """A simulation takes a SystemExit for the app's end. A deployment would call the run failed.

    So there, set the outcome that its exit handler reports, and leave as Flower does. If Flower's
    private names have changed, the run shows as failed, and nothing else is different.
    """
    with suppress(flower_private.FlowerChangedError, AttributeError):
        for registered in flower_private.registered_exit_handlers:
            handler = registered.exit_handler
            if getattr(handler, "__qualname__", "").startswith("run_serverapp."):
                cells = dict(
                    zip(handler.__code__.co_freevars, handler.__closure__ or (), strict=True)
                )
                if cells.keys() >= {"sub_status", "details"}:
                    cells["sub_status"].cell_contents = flower_private.SubStatus.COMPLETED
                    cells["details"].cell_contents = "Rehearsed only. Nothing was spent."
                    flower_private.flwr_exit(flower_private.ExitCode.SUCCESS)
    raise SystemExit(0)
