"""The definitions of the metrics, methods and models that tables and prose name."""

import re
from collections.abc import Collection
from typing import NamedTuple

from workbench.views import markup
from workbench.views.markup import Html

DEFINITIONS_CLASS = "wb-definitions"


class Term(NamedTuple):
    """A `name`, its `definition`, and the regular expression of its uses if not `name` itself."""

    name: str
    definition: str
    pattern: str = ""

    def occurs_in(self, text: str) -> bool:
        """Return whether `text` uses the term as a whole word."""
        pattern = self.pattern or re.escape(self.name)
        return bool(re.search(rf"(?<![\w@])(?<!user\.)(?:{pattern})(?![\w@]|-(?:Tr|Net)\b)", text))


def _define_recall(family: str, definition: str) -> Term:
    return Term(f"{family}@K", definition, rf"{family}@(?:\d+|K)")


TERMS = [
    # Tasks and protocols
    Term(
        "PredCls",
        "The task of predicting relations between given boxes with given labels.",
        "PredCls|predcls",
    ),
    Term("SGCls", "The task of predicting labels and relations for given boxes.", "SGCls|sgcls"),
    Term("SGDet", "The task of predicting boxes, labels and relations.", "SGDet|sgdet"),
    Term("release protocol", "The evaluation rules of the code that Tang et al. released."),
    Term("vrd protocol", "The evaluation rules of Lu et al., which pool recall over the split."),
    Term("relation NMS", "Suppression of a triplet whose boxes and labels repeat a better one's."),
    # Metrics
    _define_recall(
        "R",
        "Recall: the percentage of an image's true relations among its top K predictions, with "
        "one predicate per pair, averaged over images. In retrieval: the percentage of queries "
        "whose image is among the top K.",
    ),
    _define_recall("mR", "Mean recall: the recall of each predicate, averaged over predicates."),
    _define_recall("F", "The harmonic mean of R@K and mR@K."),
    _define_recall("zR", "Zero-shot recall: R@K of the triplets that never occur in training."),
    Term(
        "ngR@K, ngmR@K, ngzR@K",
        "The same recalls, with any number of predicates per pair.",
        r"ng[mz]?R@\d+",
    ),
    _define_recall("A", "Recall when only the annotated pairs are ranked."),
    _define_recall("pair_R", "Recall of the true pairs, whatever the predicted predicate."),
    Term(
        "head_mR@K, body_mR@K, tail_mR@K",
        "Mean recall of the predicates that are frequent, less frequent and rare in training.",
        r"(?:head|body|tail)_mR@\d+",
    ),
    Term("mPCR", "Each predicate's recall in the top 100, pooled over the split, then averaged."),
    Term(
        "precision",
        "The percentage of each image's top 100 predictions that match a true relation. A correct "
        "but unannotated prediction counts as wrong.",
        r"(?<![Aa]verage )precision",
    ),
    Term("F1", "The harmonic mean of precision and R@100."),
    Term("zero_recall", "The percentage of predicates with a recall of 0. Lower is better."),
    Term(
        "eCE",
        "Expected calibration error: the mean gap between the scores of predictions and their "
        "accuracy, in points. Lower is better.",
    ),
    Term("mAP", "The COCO mean average precision of detected boxes, at an IoU of 0.5."),
    Term("predicate_rank", "The mean rank of a true pair's predicate, from 0. Lower is better."),
    Term("detector_recall", "The percentage of true boxes that a detection matches."),
    Term(
        "wmAP_rel, wmAP_phr",
        "Average precision of triplets, weighted by predicate frequency, where both boxes (rel) "
        "or their union (phr) must match.",
        "wmAP_(?:rel|phr)",
    ),
    Term("score_wtd", "The Open Images score: 0.2 R@50 + 0.4 wmAP_rel + 0.4 wmAP_phr."),
    Term(
        "retrieval_mAP",
        "The mean average precision of the images that a (subject, predicate, object) query "
        "retrieves, over the annotated triplets whose two classes have several predicates.",
    ),
    Term(
        "role_mAP", "V-COCO's mean over verbs of the average precision of person and object boxes."
    ),
    Term(
        "interaction_mAP",
        "The mean average precision over the pairs of a verb and an object class.",
    ),
    Term("Med", "The median rank of a query's image. Lower is better."),
    # Models
    Term(
        "FREQ",
        "A model that predicts from how often each predicate joins two classes in training.",
        "FREQ|freq",
    ),
    Term(
        "MOTIFS",
        "A model that encodes the context of each object with LSTMs (Zellers et al. 2018).",
        "MOTIFS|motifs",
    ),
    Term(
        "VCTree",
        "A model that encodes context along a learned tree of the objects (Tang et al. 2019).",
        "VCTree|vctree",
    ),
    Term(
        "VTransE",
        "A model that encodes each object alone, without context (Zhang et al. 2017).",
        "VTransE|vtranse",
    ),
    Term(
        "Transformer",
        "A model that encodes context with self-attention.",
        "Transformer|transformer",
    ),
    Term(
        "PE-Net",
        "A model that matches each pair with a prototype of each predicate (Zheng et al. 2023).",
        "PE-Net|penet",
    ),
    Term(
        "Pair MLP",
        "A multilayer perceptron on each pair's own features, without context.",
        "Pair MLP|pair_mlp",
    ),
    Term(
        "IMP+",
        "A model that passes messages between objects and pairs (Xu et al. 2017).",
        r"IMP\+?|imp",
    ),
    Term(
        "KERN",
        "A model that passes messages along co-occurrence statistics (Chen et al. 2019).",
        "KERN|kern",
    ),
    Term(
        "Pixels2Graphs",
        "A model that predicts the graph from pixels in one stage (Newell & Deng 2017).",
        "Pixels2Graphs|px2graph",
    ),
    Term(
        "SUM, GATE",
        "How a model fuses its object, union-region and label branches: by a sum, or by gating "
        "the first.",
        "SUM|GATE",
    ),
    Term(
        "no fusion",
        "A context encoder with one classifier instead of the three branches, and so without "
        "effects.",
    ),
    # Methods
    Term(
        "baseline",
        "A model trained with cross-entropy, whose scores are used as they are, with no debiasing.",
        "[Bb]aseline",
    ),
    Term(
        "TDE",
        "Total direct effect: the logits minus those with the object features replaced by their "
        "mean and the labels kept.",
    ),
    Term(
        "TE",
        "Total effect: the logits minus those with the object features and the labels replaced.",
    ),
    Term("NIE", "Natural indirect effect: TE minus TDE, which is the labels' contribution."),
    Term("TIE", "Total indirect effect: the logits minus those with only the labels replaced."),
    Term("NDE", "Natural direct effect: TE minus TIE, which is the features' contribution."),
    Term("X2Y", "Prediction from the object branch alone."),
    Term("X2Y-Tr", "Training and prediction with the object branch alone."),
    Term("Focal", "Training with the focal loss, which reduces the weight of easy examples."),
    Term("Reweight", "Training with a loss weight that is higher for rarer predicates."),
    Term(
        "Class-Balanced",
        "Training with each predicate weighted by its inverse effective number of examples.",
    ),
    Term("Rwt", "Training with each predicate weighted by the median count divided by its own."),
    Term("Resample", "Training that draws images with rare predicates more often."),
    Term(
        "IETrans",
        "Training on data in which a first model has moved labels to finer predicates and "
        "labelled missing relations (Zhang et al. 2022).",
    ),
    Term(
        "Balanced",
        "Training with the settings of the workbench's preset “balanced”.",
        r"(?<!-)Balanced",
    ),
    Term("BCE", "Training with a sigmoid and a binary cross-entropy for each predicate."),
    Term(
        "CSL",
        "Cost-sensitive loss: BCE with a higher cost for mistaking a rare predicate for a "
        "frequent one.",
    ),
    Term(
        "NRF",
        "No-relation filtering: a pair is dropped if its background score is at least a threshold "
        "θ, which is 0.5 unless it follows in parentheses.",
    ),
    Term(
        "LA",
        "Logit adjustment: each predicate's odds are divided by its training frequency to the "
        "power τ in parentheses.",
    ),
    Term("knee", "The multiple of the mean frequency above which logit adjustment levels off."),
    Term("smoothing", "The number that logit adjustment adds to each predicate's training count."),
    Term("FG", "Pairs are ranked by their probability of having any relation."),
    Term("tuned", "With the decision that has the best F@100 on validation data."),
    Term("objects only", "A retrieval control: the baseline's graphs without their relations."),
]


def find_terms(text: str, defined_terms: Collection[Term] = ()) -> list[Term]:
    """List the terms that plain `text` uses, except `defined_terms`."""
    return [term for term in TERMS if term not in defined_terms and term.occurs_in(text)]


def render_definitions(terms: Collection[Term]) -> Html:
    """Render a list of definitions, or "" for none."""
    items = "".join(
        f"<div>{markup.render_bold(term.name)} {markup.escape_text(term.definition)}</div>"
        for term in terms
    )
    return Html(f'<div class="definitions">{items}</div>' if terms else "")


def render_collapsed_definitions(text: str) -> Html:
    """Render the definitions of the terms in `text`, for a notebook to show on a click."""
    definitions = markup.render_note(render_definitions(find_terms(text)))
    summary = '<summary style="font-size:11px">Definitions</summary>'
    return Html(f'<details class="{DEFINITIONS_CLASS}">{summary}{definitions}</details>')
