"""A silo's round, in order: check the request, draw people, sum their clipped gradients, reply."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.aggregation.randomness import derive, new_key
from fl_dpftrl.silos import choosing, protocol
from fl_dpftrl.silos.findings import log_failures, rehearse
from fl_dpftrl.silos.sources import Gradients, source_of
from fl_dpftrl.silos.summing import GradientSum

MAX_ROWS = 64


def answer(
    message: Message,
    *,
    ids: Collection[Any],
    gradients: Gradients,
    max_epsilon: float | None = None,
    max_rows: int = MAX_ROWS,
    seed: int | None = None,
) -> Message:
    """Reply to a training message of `SiloDPFTRL` with a sum of people's clipped gradients.

    Return the reply as it is. Nothing is kept between calls, so the table may change between
    rounds. A person whose gradient fails or is not finite counts as zero, and is logged.

    Parameters
    ----------
    message : Message
        What the ClientApp's train function was given.
    ids : list, array or Series
        One permanent string or integer for each row, never the row's position. Rows with equal ids
        are one person, whose gradient is their mean. A row without such an id is left out, and so
        is an integer of 2**53 or more. Read ids as strings, in pandas with `dtype=str`. A `range`
        or a `RangeIndex` is refused if the plan has several groups.
    gradients : adapter or function
        From `fl_dpftrl.frameworks`, or a function `(arrays, rows)`. That takes a dict of NumPy
        arrays and an array of row numbers, and returns a dict with the same keys and one leading
        axis more, for the rows. A row's gradient must depend on that row and the arrays alone.
        The row numbers come in any order, and some are repeated to fill a call.
    max_epsilon : float, optional
        Refuse a plan with a larger ε. This guards against mistakes, not against a lying server.
    max_rows : int
        The most rows of one person that a round uses. They are picked at random.
    seed : int, optional
        For simulations only, and different in each silo: whoever knows it knows who was drawn.
        Take it from the node config, and never from a message. The statement will say so.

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
    request = protocol.Request.of(message)
    checks.whole("max_rows", max_rows)
    if max_epsilon is not None:
        limit = checks.real("max_epsilon", max_epsilon, above=0)
        if not request.epsilon <= limit:
            raise ValueError(
                f"The server's plan has epsilon {request.epsilon}, and this silo accepts at most "
                f"{limit:g}. Lower the plan's epsilon, or raise the silo's max_epsilon."
            )
    arrays = {key: x.numpy() for key, x in message.content.array_records["arrays"].items()}
    if request.rehearsal:
        return protocol.write_rehearsal(message, rehearse(request, arrays, ids, gradients))
    total = silo_sum(request, arrays, ids, gradients, max_rows, seed)
    return protocol.write_sum(message, total, seeded=seed is not None)


def silo_sum(
    request: protocol.Request,
    arrays: Mapping[str, NDArray[Any]],
    ids: Collection[Any],
    gradients: Gradients,
    max_rows: int = MAX_ROWS,
    seed: int | None = None,
) -> NDArray[np.float64]:
    """The flat sum of the drawn people's clipped gradients. It has no noise."""
    if seed is not None:
        seed = checks.whole("seed", seed, at_least=0)
    key = new_key(seed, "silo", request.server_round)
    table = choosing.Table.of(ids, request.groups)
    total = GradientSum(request, arrays)
    with source_of(gradients, arrays, request, len(ids), derive(key, "model")) as source:
        drawn, secrets = choosing.draw(table, request, derive(key, "coins"))
        for people in choosing.rows_of(table, drawn, secrets, max_rows, derive(key, "rows")):
            total.add(source, people)
    log_failures(table, total)
    return total.flat()
