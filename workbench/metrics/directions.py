"""Whether a higher or a lower value of a metric is better."""

LOWER_IS_BETTER = frozenset({"zero_recall", "ece", "predicate_rank", "med"})


def get_metric_sign(metric: str) -> int:
    """Return -1 if a lower value of `metric` is better, and otherwise 1."""
    return -1 if metric.lower() in LOWER_IS_BETTER else 1
