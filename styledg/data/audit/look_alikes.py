"""Images that look related without sharing any pixels, such as frames of one clip."""

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.audit import neighbours

NEIGHBOUR = 20  # whose distance is an image's measure of what is near
NEAR = 0.8  # of that distance; a wrong link only keeps two images together

# In a long clip, that neighbour is a frame of the same clip. So frames are measured against a farther one.
FAR_NEIGHBOUR = 100  # at most, and within half a class
FRAME = 2 / 3  # of that distance, within which a frame has another
FRAME_SHARE = 0.6  # of the images; with so many frames, they were cut from clips


def embedding_links(embeddings: Tensor, class_count: int) -> tuple[dict[tuple[int, int], float], bool]:
    """Pairs of rows whose distance is under NEAR times each one's measure, by rising ratio; and if they are clips."""
    count = min(NEIGHBOUR, (len(embeddings) - 1) // 4)
    if count < 2:
        return {}, False
    far_count = max(1, min(FAR_NEIGHBOUR, len(embeddings) // (2 * class_count)))
    cosines, found = neighbours.nearest(F.normalize(embeddings, dim=1), max(count, far_count), leaf_size=2048, trees=4)
    distances = (2 - 2 * cosines).clamp_min(0).sqrt()
    reach = distances[:, count - 1]
    is_frame = distances[:, 0] < FRAME * distances[:, far_count - 1]
    are_clips = bool(is_frame.float().mean() >= FRAME_SHARE)
    if are_clips:
        reach = torch.where(is_frame, distances[:, -1], reach)

    found = found[:, :count]
    ratios = distances[:, :count] / torch.minimum(reach[:, None], reach[found])
    is_link = ratios < NEAR
    pairs = torch.stack([is_link.nonzero()[:, 0], found[is_link]], 1).sort(dim=1).values
    rising, order = ratios[is_link].sort(stable=True)
    return {(a, b): ratio for (a, b), ratio in zip(pairs[order].tolist(), rising.tolist())}, are_clips
