"""Relation models, which map object features to predicate logits, and their losses.

Start with `base.RelationModel`. `causal` has the factual and counterfactual branches behind TDE,
`contexts` has MOTIFS, VCTree, VTransE and the Transformer, `heads` has PE-Net and the plain
predictors, which `plain` runs, and `registry` builds a model by name.
"""
