"""A silo's key and its book: the limit, the members, every charge, and what the silo itself did.

key          the private key; written once
book.json    the rest, replaced whole, with a digest of its own
charges/     each charge once more, with its statement, so that an older book forgets none
open-runs/   what runs need between rounds; secret, and never to be backed up
marks/       how far each run has come, which gives away an older copy of its state
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fl_dpftrl import checks
from fl_dpftrl.files import checked, durable
from fl_dpftrl.files.lock import LOCK_FILES, FolderLock
from fl_dpftrl.privacy.accounting import format_up
from fl_dpftrl.silos.folder.membership import Consortium, checked_name
from fl_dpftrl.silos.own_log import log

FORMAT = 1
_KEY, _BOOK, _CHARGES = "key", "book.json", "charges"
_RESTORE = "Restore that file from a backup, and leave the rest of the folder as it is."


class Book:
    """Anyone may read one. Only the holder of the folder's lock, through `held`, may change it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / _BOOK).is_file():
            raise ValueError(
                f"{path} is no silo's folder, which `fl-dpftrl silo init` makes, or it has lost "
                f"its {_BOOK}. {_RESTORE}"
            )
        entries = _read(path / _BOOK)
        if entries["format"] > FORMAT:
            raise ValueError(
                f"{path} has format {entries['format']}. Upgrade fl-dpftrl to read it."
            )
        files = (path / _CHARGES).glob("*.json")
        lacking = {x.stem: _read(x)["charge"] for x in files if x.stem not in entries["runs"]}
        entries["runs"] |= dict(sorted(lacking.items(), key=lambda item: item[1]["time"]))
        self.entries = entries

    @classmethod
    def create(cls, path: Path, name: str, epsilon: float, delta: float) -> Self:
        limit, key, name = _limit(epsilon, delta), X25519PrivateKey.generate(), checked_name(name)
        _check_unused(path)
        with _locked(path):
            _check_unused(path)
            path.chmod(0o700)
            with durable.replacing(path / _KEY) as file:
                file.write(key.private_bytes_raw())
            entries = {"format": FORMAT, "name": name, "limit": limit, "consortium": None}
            entries |= {
                "key": key.public_key().public_bytes_raw().hex(),
                "approved": [],
                "runs": {},
            }
            _write(path, entries | {"acts": [_act(f"Made the folder, with {_words(limit)}.")]})
        return cls(path)

    @classmethod
    @contextmanager
    def held(cls, path: Path) -> Iterator[Self]:
        cls(path)  # The lock would make a folder that is not there.
        if os.name == "posix" and path.stat().st_mode & 0o077:
            path.chmod(0o700)
            log.warning("%s was open to other users of this machine. It is now private.", path)
        with _locked(path):
            yield cls(path)

    @property
    def name(self) -> str:
        return str(self.entries["name"])

    @property
    def line(self) -> str:
        """The silo's own in a consortium's file."""
        return f'"{self.name}" = "{self.entries["key"]}"'

    @property
    def runs(self) -> Mapping[str, Mapping[str, Any]]:
        runs: Mapping[str, Mapping[str, Any]] = self.entries["runs"]
        return runs

    @property
    def consortium(self) -> Consortium | None:
        joined = self.entries["consortium"]
        if joined is None:
            return None
        return Consortium(
            joined["colluders"], {n: bytes.fromhex(k) for n, k in joined["silos"].items()}
        )

    def private_key(self) -> X25519PrivateKey:
        data = (self.path / _KEY).read_bytes() if (self.path / _KEY).is_file() else b""
        key = X25519PrivateKey.from_private_bytes(data.ljust(32)[:32])
        if key.public_key().public_bytes_raw().hex() != self.entries["key"]:
            raise ValueError(f"{self.path / _KEY} is lost or damaged. {_RESTORE}")
        return key

    def spent(self, figure: str) -> Decimal:
        """Runs add up plainly, which holds even if each was chosen after seeing the last."""
        return sum((Decimal(repr(run[figure])) for run in self.runs.values()), Decimal(0))

    def left(self, figure: str) -> Decimal:
        return max(Decimal(repr(self.entries["limit"][figure])) - self.spent(figure), Decimal(0))

    def check_room(self, epsilon: float, delta: float) -> None:
        cost = {"epsilon": epsilon, "delta": delta}
        if not all(
            0 <= x < float("inf") and Decimal(repr(x)) <= self.left(n) for n, x in cost.items()
        ):
            raise ValueError(f"the run costs {_words(cost)}, and {self._left_in_words()} is left.")

    def charge(
        self, run: str, facts: Mapping[str, Any], statement: Mapping[str, Any] | None
    ) -> None:
        """`facts` have the run's whole "epsilon" and "delta", and say who asked."""
        self.check_room(facts["epsilon"], facts["delta"])
        (self.path / _CHARGES).mkdir(0o700, exist_ok=True)
        charge = {"time": _now(), **facts, "closed": False}
        with durable.replacing(self.path / _CHARGES / f"{run}.json") as file:
            file.write(checked.sealed({"charge": charge, "statement": statement}))
        self._save(runs={**self.runs, run: charge})
        log.info(
            "Silo %r charged run %s, which %r asked for as Flower's run %d: %s. %s is left.",
            *(self.name, run, facts["asker"], facts["flower_run"], _words(facts)),
            self._left_in_words(),
        )

    def find(self, digits: str) -> str:
        """The charged run whose id starts so. Without digits, it is the last."""
        if not (self.runs or digits):
            raise ValueError(f"Silo {self.name!r} has answered no run yet.")
        found = [run for run in self.runs if run.startswith(digits)]
        if not found or (digits and len(found) > 1):
            raise ValueError(
                f"{len(found)} runs start with {digits!r}. See `fl-dpftrl silo status`."
            )
        return found[-1]

    def statement(self, run: str) -> dict[str, Any]:
        if self.runs[run]["server_is_trusted"]:
            raise ValueError(
                f"Run {run} trusted its server, and only the server has its statement."
            )
        return dict(_read(self.path / _CHARGES / f"{run}.json")["statement"])

    def note(self, act: str) -> None:
        self._save(act)

    def acts_today(self, beginning: str) -> int:
        today = [act for act in self.entries["acts"] if act["time"][:10] == _now()[:10]]
        return sum(act["act"].startswith(beginning) for act in today)

    def close(self, run: str, by: str) -> None:
        if not self.runs[run]["closed"]:
            runs = {**self.runs, run: {**self.runs[run], "closed": True}}
            self._save(f"Run {run} was closed by {by}.", runs=runs)

    def join(self, consortium: Consortium) -> None:
        if consortium.keys.get(self.name, b"").hex() != self.entries["key"]:
            raise ValueError(f"The file lacks this silo's line: {self.line}")
        if consortium != self.consortium:
            act = (
                f"Joined {', '.join(consortium.keys)}, with colluders = {consortium.colluders}. "
                f"The file's digest is {consortium.digest}."
            )
            self._save(act, consortium=consortium.as_json())

    def set_limit(self, epsilon: float | None, delta: float | None) -> None:
        old = self.entries["limit"]
        new = _limit(
            *(old[n] if x is None else x for n, x in (("epsilon", epsilon), ("delta", delta)))
        )
        self._save(f"Changed the limit from {_words(old)} to {_words(new)}.", limit=new)

    def set_approved(self, bundles: list[str], act: str) -> None:
        self._save(act, approved=bundles)

    def _save(self, act: str | None = None, **changes: Any) -> None:
        entries = self.entries | changes
        entries["acts"] = [*entries["acts"], _act(act)] if act else entries["acts"]
        _write(self.path, entries)
        self.entries = entries

    def _left_in_words(self) -> str:
        return f"ε = {float(self.left('epsilon')):.6g} at δ = {float(self.left('delta')):g}"


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    try:
        lock = FolderLock(path)
    except RuntimeError:
        raise ValueError(f"{path} is in use, most likely for a round. Try again later.") from None
    try:
        with durable.exclusively(path):  # It holds even if the lock's file is deleted.
            yield
    finally:
        lock.release()


def _check_unused(path: Path) -> None:
    found = {each.name for each in path.glob("*")} - {*LOCK_FILES, "lost+found"}
    if found & {_BOOK, _CHARGES}:
        raise ValueError(f"{path} is a silo's folder already. A new one forgets its charges.")
    if found:
        raise ValueError(f"{path} is not empty. A silo needs a folder of its own.")


def _read(file: Path) -> dict[str, Any]:
    if (entries := checked.unsealed(durable.patiently(file.read_bytes))) is None:
        raise ValueError(f"{file} was edited or damaged. {_RESTORE}")
    return entries


def _write(path: Path, entries: dict[str, Any]) -> None:
    with durable.replacing(path / _BOOK) as file:
        file.write(checked.sealed(entries))


def _limit(epsilon: float, delta: float) -> dict[str, float]:
    epsilon = checks.real("epsilon", epsilon, above=0)
    return {"epsilon": epsilon, "delta": checks.real("delta", delta, above=0, below=1)}


def _words(cost: Mapping[str, Any]) -> str:
    return f"ε = {format_up(cost['epsilon'])} at δ = {cost['delta']:g}"


def _act(text: str) -> dict[str, str]:
    return {"time": _now(), "act": text}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
