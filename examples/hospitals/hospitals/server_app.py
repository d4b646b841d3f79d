"""The coordinator describes the data, trains and scores. It sees only noisy sums."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_dpftrl.frameworks import pytorch
from fl_dpftrl.strategies import SiloDPFTRL
from hospitals.task import COLUMNS, make_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = SiloDPFTRL.from_run_config(context.run_config)
    facts = strategy.describe(grid, COLUMNS)
    print(facts)
    result = strategy.start(grid, pytorch.arrays(make_model(facts.feature_count)))
    print(strategy.score(grid, result.arrays, task="binary"))
