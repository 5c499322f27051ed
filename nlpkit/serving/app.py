"""The application: its routes, its page, and how it reports mistakes."""

from collections.abc import Mapping
from importlib import metadata, resources
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from nlpkit.core.errors import NlpkitError
from nlpkit.serving.batcher import Batcher
from nlpkit.serving.completions import Completions
from nlpkit.serving.guard import PAGE_FILES, Guard, Refusal, problem
from nlpkit.serving.routes import PredictResponse, Routes
from nlpkit.serving.searches import Searches
from nlpkit.serving.service import Served, ServerSettings

_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'"
)
_TEXTS = "a text or a list of texts"
_SHAPES = {"/predict": f"{_TEXTS} or rows, where a row is a list of values or an object"}


def create_app(
    served: Mapping[str, Served], batcher: Batcher, limits: ServerSettings, api_key: str | None
) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from outside.
    app = FastAPI(title="nlpkit", version=metadata.version("nlpkit"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, api_key=api_key, most_bytes=limits.max_body)
    routes, files = Routes(served, batcher, limits), resources.files(__package__) / "page"
    completions = Completions(served, batcher, limits)
    app.post("/predict", response_model=PredictResponse, response_model_exclude_unset=True)(
        routes.predict
    )
    searches = Searches(served, batcher, limits)
    app.post("/search", response_model_exclude_unset=True)(searches.search)
    app.post("/index")(searches.index)
    app.post("/unindex")(searches.unindex)
    app.post("/duplicates")(searches.duplicates)
    app.post("/v1/embeddings")(routes.embeddings)
    app.post("/v1/chat/completions")(completions.chat_completions)
    app.post("/v1/completions")(completions.completions)
    app.get("/v1/models")(routes.models)
    app.get("/health")(routes.health)

    async def page(request: Request) -> Response:
        name, media_type = PAGE_FILES[request.scope["path"]]
        headers = {"Content-Security-Policy": _PAGE_POLICY, "Cache-Control": "no-cache"}
        return Response((files / name).read_bytes(), headers=headers, media_type=media_type)

    for path in PAGE_FILES:
        app.get(path, include_in_schema=False)(page)

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        message = error.detail
        if isinstance(error, Refusal):
            return problem(error.status_code, message, error.param, error.code)
        if isinstance(error.__cause__, UnicodeDecodeError):
            message = "The body is not UTF-8."
        elif error.status_code == 405 or "route" not in request.scope:
            known = app.openapi()["paths"].items()
            listed = ", ".join(f"{verb.upper()} {path}" for path, own in known for verb in own)
            message = f"There is no such route. There are: {listed}."
        return problem(error.status_code, message)

    @app.exception_handler(NlpkitError)
    async def mistaken(_: Request, error: NlpkitError) -> Response:
        return problem(400, str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        path, errors = request.scope["path"], error.errors()
        faults = list(dict.fromkeys(_fault(own, _SHAPES.get(path, _TEXTS)) for own in errors))
        param = next((own for own in errors[0]["loc"][1:2] if isinstance(own, str)), None)
        return problem(400 if path.endswith("/completions") else 422, " ".join(faults[:3]), param)

    return app


def _fault(error: dict[str, Any], shape: str) -> str:
    place = error["loc"][1:]
    if error["type"] == "json_invalid":
        return f"The body is not JSON: {error['ctx']['error']} (character {place[0] + 1})."
    if place[1:] and str(place[1]).startswith(("str", "list[")):
        # pydantic has a complaint for each type that the field could have been.
        return f'"{place[0]}" must be {shape}.'
    name, message = ".".join(map(str, place)), error["msg"].removeprefix("Value error, ")
    return f'"{name}": {message}.' if place else "The body must be a JSON object."
