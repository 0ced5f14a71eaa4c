"""The arithmetic of a model. A back end is built from a `ModelSpec` and its `Weights`."""
