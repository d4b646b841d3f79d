"""The bundles that a silo has approved. The book lists their hashes, and bundles/ has a copy."""

from pathlib import Path

from fl_dpftrl.files import durable
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.guard.bundle import Bundle

# Flower installs an app under this many digits of its hash, and reuses what it finds there.
_DIGITS = 8


def approve(book: Book, bundle: Bundle) -> None:
    path = _copy(book, bundle.hash)
    if twins := set(path.parent.glob(f"{bundle.hash[:_DIGITS]}*.fab")) - {path}:
        raise ValueError(
            f"This bundle's hash starts like that of {min(twins)}, and Flower could run one for "
            "the other. That hardly happens by chance, so ask who built them."
        )
    path.parent.mkdir(0o700, exist_ok=True)
    with durable.replacing(path) as file:
        file.write(bundle.data)
    if bundle.hash not in (hashes := book.entries["approved"]):
        book.set_approved([*hashes, bundle.hash], f"Approved {bundle.title}: {bundle.hash}")


def withdraw(book: Book, digits: str) -> str:
    """The copy stays, as a record of what has run."""
    hashes: list[str] = book.entries["approved"]
    if len(found := [each for each in hashes if each.startswith(digits)]) != 1:
        raise ValueError(
            f"{len(found)} approved apps start with {digits!r}. See `fl-dpftrl silo status`."
        )
    book.set_approved([each for each in hashes if each != found[0]], f"Withdrew {found[0]}")
    return found[0]


def approved(book: Book, wanted: str) -> Bundle:
    if wanted not in book.entries["approved"]:
        raise ValueError(
            f"it has not approved the app with the hash {wanted!a:.70}. Send it the file from "
            "`flwr build`. Any change to a file in the app's folder changes the hash."
        )
    if (bundle := Bundle.load(_copy(book, wanted))).hash != wanted:
        raise ValueError("its copy of this app is damaged. It must approve the app again.")
    return bundle


def _copy(book: Book, bundle_hash: str) -> Path:
    return book.path / "bundles" / f"{bundle_hash}.fab"
