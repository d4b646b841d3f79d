import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import HELD_OUT, digits, network, scores

app = ServerApp()


def on_held_out_digits(server_round, arrays):
    model = network()
    model.load_state_dict(arrays.to_torch_state_dict())
    loss, accuracy = scores(model, *(each[:HELD_OUT] for each in digits()))
    return MetricRecord({"accuracy": accuracy, "loss": loss})


@app.main()
def main(grid, context):
    config = context.run_config
    result = FedAvg(fraction_evaluate=config["fraction-evaluate"]).start(
        grid=grid,
        initial_arrays=ArrayRecord(network().state_dict()),
        num_rounds=config["num-server-rounds"],
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        evaluate_fn=on_held_out_digits,
    )
    torch.save(result.arrays.to_torch_state_dict(), "model.pt")
