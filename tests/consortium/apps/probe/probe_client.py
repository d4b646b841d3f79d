"""Leaves a mark as soon as it is imported, and then fails with a record in its error."""

from pathlib import Path

from flwr.clientapp import ClientApp

Path("the probe ran").touch()
app = ClientApp()


@app.query()
def query(message, context):
    float(Path(context.node_config["table"]).read_text().splitlines()[1])
