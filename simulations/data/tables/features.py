"""Numbers, dates and text as a matrix of features. Only standard scaling learns from the rows."""

import functools
import hashlib
import math
import re
import unicodedata
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from fl_dpftrl.simulations.data import limits
from fl_dpftrl.simulations.data.federation import Indices
from fl_dpftrl.simulations.data.labelled import Features, Images
from fl_dpftrl.simulations.data.source import DataSource
from fl_dpftrl.simulations.data.tables import dates
from fl_dpftrl.simulations.data.tables.table import RawTable, listed, plain, quoted

# Signs are words too, so that A+ differs from A-. So is each Chinese or Japanese character.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_AS_TYPED = str.maketrans("‘’“”–—", "''\"\"--")
_COLUMNS_AT_ONCE = 32  # Bounds the float64 working copy.
_USUAL_CHANNELS = 4
_SCALING_NOTES = {
    "standard": (
        "Numbers were standardised with the training rows' means and deviations, which is outside "
        "the guarantee. Scaling by log or none learns nothing from the rows."
    ),
    "log": "Each number x became sign(x)·log(1 + |x|), which learns nothing from the rows.",
    "none": "Numbers were not scaled.",
}
_SILO_SCALING_NOTE = (
    "That scaling pools all silos' private tables, so one record moves every other's features. The "
    "stated ε holds only for silos that scale with public constants."
)
_CHANNELS_NOTE = (
    "The images are read as {} high and {} wide, with {} channels. If the channels come first, as "
    "in PyTorch, move them to the last axis."
)

Blocks = dict[str, NDArray[Any]]


def features_of(
    table: RawTable,
    names: list[str],
    numbers: Blocks,
    days: Blocks,
    source: DataSource,
    notes: list[str],
) -> Features:
    """Make features of the columns `names`. Those that are neither numbers nor days are text."""
    numbers = {name: numbers[name] for name in names if name in numbers}
    for name, block in numbers.items():
        if block.ndim > 2:
            if others := listed([other for other in names if other != name]):
                notes.append(
                    f"The images in {quoted(name)} are the only feature. Left out: {others}."
                )
            if block.ndim == 4 and block.shape[1] <= _USUAL_CHANNELS < block.shape[3]:
                notes.append(_CHANNELS_NOTE.format(*block.shape[1:]))
            return _images(table, name, block, source)

    texts = {name: table.text(name) for name in names if name not in numbers and name not in days}
    blocks = [*numbers.values(), *map(dates.features, days.values())]
    features = TableFeatures(blocks, texts, source.scaling, source.text_features)
    size = f"values ({len(table):,} rows of {features.width:,} features)"
    advice = "Use fewer rows or columns, or lower text_features."
    limits.check(table.name, len(table) * features.width, size, limits.VALUES, advice)
    empty = [name for name, column in texts.items() if column.unique().to_pylist() == [""]]
    kinds = {"numbers": numbers, "dates or times": days, "text": texts, "empty": empty}
    notes += [f"Read as {kind}: {listed(list(found))}." for kind, found in kinds.items() if found]
    if days:
        notes.append("Dates keep their order and season. Two-digit years count as 1969 to 2068.")
    if blocks:
        notes.append(_SCALING_NOTES[source.scaling])
        if source.scaling == "standard" and (source.silos or source.silo_column):
            notes.append(_SILO_SCALING_NOTE)
    if features.gaps:
        notes.append(
            f"Missing numbers ({sum(gap.sum() for gap in features.gaps):,}) count as 0 after "
            "scaling, and each column that has some gets a feature that flags them."
        )
    if texts:
        width = source.text_features
        notes.append(f"Words were hashed into {width:,} features, so no vocabulary is learned.")
    return features


def _images(table: RawTable, name: str, pixels: NDArray[Any], source: DataSource) -> Images:
    if pixels.ndim > 4:
        raise ValueError(
            f"{table.name}: images must have the shape (n, height, width) or (n, height, width, "
            f"channels), and {quoted(name)} has {pixels.shape}."
        )
    limits.check_shape(table.name, len(pixels), pixels[0].size)
    white = 255 if pixels.dtype.kind in "iu" and source.scaling != "none" else 1
    low, high = (-math.inf, math.inf) if source.scaling == "none" else (0, white)
    flat = pixels.reshape(len(pixels), -1)
    problem = "pixels must be integers from 0 to 255 or floats from 0 to 1, and not NaN."
    outside = ~((flat.min(axis=1) >= low) & (flat.max(axis=1) <= high))
    table.refuse(outside, name, f"{problem} Rescale them, or set scaling to none.")
    return Images(pixels, white)


@dataclass(frozen=True, eq=False)
class TableFeatures:
    """First the numbers, then a flag for each that is ever missing, and then the hashed words.

    `numbers` are blocks of shape (n, k), with NaN where missing. `texts` are Arrow arrays by name.
    """

    numbers: list[NDArray[Any]]
    texts: dict[str, Any]
    scaling: str
    text_features: int

    @functools.cached_property
    def gaps(self) -> list[NDArray[np.bool_]]:
        """Where values are missing, for each column that lacks any."""
        masks = (np.isnan(block) for block in self.numbers)
        return [mask[:, column] for mask in masks for column in np.flatnonzero(mask.any(axis=0))]

    @property
    def width(self) -> int:
        hashed = self.text_features if self.texts else 0
        return sum(block.shape[1] for block in self.numbers) + len(self.gaps) + hashed

    def encode(self, rows: Indices, training: int) -> NDArray[np.float32]:
        features = np.zeros((len(rows), self.width), np.float32)
        end = 0
        for block in self.numbers:
            for start in range(0, block.shape[1], _COLUMNS_AT_ONCE):
                part = block[rows, start : start + _COLUMNS_AT_ONCE].astype(np.float64)
                features[:, end : end + part.shape[1]] = _scaled(part, self.scaling, training)
                end += part.shape[1]
        for gap in self.gaps:
            features[:, end] = gap[rows]
            end += 1
        for name, column in self.texts.items():
            words = _hashed(name, column, self.text_features)[rows].tocoo()
            np.add.at(features, (words.row, end + words.col), words.data)
        return features


def _scaled(values: NDArray[np.float64], scaling: str, training: int) -> NDArray[np.float64]:
    if scaling == "log":
        values = np.sign(values) * np.log1p(np.abs(values))
    elif scaling == "standard":
        seen = values[:training]
        count = np.maximum(np.count_nonzero(~np.isnan(seen), axis=0), 1)
        # Starting from the minimum makes a constant column exactly zero, whatever the rounding.
        values -= np.nan_to_num(np.fmin.reduce(seen, axis=0))
        values -= np.nansum(seen, axis=0) / count
        deviation = np.sqrt(np.nansum(seen**2, axis=0) / count)
        values /= np.where(deviation > 0, deviation, 1)
    return np.nan_to_num(values, copy=False)


def _hashed(name: str, column: Any, width: int) -> Any:
    """A sparse row for each cell: each of its k distinct words adds 1/√k to one feature."""

    @functools.cache
    def feature_of(word: str) -> int:
        digest = hashlib.blake2b(f"{plain(name)}\0{word}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") % width

    encoded = column.dictionary_encode()
    indices, ends = array("q"), array("q", [0])
    for cell in encoded.dictionary.to_pylist():
        text = unicodedata.normalize("NFKC", cell).casefold().translate(_AS_TYPED)
        indices.extend(map(feature_of, sorted(set(_WORD.findall(text)))))
        ends.append(len(indices))
    counts = np.diff(ends)
    weights = 1 / np.sqrt(np.repeat(counts, counts).astype(np.float32))
    distinct = csr_array((weights, indices, ends), shape=(len(counts), width))
    return distinct[np.asarray(encoded.indices)]
