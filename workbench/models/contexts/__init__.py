"""Context encoders of the causal model. `base.ContextEncoder` explains how to add one."""
