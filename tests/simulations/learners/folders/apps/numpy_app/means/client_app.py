import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


def points(context):
    node = context.node_config["partition-id"]
    return np.array([1.0, node % 2]), node + 1


@app.train()
def train(message, context):
    (guess,) = message.content["arrays"].to_numpy_ndarrays()
    point, count = points(context)
    guess = guess + message.content["config"]["step"] * (point - guess)
    content = {"arrays": ArrayRecord([guess]), "metrics": MetricRecord({"num-examples": count})}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    (guess,) = message.content["arrays"].to_numpy_ndarrays()
    point, count = points(context)
    scores = {"eval_loss": float(np.sum((guess - point) ** 2)), "height": float(guess[1])}
    metrics = MetricRecord(scores | {"num-examples": count})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
