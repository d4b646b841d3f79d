import keras
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import classifier, examples

app = ClientApp()


def received(message, context):
    keras.backend.clear_session(free_memory=False)
    model = classifier(context.run_config["learning-rate"])
    model.set_weights(message.content["arrays"].to_numpy_ndarrays())
    return model


@app.train()
def train(message, context):
    model, (x, y) = received(message, context), examples(context.node_config["partition-id"], 0)
    history = model.fit(x, y, batch_size=16, epochs=context.run_config["local-epochs"], verbose=0)
    metrics = MetricRecord({"train_loss": history.history["loss"][-1], "num-examples": len(y)})
    content = {"arrays": ArrayRecord(model.get_weights()), "metrics": metrics}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    x, y = examples(context.node_config["partition-id"], 1)
    loss, accuracy = received(message, context).evaluate(x, y, batch_size=len(y), verbose=0)
    metrics = MetricRecord({"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
