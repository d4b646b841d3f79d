import warnings

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

from .task import DIGITS, regression, share

app = ClientApp()


def received(message, context):
    arrays, node = message.content["arrays"].to_numpy_ndarrays(), context.node_config
    model = regression(context.run_config["local-steps"], arrays)
    return model, *share(node["partition-id"], node["num-partitions"])


@app.train()
def train(message, context):
    model, (x, y), _ = received(message, context)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(x, y)
    arrays = ArrayRecord([model.coef_, model.intercept_])
    content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, _, (x, y) = received(message, context)
    loss = log_loss(y, model.predict_proba(x), labels=DIGITS)
    scores = {"accuracy": model.score(x, y), "test_logloss": loss, "num-examples": len(y)}
    return Message(RecordDict({"metrics": MetricRecord(scores)}), reply_to=message)
