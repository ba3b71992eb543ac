"""Model inputs: the Batch type, image samplers and the data loader."""
