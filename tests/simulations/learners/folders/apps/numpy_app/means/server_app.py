import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    result = FedAvg(fraction_train=config["fraction-train"]).start(
        grid=grid,
        initial_arrays=ArrayRecord([np.zeros(2)]),
        num_rounds=config["num-server-rounds"],
        train_config=ConfigRecord({"step": config["step"]}),
    )
    np.save("final_model.npy", result.arrays.to_numpy_ndarrays()[0])
