"""Any RPC, called by its descriptor, with no client library in between."""

import importlib
import pkgutil
from dataclasses import dataclass

import grpc
from google.protobuf.message_factory import GetMessageClass

import perdure.v1
from perdure.v1 import runs_pb2

METHODS = {
    method.name: method
    for module in pkgutil.iter_modules(perdure.v1.__path__)
    if module.name.endswith("_pb2")
    for service in importlib.import_module(f"perdure.v1.{module.name}").DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


@dataclass
class Outcome:
    """A call's status, and its first response."""

    code: str
    text: str


def request_type(name):
    """For `Converse`, that of the message with which it opens."""
    return runs_pb2.Attach if name == "Converse" else GetMessageClass(METHODS[name].input_type)


def request_for(name, /, **values):
    """A request with those of `values` that it has fields for."""
    kind = request_type(name)
    return kind(
        **{field: value for field, value in values.items() if field in kind.DESCRIPTOR.fields_by_name}
    )


async def call(channel, name, request, token, metadata=()):
    method = METHODS[name]
    request = runs_pb2.ConverseRequest(attach=request) if name == "Converse" else request
    stream = channel.unary_stream(  # On the wire, every kind of call can be made this way.
        f"/{method.containing_service.full_name}/{name}",
        type(request).SerializeToString,
        GetMessageClass(method.output_type).FromString,
    )(request, metadata=[("authorization", f"Bearer {token}"), *metadata] if token else [])
    try:
        return Outcome("OK", str(await stream.read()))
    except grpc.aio.AioRpcError as error:
        return Outcome(error.code().name, error.details())
    finally:
        stream.cancel()
