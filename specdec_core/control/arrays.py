"""Annotations that let pydantic store numpy arrays as JSON lists."""

from typing import Annotated, Any

import numpy as np
from pydantic import FiniteFloat, GetPydanticSchema
from pydantic_core import core_schema


def _stored_as(lists: Any) -> GetPydanticSchema:
    serializer = core_schema.plain_serializer_function_ser_schema(np.ndarray.tolist)
    return GetPydanticSchema(
        lambda _, handler: core_schema.no_info_after_validator_function(
            np.array, handler.generate_schema(lists), serialization=serializer
        )
    )


Vector = Annotated[np.ndarray, _stored_as(list[FiniteFloat])]
Matrix = Annotated[np.ndarray, _stored_as(list[list[FiniteFloat]])]
