"""An AG-UI 1.0 endpoint: a client of the gRPC API that keeps nothing between requests."""

from perdure.web.agui.endpoint import routes as routes
