"""A silo's folder through damage, restores and a full disk."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from fl_dpftrl import Plan
from fl_dpftrl.files import durable, lock
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.open_runs import OpenRun
from fl_dpftrl.silos.folder.report import report_of
from tests.consortium.liar import RUN, Liar
from tests.consortium.members import Members, correlated, plan_of, toward_one
from tests.silos.asking import message_with, request_of

SAMPLE = Path(__file__).parent / "samples" / "folder-v1"
posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no modes")


def faint():
    return correlated(epsilon=None, noise_multiplier=1e-3)


def rows_of_c(plan):
    """What a silo must send for one person whose gradient is −1 in every round."""
    return -np.linalg.solve(plan.noising_matrix(), np.ones(plan.rounds))


@pytest.fixture
def liar(tmp_path):
    Members(tmp_path, 1, limit=1e9)
    return Liar(tmp_path, faint(), 1, gradients=toward_one).greet("s0")


@pytest.fixture
def folder(liar):
    return liar.path / "s0"


def copy_of(folder):
    return Path(shutil.copytree(folder, folder.with_name("backup")))


def test_the_sample_of_format_1_is_read_and_its_run_goes_on(tmp_path):
    folder = Path(shutil.copytree(SAMPLE, tmp_path / "leeds"))
    report, plan = report_of(folder), Plan.load(folder / "open-runs" / RUN / "plan.json")
    assert (report["name"], [*report["consortium"]["silos"]]) == ("leeds", ["leeds", "york"])
    assert [run["state"] for run in report["runs"]] == ["closed", "open, after round 3"]
    assert report["epsilon_spent"] == pytest.approx(2 + plan.epsilon, abs=1e-2)
    liar = Liar(tmp_path, plan, 1, gradients=toward_one)
    liar.plan_text = (folder / "open-runs" / RUN / "plan.json").read_bytes()
    liar.greet("leeds")
    with pytest.raises(ValueError, match="only once"):
        liar.alone(2, "leeds")
    seen = [liar.alone(t, "leeds")[0] for t in (4, 5, 6)]
    np.testing.assert_allclose(seen, rows_of_c(plan)[3:], atol=7e-3)
    assert report_of(folder)["epsilon_spent"] == report["epsilon_spent"]
    assert Book(folder).statement(RUN)["server_is_trusted"] is False


def test_a_newer_format_is_refused(folder):
    Book(folder)._save(format=2)
    with pytest.raises(ValueError, match="Upgrade fl-dpftrl"):
        report_of(folder)


class TestRestores:
    def test_an_older_book_forgets_no_charge_and_the_run_goes_on(self, liar, folder):
        old = (folder / "book.json").read_bytes()
        liar.alone(1)
        (folder / "book.json").write_bytes(old)
        assert report_of(folder)["epsilon_spent"] == liar.plan.epsilon
        assert liar.alone(2) == pytest.approx(rows_of_c(liar.plan)[1], abs=7e-3)
        assert len(liar.book().runs) == 1

    def test_a_book_from_before_joining_sends_no_sum_without_noise(self, liar, folder):
        liar.alone(1)
        Book(folder)._save(consortium=None, runs={})
        message = message_with(liar.model, request_of(run="b" * 32).entries())
        with pytest.raises(ValueError, match="no sum without noise"):
            answer(message, folder=folder, **liar.records)

    @pytest.mark.parametrize("closed", [False, True])
    def test_a_whole_backup_unpacked_over_the_folder_answers_no_round_again(
        self, liar, folder, closed
    ):
        liar.alone(1)
        backup = copy_of(folder)
        liar.alone(2)
        if closed:
            liar.send("s0", liar.call(2, kind="close"))
        shutil.copytree(backup, folder, dirs_exist_ok=True)
        with pytest.raises(ValueError, match="older copy"):
            liar.alone(2)
        assert report_of(folder)["runs"][0]["state"] == "lost, and so refused"

    def test_another_offer_under_a_charged_id_is_not_taken_as_paid(self, liar, folder):
        backup = copy_of(folder)
        liar.send("s0", liar.call(1, kind="close"))
        Liar(liar.path, plan_of(epsilon=0.1), 1).greet("s0").alone(1)
        shutil.rmtree(folder / "marks")
        shutil.copytree(backup / "open-runs", folder / "open-runs", dirs_exist_ok=True)
        with pytest.raises(ValueError, match="older copy"):
            liar.alone(1)

    def test_a_state_that_is_newer_than_every_charge_is_refused(self, liar, folder):
        liar.alone(1)
        shutil.rmtree(folder / "charges")
        book = Book(folder)
        book._save(runs={})
        with pytest.raises(ValueError, match="book is older"):
            liar.alone(2)

    def test_a_run_whose_state_is_lost_stays_refused_and_charged(self, liar, folder):
        liar.alone(1)
        shutil.rmtree(folder / "open-runs")
        with pytest.raises(ValueError, match="stays refused"):
            liar.greet("s0")
        assert report_of(folder)["epsilon_spent"] == liar.plan.epsilon

    def test_backup_programs_are_told_to_skip_the_open_runs(self, folder):
        tag = (folder / "open-runs" / "CACHEDIR.TAG").read_bytes()
        assert tag.startswith(b"Signature: 8a477f597d28d172789f06886806bc55")


@pytest.mark.parametrize("harm", ["delete", "empty", "flip"])
@pytest.mark.parametrize(
    "name", ["book.json", "key", "open-runs/*/state.json", "open-runs/*/plan.json", "*/*/row-0*"]
)
def test_a_damaged_file_is_refused_until_it_is_back(liar, folder, name, harm):
    liar.alone(1)
    (file,), call = folder.glob(name), liar.call(2)
    message, whole = liar.message("s0", call), file.read_bytes()
    if harm == "delete":
        file.unlink()
    else:
        file.write_bytes(
            b"" if harm == "empty" else whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
        )
    with pytest.raises(ValueError, match=r"damaged|lost|another plan"):
        answer(message, folder=folder, **liar.records)
    file.write_bytes(whole)
    assert liar.alone(2) == pytest.approx(rows_of_c(liar.plan)[1], abs=7e-3)


def test_a_disk_that_fills_at_any_write_gives_no_reply_and_loses_nothing(liar, folder, monkeypatch):
    room, seen, failures = [0], [], 0

    def sync(_):
        room[0] -= 1
        if room[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(durable, "_sync", sync)
    for t in (1, 2, 3):
        for room[0] in itertools.count():
            try:
                seen += [*liar.alone(t)]
                break
            except OSError:
                failures += 1
                assert not list(folder.rglob("*.partial"))
    assert failures >= 15
    np.testing.assert_allclose(seen, rows_of_c(liar.plan)[:3], atol=7e-3)
    assert report_of(folder)["epsilon_spent"] == liar.plan.epsilon
    assert len(list(folder.rglob("*.arrays"))) == liar.plan.factorization.stored + 1


def test_a_reply_is_repeated_only_once_its_commit_is_complete(liar, folder, monkeypatch):
    liar.alone(1)
    backup = copy_of(folder)
    with monkeypatch.context() as killed:
        killed.setattr(OpenRun, "confirm", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            liar.alone(2)
    liar.alone(2)
    shutil.copytree(backup, folder, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="older copy"):
        liar.alone(2)


def test_offers_that_are_never_charged_do_not_pile_up_or_push_a_run_out(liar, folder):
    liar.alone(1)
    for n in range(12):
        Liar(liar.path, liar.plan, 1, run=f"{n:032x}").greet("s0")
    assert len(list(folder.glob("open-runs/*/"))) == 1 + 9
    liar.alone(2)


def test_the_end_of_training_deletes_the_sums(liar, folder):
    liar.alone(1), liar.send("s0", liar.call(1, kind="end"))
    assert not list(folder.rglob("*.arrays"))


def test_a_silo_with_a_seed_says_so_in_its_own_statement(liar):
    liar.alone(1, seed=0)
    assert "can remove its noise" in liar.book().statement(RUN)["not_covered"][-1]


def test_a_folder_that_is_in_use_is_refused_clearly(folder, monkeypatch, cli):
    monkeypatch.setattr(lock, "WAIT_SECONDS", 0)
    with Book.held(folder):
        assert "Try again later" in cli("silo", "limit", folder, "--epsilon", 1).stderr
        assert cli("silo", "status", folder).status == 0


@posix
def test_every_file_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        Members(tmp_path, 1, limit=1e9)
        Liar(tmp_path, faint(), 1).greet("s0").alone(1)
    finally:
        os.umask(before)
    paths = [tmp_path / "s0", *(tmp_path / "s0").rglob("*")]
    assert len(paths) > 12
    assert [path.name for path in paths if path.stat().st_mode & 0o077] == []


@posix
def test_a_folder_that_others_can_read_is_made_private(liar, folder, caplog):
    folder.chmod(0o755)
    liar.alone(1)
    assert folder.stat().st_mode & 0o777 == 0o700
    assert "open to other users" in caplog.text
