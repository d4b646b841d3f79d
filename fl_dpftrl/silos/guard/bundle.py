"""An app's bundle, as `flwr build` writes it. One that could hide code from a reader is refused."""

import hashlib
import io
import re
import tokenize
import tomllib
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_MOST_BYTES = 10 << 20  # Flower's own limit.
_MANIFEST = ".info/CONTENT"
# No part of a name is "..", or ends with a dot or a space, which Windows would drop.
_PART = r"[\w .+=,@()-]*[\w+=,@()-]"
_NAME = re.compile(rf"({_PART}/)*{_PART}")
_ENDINGS = (".py", ".toml", ".md", ".yaml", ".yml", ".json", ".jsonl")
# These end a line, overwrite it or turn it around on some screens, and not on others.
_MISLEADING = re.compile(
    r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
)


@dataclass(frozen=True, repr=False)
class Bundle:
    data: bytes
    files: Mapping[str, bytes]
    app_id: str
    version: str
    client_app: str
    config: Mapping[str, Any]
    """The run config, under Flower's dotted keys."""

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                files = _files(data := file.read(_MOST_BYTES + 1))
            project = tomllib.loads(files["pyproject.toml"].decode())
            about, app = project["project"], project["tool"]["flwr"]["app"]
            name, client = f"{app['publisher']}/{about['name']}", app["components"]["clientapp"]
            config = dict(_flattened(app.get("config", {})))
            return cls(data, files, name, str(about["version"]), str(client), config)
        except (KeyError, TypeError, AttributeError) as error:
            reason = f"it has no Flower app's pyproject.toml ({error!r})."
        except (ValueError, SyntaxError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            reason = str(error)
        raise ValueError(f"{path} is no bundle from `flwr build` that a silo can approve: {reason}")

    @property
    def hash(self) -> str:
        """The one that Flower knows it by."""
        return hashlib.sha256(self.data).hexdigest()

    @property
    def title(self) -> str:
        return ascii(f"{self.app_id} {self.version}")[1:-1]

    def unpack(self, folder: Path) -> None:
        if folder.exists() and any(folder.iterdir()):
            raise ValueError(f"{folder} is not empty. Name a new folder, to hold the app alone.")
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def _files(data: bytes) -> dict[str, bytes]:
    if len(data) > _MOST_BYTES:
        raise ValueError("it is larger than 10 MB.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        packed = any(entry.compress_type != zipfile.ZIP_STORED for entry in entries)
        if packed or sum(entry.file_size for entry in entries) > len(data):
            raise ValueError("it is compressed, so another program has packed it.")
        if len({entry.filename.casefold() for entry in entries}) < len(entries):
            raise ValueError("two of its files have the same name.")
        files = {entry.filename: archive.read(entry) for entry in entries}
    if files.pop(_MANIFEST, None) is None:  # Flower checks it, and does not install it.
        raise ValueError(f"it lacks {_MANIFEST}.")
    for name, content in files.items():
        _check_readable(name, content)
    return files


def _check_readable(name: str, content: bytes) -> None:
    """Compiled code would run in place of the source beside it."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is no plain name of a file inside the app.")
    if not name.endswith(_ENDINGS) and name != "LICENSE":
        raise ValueError(f"{name!r} is not source code or text.")
    try:
        text = content.decode()
    except UnicodeDecodeError:
        raise ValueError(f"{name!r} is not text in UTF-8.") from None
    if name.endswith((".py", ".toml")) and (found := _MISLEADING.search(text)):
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(f"line {line} of {name!r} has the invisible character {found[0]!a}.")
    if name.endswith(".py"):
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        if not encoding.startswith("utf-8"):
            raise ValueError(f"Python would read {name!r} as {encoding}, unlike an editor.")


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
