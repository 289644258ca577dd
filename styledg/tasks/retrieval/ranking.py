"""Ranking a gallery for each query, in chunks, and scoring the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record
from styledg.tasks.retrieval.identities import JUNK

RANKS = (1, 5, 10)  # at which the share of queries with a match is reported
SIMILARITIES = 100_000_000  # held in memory at once
GALLERY_CHUNK = 16_384  # gallery images in one matrix product


@dataclass(frozen=True)
class Side:
    """The embedded queries, or the embedded gallery."""

    features: np.ndarray  # (N, C) of unit length, mapped from disk
    ids: np.ndarray  # (N,)
    cameras: np.ndarray  # (N,)


def similarities(query: Side, gallery: Side) -> Iterator[np.ndarray]:
    """Yield each query's cosines to the gallery, with -inf for junk, and for its own identity in its own camera.

    The rows share one buffer, so use each before asking for the next.
    """
    gallery_size = len(gallery.ids)
    queries_at_once = max(1, min(len(query.ids), SIMILARITIES // gallery_size))
    buffer = np.empty((queries_at_once, gallery_size), np.float32)
    is_junk = gallery.ids == JUNK
    for first_query in range(0, len(query.ids), queries_at_once):
        features = query.features[first_query : first_query + queries_at_once]
        cosines = buffer[: len(features)]
        for start in range(0, gallery_size, GALLERY_CHUNK):
            chunk = slice(start, start + GALLERY_CHUNK)
            cosines[:, chunk] = features @ gallery.features[chunk].T
        for index, row in enumerate(cosines, start=first_query):
            same_identity = gallery.ids == query.ids[index]
            same_camera = gallery.cameras == query.cameras[index]
            row[is_junk | (same_identity & same_camera)] = -np.inf
            yield row


def match_ranks(cosines: np.ndarray, is_match: np.ndarray) -> np.ndarray:
    """Return the ranks of a query's matches, from 1. In a tie the others come first, so no order of files helps."""
    matches = np.sort(-cosines[is_match & (cosines > -np.inf)])
    others_ahead = np.searchsorted(np.sort(-cosines[~is_match]), matches, "right")
    return others_ahead + np.arange(1, len(matches) + 1)


def score(query: Side, gallery: Side) -> Record:
    """Return the mean average precision, and the accuracy at each of RANKS. A query without a match is not counted."""
    average_precisions = []
    first_ranks = []
    for identity, cosines in zip(query.ids, similarities(query, gallery)):
        ranks = match_ranks(cosines, gallery.ids == identity)
        if len(ranks):
            precisions = np.arange(1, len(ranks) + 1) / ranks
            average_precisions.append(np.mean(precisions))
            first_ranks.append(ranks[0])
    if not first_ranks:
        raise UserError("no query has a match from another camera or picture in the gallery. Check the names.")

    scores: Record = {"mAP": float(np.mean(average_precisions))}
    for rank in RANKS:
        scores[f"rank{rank}"] = float(np.mean(np.array(first_ranks) <= rank))
    scores["n"] = len(first_ranks)
    scores["unmatched"] = len(query.ids) - len(first_ranks)
    return scores
