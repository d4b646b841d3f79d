"""Prints the first two errors that nodes reply with."""

import time

from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()


@app.main()
def main(grid, context):
    ids = {*grid.push_messages([Message(RecordDict(), n, "query") for n in grid.get_node_ids()])}
    heard = 0
    while heard < 2:
        time.sleep(0.5)
        for reply in grid.pull_messages(ids):
            ids.remove(reply.metadata.reply_to_message_id)
            if reply.metadata.src_node_id != 1:  # The SuperLink speaks for a node that is dead.
                heard += 1
                print("Heard:", reply.error.reason)
