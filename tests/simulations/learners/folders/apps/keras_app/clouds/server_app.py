from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import classifier

app = ServerApp()


@app.main()
def main(grid, context):
    model, config = classifier(), context.run_config
    strategy = FedAvg(fraction_train=config["fraction-train"])
    result = strategy.start(grid, ArrayRecord(model.get_weights()), config["num-server-rounds"])
    model.set_weights(result.arrays.to_numpy_ndarrays())
    model.save("model.keras")
