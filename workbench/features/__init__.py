"""Feature extractors, which map a batch to object, union and geometry features.

Start with `base.FeatureExtractor`. `registry` builds one for each value of the `features` setting.
"""
