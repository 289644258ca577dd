"""mAP and ranks of queries against a gallery, in chunks, so that neither the gallery nor the distances need fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from plumbing.errors import UserError
from plumbing.records import RetrievalScores
from retrieval.protocols import JUNK

RANKS = (1, 5, 10)
SIMILARITIES = 100_000_000  # held at once
GALLERY_CHUNK = 16_384


@dataclass(frozen=True)
class Side:
    features: Any  # (N, C) of unit length: an array, or anything that slices into arrays
    ids: np.ndarray
    cameras: np.ndarray


def similarities(query: Side, gallery: Side) -> Iterator[np.ndarray]:
    """Each query's cosines to the gallery, with -inf for junk, and for its own identity in its own camera."""
    count = len(gallery.ids)
    step = max(1, min(len(query.ids), SIMILARITIES // count))
    block, junk = np.empty((step, count), np.float32), gallery.ids == JUNK
    for first in range(0, len(query.ids), step):
        features = query.features[first : first + step]
        for start in range(0, count, GALLERY_CHUNK):
            chunk = slice(start, start + GALLERY_CHUNK)
            block[: len(features), chunk] = features @ gallery.features[chunk].T
        for number, row in enumerate(block[: len(features)], first):
            row[junk | (gallery.ids == query.ids[number]) & (gallery.cameras == query.cameras[number])] = -np.inf
            yield row


def match_ranks(similar: np.ndarray, matching: np.ndarray) -> np.ndarray:
    """The places of the matches, from 1. In a tie the other images come first, so that no order of files can help."""
    own = np.sort(similar[matching & (similar > -np.inf)])
    if not len(own):
        return own
    rivals = similar[~matching & (similar >= own[0])]
    beaten = np.bincount(
        np.searchsorted(own, rivals, "right"), minlength=len(own) + 1
    )  # by the matches that each beats
    return np.cumsum(beaten[:0:-1]) + np.arange(1, len(own) + 1)


def score(query: Side, gallery: Side) -> RetrievalScores:
    """A query that has no match is not counted."""
    precisions, firsts = [], []
    for identity, similar in zip(query.ids, similarities(query, gallery)):
        if len(ranks := match_ranks(similar, gallery.ids == identity)):
            precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
            firsts.append(ranks[0])
    if not firsts:
        raise UserError("no query has a match from another camera or picture in the gallery. Check the names.")
    rank1, rank5, rank10 = (float(np.mean(np.array(firsts) <= rank)) for rank in RANKS)
    counts = len(firsts), len(query.ids) - len(firsts)
    return RetrievalScores(
        mAP=float(np.mean(precisions)), rank1=rank1, rank5=rank5, rank10=rank10, n=counts[0], unmatched=counts[1]
    )


def nearest(query: Side, gallery: Side, count: int) -> list[list[int]]:
    found = []
    for similar in similarities(query, gallery):
        best = np.argsort(-similar, kind="stable")[:count]
        found.append(best[similar[best] > -np.inf].tolist())
    return found
