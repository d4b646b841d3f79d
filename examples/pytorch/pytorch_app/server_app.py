"""A ServerApp with DPFTRL. Only the model's trainable weights travel, and get noise."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_dpftrl.frameworks import pytorch
from fl_dpftrl.strategies import DPFTRL
from pytorch_app.task import accuracy, make_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    model = make_model()
    strategy = DPFTRL.from_run_config(context.run_config)
    result = strategy.start(grid=grid, initial_arrays=pytorch.arrays(model))
    pytorch.load(model, result.arrays)

    losses = (metrics["train_loss"] for metrics in result.train_metrics_clientapp.values())
    print("Private training loss:", *(f"{loss:.2f}" for loss in losses))
    epsilon = strategy.privacy_spent().epsilon
    print(f"Test accuracy {accuracy(model):.1%} at epsilon = {epsilon:.2f}")
