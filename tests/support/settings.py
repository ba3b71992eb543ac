"""Settings of models that train in seconds."""

TINY_SETTINGS = {
    "epochs": 2,
    "batch_size": 8,
    "feature_width": 32,
    "hidden_width": 32,
    "pair_width": 32,
}
OFFLINE_OPTIONS = [
    f"--set={key}={value}"
    for key, value in (TINY_SETTINGS | {"backbone": "pixels", "word_vectors": None}).items()
]
SMALL_DETECTOR_SETTINGS = {
    "epochs": 2,
    "short_side": 96,
    "pyramid_width": 8,
    "head_width": 16,
    "proposals": 20,
}
