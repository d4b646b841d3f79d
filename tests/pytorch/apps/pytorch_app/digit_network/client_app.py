import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader

from .task import network, scores, share

app = ClientApp()


def received(message, context):
    model, node = network(), context.node_config
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model, share(node["partition-id"], node["num-partitions"])


@app.train()
def train(message, context):
    model, data = received(message, context)
    optimizer = torch.optim.SGD(model.parameters(), message.content["config"]["lr"])
    for _ in range(context.run_config["local-epochs"]):
        for images, labels in DataLoader(data, context.run_config["batch-size"], shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    metrics = MetricRecord({"num-examples": len(data)})
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, data = received(message, context)
    loss, accuracy = scores(model, *data.tensors)
    metrics = MetricRecord({"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(data)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
