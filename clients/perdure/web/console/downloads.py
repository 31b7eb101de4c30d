"""What a session's page links to that is not a page."""

from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from perdure.client import Client
from perdure.evals.errors import EvalError
from perdure.evals.replay.capture import capture_session, eval_file_name
from perdure.kernel import ImageBlock, MessageEvent, Steer, StoredEvent, ToolResult
from perdure.kernel.internal import IMAGE_TYPES
from perdure.web.forms import number
from perdure.web.text import as_json
from perdure.wire import event_to_json


async def whole_event(request: Request, client: Client) -> Response:
    return Response(as_json(event_to_json(await _event(request, client))), media_type="application/json")


async def image(request: Request, client: Client) -> Response:
    event, images = await _event(request, client), []
    if isinstance(event, MessageEvent | Steer):
        images = [block for block in event.message.content if isinstance(block, ImageBlock)]
    elif isinstance(event, ToolResult):
        images = list(event.images)
    index = number(request.path_params["index"], "The image")
    if index >= len(images) or images[index].media_type not in IMAGE_TYPES:
        raise HTTPException(404, "That event has no such image, or none of a kind that is safe to show.")
    return Response(images[index].data, media_type=images[index].media_type)


async def document(request: Request, client: Client) -> Response:
    event, index = await _event(request, client), number(request.path_params["index"], "The document")
    documents = event.message.documents if isinstance(event, MessageEvent | Steer) else []
    if index >= len(documents):
        raise HTTPException(404, "That event has no such document.")
    return _download(documents[index].name, documents[index].data)


async def file(request: Request, client: Client) -> Response:
    path = request.query_params.get("path", "")
    return _download(path.rpartition("/")[2], await client.read_file(request.path_params["session"], path))


async def patch(request: Request, client: Client) -> Response:
    session = request.path_params["session"]
    if not (data := await client.patch(session)):
        raise HTTPException(409, "The agent has changed no files, so there is no patch.")
    return _download(f"{session}.patch", data)


def _download(name: str, data: bytes) -> Response:
    """Whatever it holds, a browser saves it. As a page, it could act as whoever is signed in."""
    plain = "".join(char if char.isprintable() else "_" for char in name)
    disposition = f"attachment; filename*=UTF-8''{quote(plain, safe='')}"
    return Response(data, media_type="application/octet-stream", headers={"Content-Disposition": disposition})


async def _event(request: Request, client: Client) -> StoredEvent:
    return await client.event(request.path_params["session"], number(request.path_params["seq"], "The event"))


async def as_eval(request: Request, client: Client) -> Response:
    session = request.path_params["session"]
    try:
        source = await capture_session(client, session)
    except EvalError as error:
        raise HTTPException(409, str(error)) from None
    disposition = f'attachment; filename="{eval_file_name(session)}"'
    return Response(source, media_type="text/x-python", headers={"Content-Disposition": disposition})
