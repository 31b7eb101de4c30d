"""Why a caller is not let in. No message holds any part of a credential."""

from perdure.kernel import AgentError


class UnauthenticatedError(AgentError):
    """The call has no valid token."""


class BadCredentialError(UnauthenticatedError):
    """The credential may be a guess or a forgery, unlike one that has merely expired."""


class IssuerError(AgentError):
    """An issuer gave no usable answer. `status` is that of its response, if that was not 200."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status
