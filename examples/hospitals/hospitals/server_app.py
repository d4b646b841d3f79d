"""The ServerApp adds up the hospitals' sums, adds the noise once, and takes a step."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_dpftrl.frameworks import pytorch
from fl_dpftrl.strategies import SiloDPFTRL
from hospitals.model import make_model, scores
from hospitals.patients import held_out_patients

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    model = make_model()
    strategy = SiloDPFTRL.from_run_config(context.run_config)
    result = strategy.start(grid=grid, initial_arrays=pytorch.arrays(model))
    pytorch.load(model, result.arrays)

    # These patients stand for public test data. Scores on private patients would not be covered.
    accuracy, auc, majority = scores(model, held_out_patients())
    print(
        f"Test accuracy {accuracy:.1%} at epsilon = {strategy.privacy_spent().epsilon:.2f}, "
        f"with AUC {auc:.3f}. The majority class gives {majority:.1%}."
    )
