"""The issuers of the config as it now is."""

from collections.abc import Mapping

from perdure.kernel import RefusedError
from perdure.server.config.auth_table import AuthConfig
from perdure.server.identity.code_flow import CodeFlow
from perdure.server.identity.issuer import Issuer


class Issuers:
    def __init__(self, tables: Mapping[str, AuthConfig]) -> None:
        self.by_name: dict[str, Issuer] = {}
        self.flows: dict[str, CodeFlow] = {}
        self.configure(tables)

    def configure(self, tables: Mapping[str, AuthConfig]) -> None:
        """A table that has not changed keeps its `Issuer`, and one whose keys have not keeps those."""
        self.by_name = {name: self._issuer(name, table) for name, table in tables.items()}
        self.flows = {
            name: CodeFlow(issuer, issuer.table.client_id)
            for name, issuer in self.by_name.items()
            if issuer.table.client_id
        }

    def flow(self, name: str) -> CodeFlow:
        if name not in self.flows:
            raise RefusedError("not_found", f"there is no issuer named {name!r:.100} to sign in through")
        return self.flows[name]

    def _issuer(self, name: str, table: AuthConfig) -> Issuer:
        old = self.by_name.get(name)
        if old and old.table == table:
            return old
        new = Issuer(name, table)
        if old and _source(old.table) == _source(table):
            new.keys, new.metadata = old.keys, old.metadata
        return new


def _source(table: AuthConfig) -> object:
    return table.issuer, table.jwks_url, table.algorithms
