"""Describes tools to models: JSON Schemas from hints and docstrings, in each API's form."""

import re
import types
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Annotated, Any, Literal, NotRequired, TypeAlias, get_args

import pydantic
import typing_extensions
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit

from agentguard.agent import dialects
from agentguard.arguments.hints import CONFIG, hint_check
from agentguard.arguments.rewrites import digestible
from agentguard.errors import ConfigurationError

Form: TypeAlias = Literal["openai", "openai-responses", "anthropic", "gemini", "mcp"]
FORMS = get_args(Form)


def api_name(name: str) -> str:
    """Return the name in the only characters, and the length, that the model APIs accept."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def in_form(
    form: Form, name: str, description: str, schema: dict[str, Any], strict: bool = False
) -> dict[str, Any]:
    """Return a tool's definition. It is strict only if strict mode can describe the tool."""
    about = {"name": name, "description": description} if description else {"name": name}
    if form == "mcp":
        return {**about, "inputSchema": schema}
    schema = dialects.portable(schema)
    if form == "gemini":
        about["name"] = name if re.match("[A-Za-z_]", name) else f"_{name}"[:64]
        has_any = schema.get("properties")  # It refuses an object without them.
        return {**about, "parameters": dialects.for_gemini(schema)} if has_any else about
    closed = dialects.strict(schema, for_openai=form != "anthropic") if strict else None
    flag = {"strict": True} if closed else {}
    if form == "anthropic":
        return {**about, "input_schema": closed or schema, **flag}
    function = {**about, "parameters": closed or schema, **flag}
    if form == "openai":
        return {"type": "function", "function": function}
    return {"type": "function", "strict": False, **function}  # It is strict unless told otherwise.


def read_docstring(tool_name: str, docstring: str | None) -> tuple[str, dict[str, str]]:
    """Return what a docstring says of the tool, and of each parameter."""
    if not docstring or "\n" not in docstring.strip():
        return (docstring or "").strip(), {}
    try:
        import docstring_parser
    except ImportError:
        raise ConfigurationError(
            f"describing '{tool_name}' from its docstring needs: pip install docstring-parser"
        ) from None
    parsed = docstring_parser.parse(docstring)
    parameters = {item.arg_name: item.description for item in parsed.params if item.description}
    return (parsed.description or "").strip(), parameters


def schema_of_parameters(
    tool_name: str,
    parameters: Sequence[Parameter],
    hints: Mapping[str, Any],
    descriptions: Mapping[str, str],
) -> dict[str, Any]:
    """Return the schema of an object with these members, without those that JSON cannot spell.

    Raises:
        ConfigurationError: A parameter that JSON cannot spell has no default.
    """
    fields = {p.name: _field(p, hints.get(p.name, Any)) for p in parameters}
    schema = schema_of(typing_extensions.TypedDict("Arguments", fields))  # type: ignore[operator]
    del schema["title"]
    properties = schema.setdefault("properties", {})
    for parameter in parameters:
        if parameter.name in properties and parameter.name in descriptions:
            properties[parameter.name].setdefault("description", descriptions[parameter.name])
        elif parameter.name not in properties and is_required(parameter):
            raise ConfigurationError(
                f"a model cannot write parameter '{parameter.name}' of '{tool_name}' as JSON; "
                "change its hint, or bind it with functools.partial"
            )
    return schema


def schema_of(hint: Any) -> dict[str, Any]:
    """Return the JSON Schema of a hint."""
    # In a list, because pydantic takes no config for a hint that is itself a model.
    wrapped: Any = types.GenericAlias(list, (digestible(hint),))
    outer = pydantic.TypeAdapter(wrapped, config=CONFIG).json_schema(schema_generator=_Generator)
    schema: dict[str, Any] = outer["items"]
    definitions = outer.get("$defs", {})
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        is_recursive = f"'{reference}'" in repr(definitions)
        schema |= definitions[name] if is_recursive else definitions.pop(name)
    return schema | {"$defs": definitions} if definitions else schema


def is_required(parameter: Parameter) -> bool:
    default = parameter.default
    return default.is_required() if isinstance(default, FieldInfo) else default is Parameter.empty


def _field(parameter: Parameter, hint: Any) -> Any:
    hint = Any if hint_check(hint) is None else digestible(hint)
    default = parameter.default
    if default is not Parameter.empty:
        field = default if isinstance(default, FieldInfo) else pydantic.Field(default)
        hint = Annotated[hint, field]
    # An alias would show the model a name that the function does not take.
    hint = Annotated[hint, pydantic.Field(validation_alias=parameter.name)]
    return hint if is_required(parameter) else NotRequired[hint]


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title repeats the name, and is paid for in every request.

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        raise PydanticOmit
