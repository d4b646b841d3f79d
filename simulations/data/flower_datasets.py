"""Flower Datasets sources: a name on the Hugging Face Hub, or a local folder laid out like one."""

from typing import Any

import datasets
import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from flwr_datasets import FederatedDataset
from numpy.typing import NDArray

from fl_dpftrl.simulations.data import limits
from fl_dpftrl.simulations.data.source import DataSource
from fl_dpftrl.simulations.data.tables.table import RawTable, plain


def read_flower_dataset(name: str, source: DataSource) -> RawTable:
    splits = _load_splits(name, source)
    if "train" not in splits:
        raise ValueError(f"{source.data} has no split called train, only {', '.join(splits)}.")
    used = ["train", "test"] if _has_labelled_test(splits) else ["train"]
    data = datasets.concatenate_datasets([splits[split] for split in used])
    limits.check_table(source.data, len(data), data.num_columns)
    limits.check(source.data, data.data.nbytes, "bytes", limits.UNPACKED_BYTES)
    unused = ", ".join(split for split in splits if split not in used)
    notes = (f"These splits were not used: {unused}.",) if unused else ()
    table = RawTable(source.data, {}, np.arange(len(data)) + 1, len(splits["train"]), notes=notes)
    ignored = set(map(plain, source.ignore_columns))
    for title, feature in data.features.items():
        column = data.data.column(title).combine_chunks()
        if isinstance(feature, datasets.Image) and plain(title) not in ignored:
            column = _pixels(data.select_columns(title), title, table)
        elif isinstance(feature, datasets.ClassLabel):
            column = _class_names(column, feature.names)
        table.columns[title] = getattr(column, "storage", column)
    return table


def _load_splits(name: str, source: DataSource) -> dict[str, Any]:
    # Hugging Face is asked for the data alone. These switches are read from the environment at
    # import, which may be past.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    splits: dict[str, Any] = {}

    def keep(loaded: Any) -> Any:
        splits.update(loaded)  # Only a preprocessor is told which splits there are.
        return loaded

    try:
        federated = FederatedDataset(
            dataset=name, subset=source.subset, preprocessor=keep, partitioners={}, shuffle=False
        )
        _ = federated.partitioners  # Loads the data. Unlike load_split, it sends no telemetry.
    except Exception as error:  # The libraries' errors share no narrower base.
        reason = " ".join(str(error.__cause__ or error).split())
        raise ValueError(f"Flower Datasets cannot load {name!r}: {reason}") from error
    return splits


def _has_labelled_test(splits: dict[str, Any]) -> bool:
    """Benchmarks that keep their test labels secret give them all as -1."""
    test = splits.get("test", ())
    return bool(test) and not any(
        isinstance(feature, datasets.ClassLabel) and test.unique(title) == [-1]
        for title, feature in test.features.items()
    )


def _class_names(codes: Any, names: list[str]) -> Any:
    return pa.array(names).take(pc.if_else(pc.less(codes, 0), None, codes))


def _pixels(data: Any, title: str, table: RawTable) -> NDArray[np.uint8]:
    """Decode a column of images, all as colour if any is."""
    images: list[NDArray[np.uint8]] = []
    rows = iter(data)
    for index in range(len(data)):
        try:
            image = next(rows)[title]
        except OSError as error:
            raise table.error(index, title, f"the image cannot be read ({error}).") from None
        if image is None:
            raise table.error(index, title, "the image is missing.")
        if image.mode.startswith(("I", "F")):
            raise table.error(index, title, "only images of 8 bits a channel can be read.")
        pixels = np.atleast_3d(image.convert("L" if image.mode in ("1", "L") else "RGB"))
        limits.check_shape(table.name, len(data), pixels.size)
        if images and pixels.shape[:2] != images[0].shape[:2]:
            problem = f"this image is {pixels.shape[:2]}, and the first {images[0].shape[:2]}."
            raise table.error(index, title, f"{problem} Resize them all to one size.")
        images.append(pixels)
    shape = max(pixels.shape for pixels in images)
    return np.stack([np.broadcast_to(pixels, shape) for pixels in images])
