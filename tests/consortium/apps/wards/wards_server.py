import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.serverapp import ServerApp

from fl_dpftrl.strategies import SiloDPFTRL

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = SiloDPFTRL.from_run_config(context.run_config)
    facts = strategy.describe(grid, {"ward": ["day", "intensive"]})
    result = strategy.start(grid, ArrayRecord({"w": Array(np.zeros(facts.feature_count))}))
    strategy.score(grid, result.arrays, task="binary")
