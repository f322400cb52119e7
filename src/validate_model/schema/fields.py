"""Field types shared by the config models. Each union fails with one readable message."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, GetJsonSchemaHandler, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError
from pydantic_core.core_schema import ValidatorFunctionWrapHandler


class OpenModel(BaseModel):
    """A base model that keeps unknown keys and converts no types, like the runtimes."""

    model_config = ConfigDict(
        extra="allow",
        frozen=True,
        strict=True,
        defer_build=True,
        protected_namespaces=(),
        ser_json_inf_nan="constants",
    )


class AnyOf:
    """Makes a union's JSON Schema an ``anyOf``, since its open fallback overlaps the others."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": handler(schema)["oneOf"]}


def expects(description: str, *takes: type) -> WrapValidator:
    """Make a validator that fails with one readable ``description`` of the right type.

    ``takes`` are the types that a value in quotes, or written as 8.0, may stand for.
    """

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("expected", description, {"takes": takes}) from None

    return WrapValidator(check)


Integer = Annotated[int | None, expects("an integer", int)]
Number = Annotated[int | float | None, expects("a number", int, float)]
Flag = Annotated[bool | None, expects("true or false", bool)]
Text = Annotated[str | None, expects("a string")]
Texts = Annotated[list[str] | None, expects("a list of strings")]
Numbers = Annotated[
    int | float | list[int | float] | None, expects("a number or a list of them", int, float)
]
Integers = Annotated[int | list[int] | None, expects("an integer or a list of them", int, list)]
# A size is one integer, a list with one per layer, or nested lists and objects with one per stage
# or component.
Size = Annotated[
    int | list[int | list[int] | None] | dict[str, int] | None,
    expects("an integer or a list of them", int, list),
]
