"""What a silo's handlers call. It checks the request, charges it, and only then reads a record."""

import json
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message

from fl_dpftrl.questions.statistics import Statistics
from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.computing.predicting import Predictions
from fl_dpftrl.silos.computing.sources import Gradients
from fl_dpftrl.silos.consortium import member
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.own_log import log
from fl_dpftrl.silos.records import Records, Task

MAX_ROWS = 64
OWN_FOLDER = "FL_DPFTRL_SILO_FOLDER"
"""The variable in which `fl-dpftrl silo run` names its folder to every app that it starts."""


def answer(
    message: Message,
    *,
    ids: Collection[Any],
    gradients: Gradients | None = None,
    table: Any = None,
    predictions: Predictions | None = None,
    folder: str | os.PathLike[str] | None = None,
    max_epsilon: float | None = None,
    max_rows: int = MAX_ROWS,
    seed: int | None = None,
) -> Message:
    """Reply to a message of `SiloDPFTRL` with a sum over people, each of whom counts once.

    Return the reply as it is. No record is kept between calls, so the table may change between
    rounds. A person whose gradient fails or is not finite counts as zero, and is logged.

    Parameters
    ----------
    message : Message
        What the ClientApp's train, query or evaluate function was given.
    ids : list, array or Series
        One permanent id for each row, never the row's position: text, a whole number, a UUID or
        bytes. Rows with one id are one person, whose gradient is their mean. 7, 7.0, "007" and
        "7 " are one id. A row is left out if its id is missing or blank, or a float of 2**53 or
        more, so read ids as text, in pandas with `dtype=str`. float32 and float16 are refused, and
        so is a `range` or a `RangeIndex` if the plan has several groups or a holdout.
    gradients : adapter or function
        From `fl_dpftrl.frameworks`, or a function `(arrays, rows)`. That takes a dict of NumPy
        arrays and an array of row numbers, and returns a dict with the same keys and one leading
        axis more, for the rows. A row's gradient must depend on that row and the arrays alone.
        The row numbers come in any order, and some are repeated to fill a call.
    table : DataFrame or dict of columns
        For `describe`, in the query function.
    predictions : adapter or function
        For `score`, in the evaluate function. From `fl_dpftrl.frameworks`, or a function
        `(arrays, rows)` that returns the predicted and the observed values of those rows.
    folder : path, optional
        The silo's own folder, from `fl-dpftrl silo init`. Each run is charged to the budget there.
        If the folder has joined a consortium, the silo adds noise, and does not trust the server.
        Under `fl-dpftrl silo run`, the default is that command's folder.
    max_epsilon : float, optional
        Refuse a plan with a larger ε. It holds for each run by itself. `folder` keeps a total.
    max_rows : int
        The most rows of one person that a round uses. They are picked at random.
    seed : int, optional
        For simulations only, and different in each silo: whoever knows it knows who was drawn.
        Take it from the node config, and never from a message. The statement will say so.
        Under `fl-dpftrl silo run` it is refused.

    Examples
    --------
    A least-squares fit, in a silo with three rows of two patients:

    >>> import numpy as np
    >>> from flwr.clientapp import ClientApp
    >>> patients, x, y = ["a7", "b2", "a7"], np.eye(3), np.array([1.0, 0.0, 2.0])
    >>> def gradients(arrays, rows):
    ...     return {"w": x[rows] * (x[rows] @ arrays["w"] - y[rows])[:, None]}
    >>> app = ClientApp()
    >>> @app.train()
    ... def train(message, context):
    ...     return answer(message, ids=patients, gradients=gradients, max_epsilon=3.0)
    """
    records = Records(ids, gradients, table, predictions, max_epsilon, max_rows, seed)
    return _reply(message, records, folder)


# An app may have NumPy raise, and the server would then hear of one person's underflow.
@np.errstate(all="ignore")
def _reply(message: Message, records: Records, folder: str | os.PathLike[str] | None) -> Message:
    of_a_consortium = protocol.CONSORTIUM in protocol.config_of(message)
    own_folder = os.environ.get(OWN_FOLDER)
    # The server picks the handler, so one that forgot the folder would send it an exact sum.
    if (folder := own_folder if folder is None else folder) is None:
        if of_a_consortium:
            raise ValueError("A consortium's silo must call answer(message, ..., folder=...).")
        return _trusting(message, records, None)
    with Book.held(Path(folder).expanduser()) as book:
        try:
            if own_folder and records.seed is not None:
                raise ValueError("its app gives answer a seed, which is for simulations only.")
            if of_a_consortium:
                return member.reply_to(message, book, records)
            return _trusting(message, records, book)
        except ValueError as error:
            log.warning("Silo %r refuses: %s", book.name, ascii(str(error))[1:-1])
            raise ValueError(f"Silo {book.name!r} refuses: {error}") from None


def statistics(message: Message) -> Statistics:
    """What the run's last call of `describe` found. Its `encode` turns a table into features."""
    text = protocol.config_of(message).get(protocol.STATISTICS)
    if not isinstance(text, str):
        raise ValueError("The message has no statistics. Call strategy.describe before this step.")
    return Statistics.of_json(json.loads(text))


def _trusting(message: Message, records: Records, book: Book | None) -> Message:
    """The sum goes to the server without noise."""
    # The charges outlast a book that is restored from before the silo joined.
    if book and (book.consortium or not all(x["server_is_trusted"] for x in book.runs.values())):
        raise ValueError(
            "it has joined a consortium, and sends no sum without noise. Give SiloDPFTRL the "
            "consortium's file."
        )
    request = protocol.Request.of(message)
    records.check_epsilon(request.epsilon)
    records.check(task := Task.of(message, request))
    if book:
        if request.run not in book.runs:
            records.check_keys(task)
        _charge(book, request, message.metadata.run_id)
    if request.rehearsal:
        return protocol.write_rehearsal(message, records.rehearse(task))
    return protocol.write_sum(message, records.total(task), seeded=records.seed is not None)


def _charge(book: Book, request: protocol.Request, flower_run: int) -> None:
    """The server is taken at its word on what the run costs."""
    protocol.check_run(request.run)
    if request.seeded or request.epsilon == math.inf:
        raise ValueError("the server's run has a seed or no noise, so no ε holds for it.")
    cost = {"epsilon": request.epsilon, "delta": request.delta}
    if charged := book.runs.get(request.run):
        if charged["closed"] or not cost.items() <= charged.items():
            raise ValueError("this run is closed, or was charged for another plan.")
    elif request.rehearsal:
        book.check_room(**cost)
    else:
        who = {"asker": request.asker[:100], "flower_run": flower_run}
        book.charge(request.run, {**cost, **who, "server_is_trusted": True}, None)
