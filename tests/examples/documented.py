"""Runs the commands of docs/how-to/deployment.md as they are written, on free ports."""

import json
import re
import ssl
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path

from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE

from tests.servers import EXAMPLES, PATIENCE, free_ports

CHECKOUT = EXAMPLES.parent
# With next to no noise, the weights show whether the nodes' updates arrived.
EPSILON = 5000.0


def commands_of(page):
    """The first `console` block under each heading of a how-to guide."""
    text = (CHECKOUT / "docs/how-to" / page).read_text()
    return dict(
        re.findall(r"^## ([^\n]+)\n(?:(?!^## ).)*?```console\n(.*?)\n```", text, re.M | re.S)
    )


class Deployment:
    def __init__(self, servers):
        self.servers = servers
        self.nodes = {}
        self.link_port, self.proxy_port, *self._node_ports = free_ports(5)
        self._blocks = commands_of("deployment.md")
        servers.environment["CHECKOUT"] = str(CHECKOUT)
        servers.environment["PATH"] += ":/usr/sbin"

    def _command(self, heading, node=1, more=""):
        script = self._on_free_ports(self._blocks[heading], node)
        return "env", f"N={node}", "bash", "-euc", script + more

    def _on_free_ports(self, text, node=1):
        ports = {"8000": self.link_port, "8443": self.proxy_port}
        ports["909$N"] = self._node_ports[node - 1]
        return re.sub(r"8000|8443|909\$N", lambda found: str(ports[found[0]]), text)

    def follow(self, heading):
        return self.servers.call(*self._command(heading))

    def start_superlink(self):
        self.superlink = self.servers.start("superlink", *self._command("Start the SuperLink"))
        self.servers.wait_for_port(self.superlink, self.link_port)

    def start_proxy(self):
        config = self.servers.folder / "app/nginx.conf"
        config.write_text(self._on_free_ports(config.read_text()))
        # Where .ci/offline has made a user into root, nginx has no other user to change to.
        more = "" if Path("/").stat().st_uid == 0 else " -g 'user root;'"
        proxy = self.servers.start("proxy", *self._command("Start the proxy", more=more))
        self.servers.wait_for_port(proxy, self.proxy_port)

    def request(self, port, target, body=b"", method="POST", **headers):
        """Send the target exactly as it is written. Returns the status and who answered."""
        trust = ssl.create_default_context(cafile=self.servers.folder / "keys/ca.crt")
        with closing(HTTPSConnection("127.0.0.1", port, context=trust, timeout=PATIENCE)) as link:
            link.request(method, target, body, {"Content-Type": PROTOBUF_MEDIA_TYPE, **headers})
            response = link.getresponse()
            return response.status, "proxy" if b"nginx" in response.read() else "superlink"

    def start_node(self, node):
        command = self._command("Start the SuperNodes", node)
        self.nodes[node] = self.servers.start(f"node{node}", *command)

    def stop_node(self, node):
        self.nodes[node].terminate()
        self.servers.wait_for_exit(self.nodes[node])

    def train(self, name, setting=""):
        # With no space before it, this lengthens the value of the page's --run-config.
        more = f"' dpftrl.epsilon={EPSILON} dpftrl.min-available-nodes=2 {setting}'"
        return self.servers.start(name, *self._command("Train", more=more))

    def online(self):
        listed = self.servers.call("flwr", "supernode", "list", "private", "--format", "json")
        return {
            node["node-id"] for node in json.loads(listed)["nodes"] if node["status"] == "online"
        }

    def rounds_of(self, node):
        found = re.findall(r"Training in round (\d+)", self.servers.log(f"node{node}"))
        return [int(number) for number in found]

    def rounds_sent(self):
        return {number for node in self.nodes for number in self.rounds_of(node)}

    def status(self):
        return json.loads(self.servers.call("fl-dpftrl", "status", "state", "--json"))
