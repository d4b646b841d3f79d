"""`fl-dpftrl silo`, as a silo's staff use it."""

import re

import pytest

from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.membership import Consortium
from tests.consortium.liar import Liar
from tests.consortium.members import plan_of

KEYS = [f"{n:02x}{'0' * 62}" for n in (9, 10)]


@pytest.fixture
def init(cli, tmp_path):
    def init(name, *more, folder=None):
        limit = ("--epsilon", 5, "--delta", 1e-4)
        return cli("silo", "init", folder or tmp_path / name, "--name", name, *limit, *more)

    return init


@pytest.fixture
def file(init, tmp_path):
    lines = [init(name).stdout.splitlines()[-1] for name in ("s0", "St. Jörg's")]
    (tmp_path / "c.toml").write_text("\n".join(["[silos]", *lines]), encoding="utf-8")
    return tmp_path / "c.toml"


@pytest.fixture
def folder(cli, file):
    assert cli("silo", "join", file.with_name("s0"), file).status == 0
    return file.with_name("s0")


def train(folder, run="a" * 32, asker="hq"):
    liar = Liar(folder.parent, plan_of(), 1, run)
    liar.nonces["s0"] = liar.send("s0", liar.greeting(asker=asker))["dpftrl-silo"]["nonce"]
    liar.alone(1)
    return liar


def refusal(finished):
    assert (finished.status, finished.stdout, finished.stderr.count("\n")) == (2, "", 1)
    return finished.stderr


def test_init_prints_the_public_key_and_never_the_private_one(init, cli, tmp_path):
    made = init("leeds", "--json").json
    key = Book(tmp_path / "leeds").private_key()
    assert made == {"name": "leeds", "key": key.public_key().public_bytes_raw().hex()}
    status = cli("silo", "status", tmp_path / "leeds").stdout
    assert "the server is trusted" in status
    assert key.private_bytes_raw().hex() not in status


def test_init_leaves_a_folder_that_is_in_use_alone(init, tmp_path):
    init("leeds")
    assert "a silo's folder already" in refusal(init("leeds"))
    (tmp_path / "leeds" / "book.json").unlink()
    key, mode = (tmp_path / "leeds" / "key").read_bytes(), tmp_path.stat().st_mode
    for folder in (tmp_path / "leeds", tmp_path):
        assert "is not empty" in refusal(init("leeds", folder=folder))
    assert ((tmp_path / "leeds" / "key").read_bytes(), tmp_path.stat().st_mode) == (key, mode)


@pytest.mark.parametrize(
    ("option", "value"),
    [("--epsilon", "inf"), ("--epsilon", "nan"), ("--delta", 1), ("--name", 'a"b'), ("--name", "")],
)
def test_init_refuses_a_bad_value_and_makes_nothing(init, tmp_path, option, value):
    assert option[2:] in refusal(init("leeds", option, value))
    assert not (tmp_path / "leeds").exists()


def test_silos_that_join_one_file_see_one_digest_however_it_was_saved(cli, file):
    first = cli("silo", "join", file.with_name("s0"), file).stdout
    head, *lines = file.read_text(encoding="utf-8").splitlines()
    text = "\r\n".join(["colluders = 1", head, *lines[::-1], "# Agreed"])
    mailed = re.sub('"(.*?)"', "\u201c\\1\u201d", text).replace(" ", "\u00a0")
    file.write_bytes(mailed.encode("utf-8-sig"))
    second = cli("silo", "join", file.with_name("St. Jörg's"), file).stdout
    assert first.split()[-1] == second.split()[-1]
    assert re.fullmatch("[0-9a-f]{64}", first.split()[-1])
    assert "together with 1 of the 2 silos" in first


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "needs a table"),
        (f'[silos]\nyork = "{KEYS[0]}"', "lacks this silo's line"),
        (f'[silos]\ns0 = "{KEYS[0]}"', "lacks this silo's line"),
        (f'[silos]\ns0 = "{KEYS[0][:-2]}"', "64 hexadecimal"),
        (f'[silos]\ns0 = "{0:064}"', "64 hexadecimal"),
        (f'[silos]\nst.james = "{KEYS[0]}"', "needs quotes"),
        (f'[silos]\ns0 = "{KEYS[0]}"\nS0 = "{KEYS[1]}"', "same name"),
        (f'[silos]\ns0 = "{KEYS[0]}"\ns0 = "{KEYS[1]}"', "overwrite a value"),
        (f'[silos]\ns0 = "{KEYS[0]}"\ncolluders = 2', "above [silos]"),
        (f'colluder = 2\n[silos]\ns0 = "{KEYS[0]}"', "'colluder'"),
        (f'colluders = 2\n[silos]\ns0 = "{KEYS[0]}"\ns1 = "{KEYS[1]}"', "from 0 to 1"),
        (f'colluders = true\n[silos]\ns0 = "{KEYS[0]}"', "whole number"),
        ("silos = " + "[" * 10**4, "no consortium's file"),
    ],
    ids=lambda x: x[:16],
)
def test_join_refuses_a_bad_file_with_the_reason(cli, file, text, reason):
    file.write_text(text)
    assert reason in refusal(cli("silo", "join", file.with_name("s0"), file))
    assert Book(file.with_name("s0")).consortium is None


def test_a_thousand_members_are_the_most(file):
    lines = ["[silos]", *(f's{n} = "{n:04x}{KEYS[0][:-4]}"' for n in range(1001))]
    file.write_text("\n".join(lines[:-1]))
    assert len(Consortium.load(file).keys) == 1000
    for text in ("\n".join(lines), "\n".join(lines * 20)):
        file.write_text(text)
        with pytest.raises(ValueError, match=r"limit is 1,000|at most 1,000 silos"):
            Consortium.load(file)


def test_status_tells_who_asked_what_it_cost_and_what_is_left(cli, folder, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    train(folder, asker="[red]hq\x1b[2J")
    report = cli("silo", "status", folder, "--json").json
    assert (report["epsilon_limit"], report["epsilon_spent"]) == (5, pytest.approx(2))
    assert [(run["delta"], run["state"]) for run in report["runs"]] == [
        (1e-5, "open, after round 1")
    ]
    text = cli("silo", "status", folder).stdout
    assert "[red]hq\\x1b[2J" in text
    assert "Left: ε = 3 at δ = 9e-05" in text


def test_a_new_limit_is_recorded_and_enforced(cli, folder):
    assert "--epsilon, --delta" in refusal(cli("silo", "limit", folder))
    assert "above 0" in refusal(cli("silo", "limit", folder, "--epsilon", -1))
    cli("silo", "limit", folder, "--epsilon", 1)
    with pytest.raises(ValueError, match="is left"):
        train(folder)
    status = cli("silo", "status", folder).stdout
    assert "Changed the limit from ε = 5 at δ = 0.0001 to ε = 1 at δ = 0.0001." in status


def test_close_needs_one_run_and_keeps_its_charge(cli, folder):
    liar, _ = train(folder, "ab" * 16), train(folder, "ac" * 16)
    for digits, reason in [("a", "2 runs"), ("f", "0 runs"), ("", "run's id")]:
        assert reason in refusal(cli("silo", "close", folder, digits))
    assert cli("silo", "close", folder, "ab").status == 0
    with pytest.raises(ValueError, match="closed"):
        liar.alone(2)
    report = cli("silo", "status", folder, "--json").json
    assert [run["state"] for run in report["runs"]] == ["closed", "open, after round 1"]
    assert report["epsilon_spent"] == pytest.approx(4)
    assert "closed by the silo" in report["acts"][-1]["act"]


def test_close_drops_a_run_that_was_offered_and_never_charged(cli, folder):
    liar = Liar(folder.parent, plan_of(), 1).greet("s0")
    assert cli("silo", "close", folder, liar.run).status == 0
    assert not list(folder.glob("open-runs/*/"))


def test_the_statement_is_the_silos_own_and_outlasts_the_run(cli, folder):
    assert "no run yet" in refusal(cli("silo", "statement", folder))
    train(folder), cli("silo", "close", folder, "a")
    assert "The server is NOT trusted" in cli("silo", "statement", folder).stdout
    statement = cli("silo", "statement", folder, "aa", "--json").json
    assert (statement["epsilon"], statement["server_is_trusted"]) == (pytest.approx(2), False)
    assert not any("server is trusted" in line for line in statement["assumptions"])


@pytest.mark.parametrize("command", [["status"], ["statement"], ["limit", "--epsilon", 1]])
def test_a_missing_or_edited_book_is_named(cli, folder, command):
    book = folder / "book.json"
    book.write_bytes(book.read_bytes().replace(b'"epsilon": 5.0', b'"epsilon": 9.0'))
    assert "edited or damaged" in refusal(cli("silo", command[0], folder, *command[1:]))
    assert "no silo's folder" in refusal(cli("silo", command[0], folder / "x", *command[1:]))
    assert not (folder / "x").exists()
