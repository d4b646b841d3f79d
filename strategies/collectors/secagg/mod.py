"""The client's side of secure aggregation. The bound on one node's update rests on this file."""

from functools import partial

from flwr.app import Context, Message, MessageType
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import Code, FitRes, Metrics, Status, ndarrays_to_parameters

from fl_dpftrl import flower_private
from fl_dpftrl.strategies.collectors.secagg.encoding import KEY, MARK, Encoding
from fl_dpftrl.strategies.model.layout import Layout, UnusableReplyError
from fl_dpftrl.strategies.run.operator_log import log
from fl_dpftrl.strategies.transport.older_types import model_of, unparsed


def secagg_dpftrl_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Clip the update for `SecAggDPFTRL`, and send it through SecAgg+.

    It takes the place of Flower's `secaggplus_mod` and clipping mods, and goes first in `mods`.
    If training fails, the node sends zeros and stays in the protocol: dropping out could abort
    the round, and would tell the server something about the node's data.
    """
    if message.metadata.message_type != MessageType.TRAIN:
        return call_next(message, context)
    reply = secaggplus_mod(message, context, partial(_train, call_next))
    reply.content[KEY] = MARK
    return reply


def _train(call_next: ClientAppCallable, message: Message, context: Context) -> Message:
    instruction = flower_private.recorddict_to_fitins(message.content, keep_input=True)
    if KEY not in instruction.config:
        raise ValueError("secagg_dpftrl_mod needs a server that runs SecAggDPFTRL.fit_workflow.")
    encoding = Encoding.loads(str(instruction.config[KEY]))
    sent = model_of(instruction.parameters)
    layout = Layout(sent, encoding.frozen_keys)

    in_the_clear: Metrics = {}
    try:
        result = _result_of(call_next(message, context))
        vector = encoding.encode(layout, sent, unparsed(result.parameters), result.metrics)
        if encoding.release_client_metrics:
            in_the_clear = {**result.metrics, "num-examples": result.num_examples}
    except Exception:
        log.exception("Training gave no usable update, so this node sends zeros.")
        vector = encoding.zeros(layout)

    # SecAgg+ masks the parameters alone, and weights them by `num_examples`.
    ours = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([vector]), 1, in_the_clear)
    return Message(flower_private.fitres_to_recorddict(ours, keep_input=False), reply_to=message)


def _result_of(reply: Message) -> FitRes:
    if reply.has_error():
        raise UnusableReplyError(reply.error.reason)
    result: FitRes = flower_private.recorddict_to_fitres(reply.content, keep_input=True)
    if result.status.code != Code.OK:
        raise UnusableReplyError(result.status.message)
    return result
