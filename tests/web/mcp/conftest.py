import pytest

from perdure.web.mcp.runs import Run


@pytest.fixture
def waiting(monkeypatch):
    """The runs on which a call is now waiting, in this process's web server."""
    runs, report = set(), Run.report

    async def counted(run, deadline):
        runs.add(run)
        try:
            return await report(run, deadline)
        finally:
            runs.remove(run)

    monkeypatch.setattr(Run, "report", counted)
    return runs
