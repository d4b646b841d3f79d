"""A logistic regression in NumPy, since every message starts a new process."""

import numpy as np
from flwr.clientapp import ClientApp

from fl_dpftrl.silos import answer, statistics

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def reply(message, context):
    table = np.genfromtxt(context.node_config["table"], None, delimiter=",", names=True)
    columns = {name: table[name] for name in table.dtype.names}

    def predictions(arrays, rows):
        x = statistics(message).encode(columns)[rows]
        return 1 / (1 + np.exp(-x @ arrays["w"])), table["died"][rows]

    def gradients(arrays, rows):
        risk, died = predictions(arrays, rows)
        return {"w": statistics(message).encode(columns)[rows] * (risk - died)[:, None]}

    sources = {"table": columns, "gradients": gradients, "predictions": predictions}
    return answer(message, ids=table["id"], folder=context.node_config["dpftrl-folder"], **sources)
