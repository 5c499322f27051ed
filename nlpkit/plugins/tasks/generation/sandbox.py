"""Render a chat template, which is a stranger's program, in Jinja's sandbox and on a budget.

The sandbox keeps a template from running code. The budget keeps it from hanging or filling the
memory: every value that it makes, and every turn of a loop, is paid for by its size.
"""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from datetime import datetime
from functools import cache, wraps
from typing import Any, ClassVar

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from nlpkit.core.errors import NlpkitError

_LEAST_BUDGET, _COST_OF_A_VALUE, _SECONDS, _LONGEST_SOURCE = 2_000_000, 8, 2.0, 200_000
# One call of these can make as much, or take as long, as the product of its arguments' sizes.
_MULTIPLYING = {
    "replace",
    "join",
    "indent",
    "tojson",
    "format",
    "strip",
    "lstrip",
    "rstrip",
    "trim",
}
_FILTERS = _MULTIPLYING | {
    *("abs", "capitalize", "count", "d", "default", "dictsort", "e", "escape", "first", "float"),
    *("int", "items", "last", "length", "list", "lower", "map", "max", "min", "reject", "safe"),
    *("rejectattr", "reverse", "select", "selectattr", "sort", "string", "title", "unique"),
    *("upper", "wordcount"),
}
_METHODS = _MULTIPLYING | {
    *("capitalize", "count", "endswith", "find", "index", "lower", "partition", "removeprefix"),
    *("removesuffix", "rfind", "rpartition", "rsplit", "split", "splitlines", "startswith"),
    *("title", "upper", "isalpha", "isdigit", "isspace"),
}
_FIELD_WIDTH = re.compile(r"%[^%sdr]|\{[^}]*:")
_OVERSPENT = "it takes too much time or memory"


class _Budget:
    def __init__(self, variables: dict[str, Any]) -> None:
        self.left, self._deadline = math.inf, math.inf
        # A template may copy the conversation once for each message.
        copies = 50 + 4 * len(variables["messages"])
        self.left = _LEAST_BUDGET + copies * self.size(variables)
        self._deadline = time.thread_time() + _SECONDS

    def size(self, value: Any) -> int:
        """About how long the value is as text. A list may hold the same list many times."""
        total, pending = 0, [value]
        while pending and total <= self.left:
            value, total = pending.pop(), total + _COST_OF_A_VALUE
            if isinstance(value, str):
                total += len(value)
            elif isinstance(value, int):
                total += value.bit_length()
            elif isinstance(value, Namespace):
                pending.append(value._Namespace__attrs)
            elif isinstance(value, Mapping):
                pending += value.items()
            elif isinstance(value, list | tuple | range | MappingView):
                pending += value  # type: ignore[arg-type]
            self.require(0)
        return total

    def require(self, cost: float) -> None:
        if cost > self.left or time.thread_time() > self._deadline:
            raise SecurityError(_OVERSPENT)


_budget: ContextVar[_Budget] = ContextVar("budget")


def _paid(value: Any) -> Any:
    budget = _budget.get()
    budget.require(cost := budget.size(value))
    budget.left -= cost
    return value


def _paid_turns(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _paid(None)
        yield item


def _afford(name: str, arguments: list[Any]) -> None:
    """Refuse a call that could outgrow the budget before it returns."""
    budget = _budget.get()
    texts = (own for own in arguments if isinstance(own, str))
    if name in ("format", "%") and _FIELD_WIDTH.search(next(texts, "")):
        raise SecurityError("it formats a field to a width")
    sizes = [abs(own) if isinstance(own, int) else budget.size(own) for own in arguments]
    if name in ("replace", "join", "tojson", "indent", "*") or sum(s > 100 for s in sizes) > 1:
        budget.require(math.prod(sorted(sizes)[-2:]))


def _bounded(name: str, function: Callable[..., Any], *owner: Any) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if name in _MULTIPLYING:
            arguments = tuple(list(a) if isinstance(a, Iterator) else a for a in arguments)
            _afford(name, [*owner, *arguments, *named.values()])
        return _paid(function(*arguments, **named))

    return call


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("_paid_turns", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [self._through("_paid", part) for part in node.nodes]
        elif (
            isinstance(node, nodes.Concat | nodes.List | nodes.Dict)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return self._through("_paid", node)
        return node

    def _through(self, name: str, node: nodes.Node) -> nodes.Expr:
        if isinstance(node, nodes.TemplateData):
            node = nodes.Const(node.data, lineno=node.lineno)
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """transformers' {% generation %} marks the assistant's text, and adds none."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "%", "**"))

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        own = self.filters | {"tojson": _to_json}
        self.filters = {name: _bounded(name, own[name]) for name in _FILTERS & own.keys()}
        self.filters |= {"_paid": _paid, "_paid_turns": _paid_turns}
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _refuse, "strftime_now": _now}

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        # The sandbox wraps str.format.
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(owner, str | int | float):
            if function.__name__ not in _METHODS:
                raise SecurityError(f"it calls {function.__name__}()")
            function = _bounded(function.__name__, function, owner)
        return _paid(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            raise SecurityError("it computes a power")
        if operator != "+" and not (isinstance(left, int) and isinstance(right, int)):
            _afford(operator, [left, right])
        return _paid(super().call_binop(context, operator, left, right))


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **more: Any) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


def _refuse(message: str) -> None:
    raise NlpkitError(f"The model's chat template refuses the conversation: {message!s:.300}")


def _now(form: str) -> str:
    return datetime.now().strftime(form[:100])


@cache
def _compiled(source: str) -> Template:
    if len(source) > _LONGEST_SOURCE:
        raise SecurityError(f"it has over {_LONGEST_SOURCE:,} characters")
    sandbox = _Sandbox()
    return sandbox.from_string(_Metering().visit(sandbox.parse(source)).set_environment(sandbox))


def render(source: str, variables: dict[str, Any]) -> str:
    try:
        # Compiling computes a template's constants, so it too is on a budget.
        _budget.set(_Budget(variables))
        template = _compiled(source)
        _budget.set(_Budget(variables))
        return template.render(variables)
    except NlpkitError:
        raise
    except Exception as error:  # A template can cause any error that Python has.
        reason = error if isinstance(error, TemplateError) else repr(error)
        raise NlpkitError(f"The model's chat template can't be used: {reason!s:.300}") from error
