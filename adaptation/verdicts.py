"""The verdict on a site, in a few plain lines."""

from collections.abc import Iterator, Mapping

from plumbing.records import Certificate, Verdict

# By how much the estimated accuracy missed, over the whole targets of results/auto.
MEAN_ERROR, WORST_ERROR = 0.04, 0.16

FEWEST_FOR_COLLAPSE = 10  # images
COLLAPSED_SHARE = 0.9
EXPECTED_IMAGES = 3  # in a class, by the sources' shares, before its absence says anything
LISTED = 6  # classes
NEAR, FAR = 0.25, 0.75  # shares of the images that lie beyond 95% of source validation


def _shares(counts: Mapping[str, int]) -> dict[str, float]:
    total = sum(counts.values())
    return {name: count / total for name, count in counts.items()}


def collapsed(found: Verdict) -> bool:
    """One class takes nearly all, which it did not in training; or half of the expected classes never come."""
    counts = found["class_counts"]
    total, here, there = (
        sum(counts.values()),
        _shares(counts),
        _shares(found["source_class_counts"] or dict.fromkeys(counts, 1)),
    )
    top = max(here, key=lambda name: here[name])
    expected = [name for name in counts if total * there[name] >= EXPECTED_IMAGES]
    absent = [name for name in expected if not counts[name]]
    taken_over = here[top] == 1 or there[top] < COLLAPSED_SHARE - 0.1 < COLLAPSED_SHARE <= here[top]
    return total >= FEWEST_FOR_COLLAPSE and (taken_over or 0 < len(expected) <= 2 * len(absent))


def _distance(found: Verdict) -> str | None:
    def words(share: float, what: str) -> str:
        how = "near the sources" if share <= NEAR else "some way off" if share <= FAR else "far from the sources"
        return f"{how} in {what} ({share:.0%})"

    shares = {"style": found["far_share"], "content": found["unlike_share"]}
    parts = [words(share, what) for what, share in shares.items() if share is not None]
    return f"Site: {', '.join(parts)}. That many images lie where 5% of source validation do." if parts else None


def _classes(found: Verdict) -> str:
    counts, there = found["class_counts"], found["source_class_counts"]
    here, names = _shares(counts), sorted(counts, key=lambda name: -counts[name])
    before = {name: f"; {share:.0%} in training" for name, share in _shares(there).items()} if there else {}
    listed = ", ".join(f"{name} {counts[name]} ({here[name]:.0%}{before.get(name, '')})" for name in names[:LISTED])
    return f"Predicted: {listed}" + (f", and {len(names) - LISTED} rarer classes." if len(names) > LISTED else ".")


def _promise(found: Certificate, marked: int) -> str:
    aim = f"{100 * found['max_error']:g}% errors at {100 * found['confidence']:g}% confidence"
    if found["accepted"]:
        return f"After a review of {marked} images, the rest has at most {aim}, if the labelled sample was random."
    advice = (
        f"About {found['more_labels']} more labels may do"
        if found["more_labels"]
        else "More labels are unlikely to help"
    )
    return f"At most {aim} is not achievable on {found['labels']} labels, so all is marked for review. {advice}."


def lines(found: Verdict, marked: int) -> Iterator[str]:
    if distance := _distance(found):
        yield distance
    yield _classes(found)
    if found["collapsed"]:
        yield (
            "Warning: the predictions have collapsed onto few classes. Either the folder holds just those, or the "
            "model fails here. Check a --sample; if you know better, pass --class-shares."
        )
    if found["unfamiliar"]:
        yield f"{found['unfamiliar']} images are unlike the training data: they are marked, and not sampled."
    but = ", unfamiliar ones aside" if found["unfamiliar"] else ""
    if measured := found.get("measured"):
        scope = " A --sample holds no unfamiliar images, and says nothing of them." if found["unfamiliar"] else ""
        yield (
            f"Measured accuracy: {measured['accuracy']:.0%} ({100 * measured['confidence']:g}% interval "
            f"{measured['low']:.0%} to {measured['high']:.0%}) on {measured['labels']} labelled images, "
            f"each predicted without its label. Used: {measured['choice']}.{scope}"
        )
    elif (estimate := found["estimated_accuracy"]) is not None:
        doubt = " Do not trust it after a collapse." if found["collapsed"] else ""
        yield (
            f"Estimated accuracy: {estimate:.0%}, without labels{but}. For auto on whole test sites this was off by "
            f"{100 * MEAN_ERROR:.0f} points on average and by up to {100 * WORST_ERROR:.0f}.{doubt}"
        )
    if found["unfamiliar"] is None:
        yield "No estimate and no unfamiliar images: the run has no profile. extract_stats.py --overwrite adds one."
    if certificate := found.get("certificate"):
        yield _promise(certificate, marked)
