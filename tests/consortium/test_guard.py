"""What a silo approves, and what its gate lets through from a SuperLink that may lie."""

import hashlib
import io
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from flwr.app import Error, Message, RecordDict
from flwr.cli.build import build_fab_from_disk
from flwr.cli.install import install_from_fab

from fl_dpftrl import flower_private as flower
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.guard.gate import Gate, Line
from tests.consortium.liar import Liar
from tests.consortium.members import Members
from tests.silos.asking import message_with, request_of

PROBE = Path(__file__).with_name("apps") / "probe"


@pytest.fixture(scope="module")
def built():
    return build_fab_from_disk(PROBE)


@pytest.fixture
def file(tmp_path, built):
    (tmp_path / "app.fab").write_bytes(built)
    return tmp_path / "app.fab"


@pytest.fixture
def folder(tmp_path):
    return Book.create(tmp_path / "silo", "leeds", 8, 1e-4).path


def hash_of(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def files_in(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def test_unpack_shows_exactly_what_flower_would_install(cli, file, built, tmp_path):
    shown = cli("silo", "unpack", file, tmp_path / "to-read")
    installed = install_from_fab(built, tmp_path / "home", skip_prompt=True)
    assert files_in(tmp_path / "to-read") == files_in(installed)
    assert all(word in shown.stdout for word in (hash_of(file), "probe_client:app", "probe_server"))
    assert "not empty" in cli("silo", "unpack", file, tmp_path / "to-read").stderr


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("__pycache__/probe_client.cpython-311.pyc", b"", "not source code"),
        ("probe_client.py", b"", "the same name"),
        ("Probe_Client.py", b"", "the same name"),
        ("../a.py", b"", "no plain name"),
        ("/a.py", b"", "no plain name"),
        ("./probe_client.py", b"", "no plain name"),
        ("a.md", b"PK\x03\x04\xff", "not text"),
        ("a.py", b"# coding: utf-7\n# +AAo-print(1)\n", "as utf-7"),
        ("a.py", b"\nprint(1)\r# nothing here\n", "line 2 of 'a.py'"),
        ("a.py", "x = '\u202e'".encode(), "invisible character '\\u202e'"),
    ],
)
def test_a_bundle_that_could_hide_code_is_refused(cli, folder, file, name, content, reason):
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(name, content)
    assert reason in cli("silo", "approve", folder, file).stderr
    assert reason in cli("silo", "unpack", file, folder.with_name("out")).stderr
    assert Book(folder).entries["approved"] == []


def test_source_from_windows_and_in_any_language_is_accepted(cli, folder, tmp_path):
    app = shutil.copytree(PROBE, tmp_path / "app")
    (app / "größe (2).py").write_bytes("\ufeff# ε für 病院\r\nx = 1\r\n".encode())
    (file := tmp_path / "app.fab").write_bytes(build_fab_from_disk(app))
    assert cli("silo", "approve", folder, file).status == 0


def zipped(compression=zipfile.ZIP_STORED, **files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", compression) as archive:
        for name, content in {".info/CONTENT": "", **files}.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not a zip file"),
        (bytes(11 << 20), "larger than 10 MB"),
        (zipped(zipfile.ZIP_DEFLATED), "compressed"),
        (zipped(), "no Flower app's pyproject.toml"),
        (zipped(**{"pyproject.toml": "project = 1\ntool = 2"}), "no Flower app's pyproject.toml"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_gets_one_line(cli, folder, file, data, reason):
    file.write_bytes(data)
    finished = cli("silo", "approve", folder, file)
    assert finished.status == 2
    assert reason in finished.stderr


def test_approvals_and_withdrawals_are_recorded_acts(cli, folder, file):
    for _ in range(2):
        assert hash_of(file) in cli("silo", "approve", folder, file).stdout
    assert f"Approved apps: {hash_of(file)}\n" in cli("silo", "status", folder).stdout
    assert "0 approved apps start" in cli("silo", "withdraw", folder, "xyz").stderr
    cli("silo", "withdraw", folder, hash_of(file)[:6])
    report = cli("silo", "status", folder, "--json").json
    assert report["approved"] == []
    acts = [f"Approved tests/probe 1.0.0: {hash_of(file)}", f"Withdrew {hash_of(file)}"]
    assert [act["act"] for act in report["acts"][1:]] == acts


def test_two_bundles_that_flower_would_install_in_one_place_are_refused(cli, folder, file, built):
    digits = install_from_fab(built, folder.with_name("home"), skip_prompt=True).suffix[1:]
    (folder / "bundles").mkdir()
    (folder / "bundles" / f"{digits:0<64}.fab").touch()
    assert "could run one for the other" in cli("silo", "approve", folder, file).stderr


class SuperLink:
    """It hands out one message whenever it is asked, and keeps all that comes back."""

    def __init__(self, folder, file, **claims):
        flower.act_as_server(7)
        honest = {"fab_id": "tests/probe", "fab_version": "1.0.0", "fab_hash": hash_of(file)}
        honest["primary_task_type"] = "flwr-serverapp"
        self.run, self.heard = replace(flower.Run.create_empty(7), **honest | claims), []
        self.message = Message(RecordDict(), 5, "query")
        flower.set_message_id(self.message, "m")
        calls = {"receive": lambda: (self.message, None), "get_run": lambda _: self.run}
        calls |= {"send": self.send, "push_object": lambda *sent: self.heard.append(sent[-1])}
        self.node = Gate(folder, Line(**dict.fromkeys(Line._fields) | calls)).line

    def send(self, reply, tree, seconds):
        self.heard.append(reply.error.reason.encode())
        return {reply.object_id}, "session"


@pytest.fixture
def link(cli, folder, file):
    cli("silo", "approve", folder, file)
    return lambda **claims: SuperLink(folder, file, **claims)


@pytest.mark.parametrize(
    ("claims", "reason"),
    [
        ({"fab_hash": "0" * 64}, b"has not approved"),
        ({"fab_hash": ""}, b"has not approved"),
        ({"primary_task_type": "flwr-agentapp"}, b"only a ServerApp"),
        ({"override_config": {"column": "name"}}, b"changes 'column'"),
    ],
)
def test_a_run_that_is_not_approved_never_reaches_the_supernode(link, claims, reason):
    server = link(**claims)
    assert server.node.receive() is None
    assert [reason in each for each in server.heard] == [True, True]


def test_the_supernode_gets_the_silos_own_copy_and_none_of_the_servers_claims(link, built):
    overrides = {"dpftrl.epsilon": 9.0, "column": "ward"}
    server = link(fab_id="a/b", fab_version="1/../../other", override_config=overrides, run_id=8)
    assert server.node.receive()[0] is server.message
    server.run = replace(server.run, fab_hash="0" * 64)
    run = server.node.get_run(7)
    assert (run.fab_id, run.fab_version, run.run_id) == ("tests/probe", "1.0.0", 7)
    assert (run.override_config, run.fab_hash) == ({}, hashlib.sha256(built).hexdigest())
    assert server.node.get_fab(run.fab_hash, 7).content == built


@pytest.mark.parametrize("event", ["withdrawn", "book lost", "copy replaced"])
def test_a_run_under_way_stops_when_its_approval_does(link, cli, folder, file, event):
    server = link()
    assert server.node.receive()
    if event == "withdrawn":
        cli("silo", "withdraw", folder, hash_of(file))
    elif event == "book lost":
        (folder / "book.json").unlink()
    else:
        with zipfile.ZipFile(next(folder.glob("bundles/*")), "a") as archive:
            archive.writestr("more.py", "")
    assert server.node.receive() is None


@pytest.mark.parametrize(
    ("text", "leaves"),
    [("Silo 'leeds' refuses: no budget", True), ("cannot convert 'Ann, 81'", False)],
)
def test_only_a_silos_own_refusal_leaves_it_and_no_other_error(link, text, leaves):
    server = link()
    reply = Message(Error(2, f"{ValueError}:<'{text}'>"), reply_to=server.message)
    wanted, _ = server.node.send(reply, None, 1.0)
    assert bool(wanted) == any(text.encode() in each for each in server.heard) == leaves


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--allow-runtime-dependency-installation", "packages that no approval covers"),
        ("--allow-runtime", "packages that no approval covers"),
        ("--isolation=process", "another program runs the app"),
        ("--insecure", "Flower 1.42 alone"),
    ],
)
def test_no_supernode_starts_where_other_code_could_run(cli, folder, monkeypatch, option, reason):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr(flower, "run_supernode", lambda *_: pytest.fail("It started."))
    if option == "--insecure":
        monkeypatch.setattr(flower, "version", lambda _: "1.43.0")
    assert reason in cli("silo", "run", folder, "--", "--insecure", option).stderr


def test_a_supernode_starts_with_its_folder_and_no_app_installed(cli, folder, monkeypatch):
    started, environment = [], {}
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr(flower, "run_supernode", lambda config, _: started.append(config))
    (folder / "flower/apps/old").mkdir(parents=True)
    cli("silo", "run", folder, "--", "--insecure", "--node-config", "table='a.csv'")
    assert started[0].node_config == {"table": "a.csv", "dpftrl-folder": str(folder)}
    assert not list(Path(environment["FLWR_HOME"]).glob("apps/*"))
    assert Path(environment["FLWR_HOME"]).parent == folder


@pytest.fixture
def liar(tmp_path, cli, monkeypatch):
    """Its silo s0 has the environment in which `silo run` starts an app."""
    Members(tmp_path)
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr(flower, "run_supernode", lambda *_: None)
    cli("silo", "run", tmp_path / "s0", "--", "--insecure")
    return Liar(tmp_path).greet("s0")


def test_a_handler_that_forgot_its_folder_sends_no_sum_without_noise(liar):
    with pytest.raises(ValueError, match="no sum without noise"):
        answer(message_with(liar.model, request_of().entries()), **liar.records)
    answer(liar.message("s0", liar.call(1)), **liar.records)
    assert liar.book().runs


def test_an_app_with_a_seed_is_refused(liar):
    with pytest.raises(ValueError, match="simulations only"):
        liar.alone(1, seed=42)
    assert not liar.book().runs
