import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import bert, sentences

app = ClientApp()


def received(message, context):
    model = bert(context.run_config["hidden-size"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


@app.train()
def train(message, context):
    model, batch = received(message, context), sentences(context.node_config["partition-id"], 0)
    optimizer = torch.optim.AdamW(model.train().parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(batch["labels"])})
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    """It sends its model back too, as some apps do."""
    model, batch = received(message, context), sentences(context.node_config["partition-id"], 1)
    with torch.no_grad():
        output = model.eval()(**batch)
    right = output.logits.argmax(1) == batch["labels"]
    scores = {"loss": output.loss.item(), "accuracy": right.float().mean().item()}
    metrics = MetricRecord(scores | {"num-examples": len(right)})
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}
    return Message(RecordDict(content), reply_to=message)
