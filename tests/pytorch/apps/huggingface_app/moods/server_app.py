import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import bert

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    strategy = FedAvg(config["fraction-train"], config["fraction-evaluate"])
    first = ArrayRecord(bert(config["hidden-size"]).state_dict())
    result = strategy.start(grid, first, config["num-server-rounds"])
    torch.save(result.arrays.to_torch_state_dict(), "model.pt")
