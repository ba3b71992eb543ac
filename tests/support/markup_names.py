"""A small demo data set whose most frequent names look like HTML and TeX."""

from dataclasses import replace

import workbench as wb
from workbench.data.synthetic.demo import generate_demo

HTML_CLASS, TEX_CLASS, HTML_PREDICATE, TEX_PREDICATE = "<b>x</b>", "$x$", "<i>on</i>", "$y$"
NAME_REPLACEMENTS = {
    "person": HTML_CLASS,
    "table": TEX_CLASS,
    "on": HTML_PREDICATE,
    "near": TEX_PREDICATE,
}


def build_markup_dataset():
    demo = generate_demo(train_count=200, test_count=30)
    names = demo.vocabulary.classes[1:], demo.vocabulary.predicates[1:]
    classes, predicates = ([NAME_REPLACEMENTS.get(name, name) for name in kind] for kind in names)
    return replace(demo, vocabulary=wb.Vocabulary.from_names(classes, predicates), truth=None)


def train_markup_run(directory):
    widths = dict.fromkeys(("feature_width", "hidden_width", "pair_width"), 32)
    return wb.train(
        build_markup_dataset(), directory, epochs=4, batch_size=8, word_vectors=None, **widths
    )


def find_markup_image(run):
    """Return the id of a test image whose annotation uses all four names."""
    vocabulary = run.vocabulary
    for image in run.split("test"):
        used_names = {vocabulary.classes[label] for label in image.triplets[:, :2].flat}
        used_names |= {vocabulary.predicates[predicate] for predicate in image.triplets[:, 2]}
        if used_names >= {*NAME_REPLACEMENTS.values()}:
            return image.ids[0]
    raise AssertionError("no image has all four names")
