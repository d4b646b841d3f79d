"""A ServerApp with DPFTRL in the place of FedAvg."""

import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

from fl_dpftrl.strategies import DPFTRL
from quickstart.task import load_model, load_test_digits

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    model = load_model(float(context.run_config["client-learning-rate"]))
    images, labels = load_test_digits()

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.set_weights(arrays.to_numpy_ndarrays())
        guesses = np.argmax(model(images), axis=1)
        return MetricRecord({"accuracy": float(np.mean(guesses == labels))})

    strategy = DPFTRL.from_run_config(context.run_config)
    result = strategy.start(
        grid=grid, initial_arrays=ArrayRecord(model.get_weights()), evaluate_fn=evaluate
    )

    accuracy = list(result.evaluate_metrics_serverapp.values())[-1]["accuracy"]
    spent = strategy.privacy_spent()
    print(f"Test accuracy {accuracy:.1%} at epsilon = {spent.epsilon:.2f}, delta = {spent.delta:g}")
