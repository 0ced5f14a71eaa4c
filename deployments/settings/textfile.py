from specdec_core.files import read_text

__all__ = ["read_text"]
