import joblib
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import regression

app = ServerApp()


@app.main()
def main(grid, context):
    untrained = regression(1)
    first = ArrayRecord([untrained.coef_, untrained.intercept_])
    result = FedAvg().start(grid, first, context.run_config["num-server-rounds"])
    joblib.dump(regression(1, result.arrays.to_numpy_ndarrays()), "model.joblib")
