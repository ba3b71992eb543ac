"""Decision rules, which turn `Evidence` into ranked `Predictions` without running the model.

TDE, TE and NIE are computed in `effects.py`.
"""
