from specdec_core.validation import bad_value

__all__ = ["bad_value"]
