"""From the command line to one checked configuration, without importing a training library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from runlore.diagnose import explain
from runlore.errors import RunloreError
from runlore.train.settings.handover import handed_over
from runlore.train.settings.kinds import SCHEMAS
from runlore.train.settings.layers import Layer, merge, read_layer, setting_layer, with_absolute_paths
from runlore.train.settings.like import Say, layer_like, usable
from runlore.train.settings.presets import PRESETS
from runlore.train.settings.schema import CONFIG_VERSION, Config
from runlore.words import listing, shorten, suggestion

__all__ = ["Config", "Request", "Say", "resolve", "stored"]


@dataclass(frozen=True)
class Request:
    """The layers asked for, each over the one before."""

    kind: str
    preset: str | None = None
    config: Path | None = None
    like: str | None = None
    fix: bool = False
    model: str | None = None
    data: Sequence[str] = ()
    settings: Sequence[str] = ()
    # For world-action without a preset, gives the layer under all others: what suits the data and machine.
    suited: Callable[[Config], Layer] | None = None

    @property
    def is_bare(self) -> bool:
        return not (self.preset or self.config or self.like or self.model or self.data or self.settings)


def resolve(request: Request, say: Say) -> Config:
    schema = SCHEMAS[request.kind]
    fields = _section(schema, "recipe").model_fields
    if request.preset and request.kind not in PRESETS[request.preset]:
        raise RunloreError(f"--preset {request.preset} is for {listing(list(PRESETS[request.preset]))}")
    layers: list[Layer] = [PRESETS[request.preset][request.kind]] if request.preset else []
    if request.config:
        layers.append(_file_layer(request.config, request.kind, say))
    if request.like:
        report = explain(request.like)
        _check_objective(report.objective, request.kind, request.like)
        layers.append(layer_like(report, fields, say, fix=request.fix))
    elif request.fix:
        raise RunloreError("--fix applies the advice for a log, so it needs --like LOG")
    layers += [{"model": {"name": request.model}}] if request.model else []
    layers += [{"data": {"train": list(request.data)}}] if request.data else []
    layers = [{"kind": request.kind, "data": {}}, *layers, *map(setting_layer, request.settings)]
    merged = handed_over(reduce(merge, layers), say)
    if request.suited and request.kind == "world-action" and not request.preset:
        # Sizes that are given may fit only beside the suited ones, so they are checked afterwards.
        asked = {name: merged[name] for name in merged.keys() - {"model"}}
        merged = reduce(merge, layers, request.suited(_validated(schema, asked)))
    return _validated(schema, with_absolute_paths(_validated(schema, merged).model_dump()))


def stored(path: Path, kind: str) -> Config:
    """The configuration that an earlier launch wrote."""
    return _validated(SCHEMAS[kind], _file_layer(path, kind, lambda _: None))


def _file_layer(path: Path, kind: str, say: Say) -> Layer:
    layer = read_layer(path)
    if layer.get("schema_version", CONFIG_VERSION) != CONFIG_VERSION:
        raise RunloreError(
            f"{path} has schema_version {layer['schema_version']!r}; this runlore reads {CONFIG_VERSION}"
        )
    if layer.get("kind", kind) != kind:
        raise RunloreError(f"{path} is for `runlore train {layer['kind']}`, not {kind}")
    _check_objective(layer.pop("objective", SCHEMAS[kind].OBJECTIVE), kind, str(path))
    if isinstance(layer.get("recipe"), dict):
        layer["recipe"] = usable(layer["recipe"], _section(SCHEMAS[kind], "recipe").model_fields, say)
    return layer


def _check_objective(objective: str, kind: str, source: str) -> None:
    if objective != SCHEMAS[kind].OBJECTIVE:
        raise RunloreError(
            f"{source} is of a {objective} run, and `train {kind}` is {SCHEMAS[kind].OBJECTIVE}"
        )


def _validated(schema: type[Config], values: Layer) -> Config:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise RunloreError("; ".join(_problem(schema, problem) for problem in error.errors()[:3])) from None


def _problem(schema: type[BaseModel], problem: Any) -> str:
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        for name in problem["loc"][:-1]:
            schema = _section(schema, name)
        known = list(schema.model_fields)
        return (
            "there is no setting "
            f"{place}.{suggestion(str(problem['loc'][-1]), known) or f' It takes {listing(known, 40)}.'}"
        )
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "model_type":
        message = "should be a section of settings"
    value = "" if isinstance(problem["input"], dict) else f", not {shorten(repr(problem['input']), 40)}"
    return f"{place}: {message}{value}" if place else message


def _section(schema: type[BaseModel], name: str) -> type[BaseModel]:
    annotation: Any = schema.model_fields[name].annotation
    return next(part for part in (*get_args(annotation), annotation) if issubclass(part, BaseModel))  # type: ignore[no-any-return]
