"""Programs that the Ray tests start in processes of their own: `python -m ... NAME`."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import ray


def both_engines():
    """Save every strategy's final weights on each engine, and what a failing worker raises."""
    from flwr.app import RecordDict

    from fl_dpftrl.simulations.learners.built_in.weights import weights_of
    from fl_dpftrl.simulations.network.engines import running_on
    from fl_dpftrl.simulations.network.nodes import Node
    from fl_dpftrl.simulations.studies.contenders import make_contenders
    from fl_dpftrl.simulations.studies.settings import Study
    from fl_dpftrl.simulations.studies.training import Trainer, world_of
    from tests.simulations.small import blobs, learner_for

    study = Study(
        strategy=("non-private", "flower-dp", "blt"),
        model="tests.simulations.user_models:dropout_and_batch_norm",
        rounds=6,
        cohort=7,
        batch_size=4,
        dropout=0.05,
    )

    learner = learner_for(blobs([1, 2, 3, 9] * 10), study.model, study.batch_size)

    def save_weights(train, engine):
        for row in make_contenders(study, world_of(study, learner)):
            for seed in (0, 1):
                outcome = Trainer(study, learner, train).run(row, row.start, seed)
                assert outcome.record["failure"] is None, outcome.record
                np.save(f"{engine}-{row.name}-{seed}.npy", weights_of(outcome.arrays))

    save_weights(learner.train, "local")
    try:
        with running_on("ray", learner.train) as train:
            save_weights(train, "ray")
            assert list(train(RecordDict(), [])) == []
            list(train(RecordDict(), [Node(0, 0)]))
    except RuntimeError as error:
        Path("error.txt").write_text(str(error))
    assert not ray.is_initialized()


def an_app_on_both_engines():
    """Save the scores of an app whose nodes count their rounds in their state, or raise."""
    from fl_dpftrl.simulations import run_study
    from tests.simulations.user_apps import NUMPY_APP, counting

    for engine in ("local", "ray"):
        settings = {"strategy": ["non-private", "blt"], "rounds": 5, "cohort": 3, "seeds": 2}
        runs = run_study(app=counting(), engine=engine, **settings)
        runs[["metrics", "client_errors"]].to_json(f"{engine}.json")
        runs = run_study(app=NUMPY_APP, engine=engine, strategy=["non-private", "blt"])
        runs[["metrics", "usable_replies"]].to_json(f"{engine}-folder.json")


def two_node_cluster():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False)
    print(f"Cluster at {cluster.address} is up", flush=True)
    signal.pause()


def witnessed_model(input_shape, classes):
    """A linear model. A Ray worker that builds it, as it must to train, leaves its node's id."""
    from fl_dpftrl.simulations.learners.built_in.architectures import build

    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        Path(os.environ["WITNESSES"], ray.get_runtime_context().get_node_id()).touch()
    return build("linear", input_shape, classes, seed=0)


def _start_nodes_without_waiting_for_their_agents():
    """A Ray node aborts unless its Python agents report their ports within 15 s.

    On a busy machine they take longer, and no setting lengthens the wait. Choose the ports first.
    """
    from ray._private.node import Node
    from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port

    from tests.servers import free_ports

    agents = ("metrics_agent", "metrics_export", "runtime_env_agent", "dashboard_agent_listen")
    start_raylet = Node.start_raylet

    def start_with_ports(node, *arguments, **options):
        ports = free_ports(len(agents))
        for agent, port in zip(agents, ports, strict=True):
            setattr(node._ray_params, f"{agent}_port", port)
        # The node is told the other three, and reads this one from a file.
        persist_port(node._session_dir, node._node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, ports[-1])
        start_raylet(node, *arguments, **options)

    Node.start_raylet = start_with_ports


if __name__ == "__main__":
    _start_nodes_without_waiting_for_their_agents()
    globals()[sys.argv[1]]()
