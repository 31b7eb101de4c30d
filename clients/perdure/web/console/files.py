"""The page of a session's files."""

from perdure.web.console.live import LivePage

_ROWS_MAX = 2_000


class FilesPage(LivePage):
    template = "console/files.html"

    async def load(self) -> None:
        self.id: str = self.request.path_params["session"]
        self.all = bool(self.request.query_params.get("all"))
        listing = await self.client.files(self.id, all=self.all)
        self.files, self.incomplete = listing.items[:_ROWS_MAX], listing.incomplete
        self.unshown = len(listing.items) - len(self.files)
