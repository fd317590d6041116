"""Walks the types of the official SDKs: typed dictionaries, pydantic models and botocore's shapes."""

from typing import Annotated, Literal, get_args, get_origin

import msgspec
from botocore.session import get_session
from typing_extensions import TypeAliasType, get_type_hints, is_typeddict

BEDROCK = get_session().get_service_model("bedrock-runtime")


def choices(annotation):
    """The types and literal values that are left once unions, lists and aliases are taken apart."""
    if isinstance(annotation, TypeAliasType):
        return choices(annotation.__value__)
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return list(inner)
    if origin:
        return [choice for each in (inner[:1] if origin is Annotated else inner) for choice in choices(each)]
    return [] if annotation is type(None) else [annotation]


def fields(kind):
    if hasattr(kind, "model_fields"):
        kind.model_rebuild()
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.name: field.type for field in msgspec.structs.fields(kind)}
    return get_type_hints(kind) if is_typeddict(kind) else {}


def words(annotation, *names):
    """The literal values of the field that `names` lead to."""
    found = choices(annotation)
    for name in names:
        found = [choice for kind in found for choice in choices(fields(kind).get(name, type(None)))]
    return {choice for choice in found if isinstance(choice, str)}


def carriers(annotation, marker):
    """For each `type` of block in a union, whether it has a place for the marker."""
    return {word: marker in fields(kind) for kind in choices(annotation) for word in words(kind, "type")}


def paths(annotation, depth=3):
    """The dotted path of each field, and of those inside it."""
    found = set()
    for kind in choices(annotation) if depth else ():
        for name, inner in fields(kind).items():
            found |= {name, *(f"{name}.{path}" for path in paths(inner, depth - 1))}
    return found
