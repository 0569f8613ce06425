"""Rewrites a JSON Schema by each provider's rules.

A rule that a provider does not take moves into the description. Calls are still checked against
the schema as it was written.
"""

import json
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from agentguard.arguments.shapes import Shape, json_type

Schema: TypeAlias = dict[str, Any]

_NOT_AT_THE_TOP = ("anyOf", "oneOf", "allOf", "enum", "const", "not", "$ref")
_NAMED_PARTS = ("properties", "$defs", "definitions")
_UNSAID = ("$schema", "$id", "$comment", "title", "additionalProperties", "discriminator")
_COMMON = ("type", "description", "properties", "required", "items", "enum", "anyOf")
_STRICT = (*_COMMON, "additionalProperties", "$ref", "$defs", "definitions", "const", "format")
_BOUNDS = ("minimum", "maximum", "minItems", "maxItems", "pattern")
_OPENAI = (*_STRICT, *_BOUNDS, "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_GEMINI = (*_COMMON, *_BOUNDS, "nullable", "format", "minLength", "maxLength")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_MAX_INLINED = 2000


class _NotStrict(Exception):
    """Strict mode has no way to say this."""


def portable(schema: Schema) -> Schema:
    """Return the schema as a plain object at the top, with `items` for every array."""
    if any(keyword in schema for keyword in _NOT_AT_THE_TOP):
        schema = _flattened(schema)
    return _each(schema, _with_items)


def strict(schema: Schema, *, for_openai: bool) -> Schema | None:
    """Return a portable schema for strict mode, or None if it holds a free map or any value."""

    def rewrite(node: Schema) -> Schema:
        node = _simplified(node)
        if "$ref" in node:
            return {"$ref": node["$ref"]}
        if not node.keys() & {"type", "anyOf"}:
            raise _NotStrict
        if "object" in _types(node):
            others = node.get("additionalProperties", not node.get("properties"))
            if others or others == {} or "patternProperties" in node:
                raise _NotStrict
            members, required = node.get("properties", {}), node.get("required", ())
            node = {**node, "properties": members, "additionalProperties": False}
            if for_openai:  # It wants every member sent, and null then stands for one left out.
                members = {n: m if n in required else _or_null(m) for n, m in members.items()}
                node |= {"properties": members, "required": list(members)}
        allowed = set(_OPENAI if for_openai else _STRICT)
        return _only(node, allowed if node.get("format") in _FORMATS else allowed - {"format"})

    inliner = _Inliner(schema)
    inlined = inliner.inlined(schema)
    if inliner.was_cut and not for_openai:  # Anthropic's takes no recursion.
        return None
    try:
        return _each(schema if inliner.was_cut else inlined, rewrite)
    except _NotStrict:
        return None


def for_gemini(schema: Schema) -> Schema:
    """Return a portable schema in the part of OpenAPI that Gemini's `parameters` take."""
    return _each(_Inliner(schema).inlined(schema), _as_openapi)


def _as_openapi(node: Schema) -> Schema:
    node = _simplified(node)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    options = node.pop("anyOf", None) or [{"type": kind} for kind in _types(node)]
    node.pop("type", None)
    others = [option for option in options if option.get("type") != "null"]
    if len(others) < len(options):
        node["nullable"] = True
    if not options:  # Any value may stand here, and repair reads JSON out of text.
        node["type"] = "string"
    node = (
        {**node, "anyOf": others} if len(others) > 1 else {**(others or options or [{}])[0], **node}
    )
    if "enum" in node:
        node["enum"] = [choice for choice in node["enum"] if choice is not None]
    if node.get("type") == "object" and not node.get("properties"):
        node = {"type": "string", "description": f"{node.get('description', '')} A JSON object."}
    if "required" in node:
        node["required"] = [name for name in node["required"] if name in node.get("properties", ())]
    allowed = set(_GEMINI)
    if node.get("type") != "string":
        allowed.remove("enum")
    return _only(node, allowed if node.get("format") == "date-time" else allowed - {"format"})


def _parts(node: Schema, rewrite: Callable[[Any], Any]) -> Schema:
    """Return a copy in which the schemas directly inside are rewritten."""
    copy = dict(node)
    for keyword, part in node.items():
        if keyword in _NAMED_PARTS:
            copy[keyword] = {name: rewrite(member) for name, member in part.items()}
        elif keyword in ("anyOf", "oneOf", "allOf", "prefixItems", "items"):
            copy[keyword] = list(map(rewrite, part)) if isinstance(part, list) else rewrite(part)
        elif keyword == "additionalProperties" and isinstance(part, dict):
            copy[keyword] = rewrite(part)
    return copy


def _each(node: Any, rewrite: Callable[[Schema], Schema]) -> Schema:
    """Rewrite every schema in this one, from the inside out."""
    node = node if isinstance(node, dict) else {} if node else {"not": {}}
    if len(node.get("allOf", ())) and rewrite is not _with_items:
        node = (
            _flattened(node)
            if len(node["allOf"]) > 1
            else _without(node, "allOf") | node["allOf"][0]
        )
    return rewrite(_parts(node, lambda part: _each(part, rewrite)))


def _flattened(schema: Schema) -> Schema:
    """Return one object with the members of all the alternatives."""
    options = Shape.of(schema).options
    members: dict[str, list[Any]] = {}
    for option in options:
        for name, member in option.get("properties", {}).items():
            if member not in members.setdefault(name, []):
                members[name].append(member)
    needs = [list(dict.fromkeys(option.get("required", ()))) for option in options]
    flat = _without(schema, *_NOT_AT_THE_TOP)
    if not members and (types := options[0].get("type", "object")) != "object":
        return {**options[0], "type": types}
    flat["type"] = "object"
    flat["properties"] = {n: m[0] if len(m) == 1 else {"anyOf": m} for n, m in members.items()}
    flat["required"] = [name for name in needs[0] if all(name in need for need in needs)]
    if all(need != flat["required"] for need in needs):
        choice = ", or ".join(" and ".join(need) for need in needs)
        flat["description"] = f"{flat.get('description', '')} Give {choice}.".strip()
    return flat


def _with_items(node: Schema) -> Schema:
    if isinstance(node.get("items"), list):  # The older drafts' spelling of a tuple.
        node["prefixItems"] = node.pop("items")
    if "array" in _types(node) and "items" not in node:
        kinds = list({json.dumps(item): item for item in node.get("prefixItems", ())}.values())
        node["items"] = {"anyOf": kinds} if len(kinds) > 1 else kinds[0] if kinds else {}
    return node


def _simplified(node: Schema) -> Schema:
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    choices = [node["const"]] if "const" in node else node.get("enum", ())
    if "type" not in node and (choices or "properties" in node):
        kinds = list(dict.fromkeys(map(json_type, choices))) or ["object"]
        node["type"] = kinds[0] if len(kinds) == 1 else kinds
    return node


def _or_null(node: Schema) -> Schema:
    if any("null" in _types(option) for option in node.get("anyOf", [node])):
        return node
    about = {"description": node.pop("description")} if "description" in node else {}
    return {"anyOf": [*node.get("anyOf", [node]), {"type": "null"}], **about}


def _types(node: Schema) -> list[str]:
    declared = node.get("type", [])
    return [declared] if isinstance(declared, str) else declared


def _without(node: Schema, *keywords: str) -> Schema:
    return {keyword: part for keyword, part in node.items() if keyword not in keywords}


def _only(node: Schema, allowed: Collection[str]) -> Schema:
    kept = {keyword: part for keyword, part in node.items() if keyword in allowed}
    if moved := _without(node, *allowed, *_UNSAID):
        rules = json.dumps(moved, ensure_ascii=False, default=str)
        kept["description"] = f"{kept.get('description', '')} {rules}"
    return kept | {"description": kept["description"].strip()} if "description" in kept else kept


class _Inliner:
    """Puts each reference's target in its place. Recursion ends in a free object."""

    def __init__(self, root: Schema) -> None:
        self._root = Shape.of(root)
        self._left = _MAX_INLINED
        self.was_cut = False

    def inlined(self, node: Any, around: tuple[str, ...] = ()) -> Any:
        if not isinstance(node, dict):
            return node
        node = _without(node, "$defs", "definitions")
        if (reference := node.get("$ref")) is None:
            return _parts(node, lambda part: self.inlined(part, around))
        self._left -= 1
        if reference in around or self._left < 0:
            self.was_cut = True
            return {"type": "object"}
        target = self._root.follow(node)
        merged = (target if isinstance(target, dict) else {}) | _without(node, "$ref")
        return self.inlined(merged, (*around, reference))
