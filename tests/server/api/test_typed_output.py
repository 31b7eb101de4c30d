"""Answers that are held to a schema, over the API."""

from datetime import date

import pytest
from pydantic import BaseModel, field_validator

from perdure.client import ClientError, RefusedError
from perdure.machine import SetupError
from perdure.server.config import load_config
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type, pending, with_and_without_a_crash

TOTAL = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}


class Invoice(BaseModel):
    total: float
    due: date

    @field_validator("total")
    @classmethod
    def _is_owed(cls, total):
        assert total > 0
        return total


async def test_a_type_is_sent_as_its_schema_and_holds_for_that_run_alone(shop, client):
    name = shop.script(
        '{"total": 5, "due": "2026-02-01"}', "Plain words.", '{"total": 0, "due": "2026-02-01"}'
    )

    typed = await client.send(name, session=name, output=Invoice)
    plain = await client.send("Thanks.", session=name)

    assert typed.output == Invoice(total=5, due=date(2026, 2, 1))
    assert (plain.text, plain.output) == ("Plain words.", None)
    assert ['"due"' in request.system for request in shop.requests(name)] == [True, False]
    with pytest.raises(ClientError, match="does not fit its type"):
        await client.send("Again.", session=name, output=Invoice)


@with_and_without_a_crash
async def test_a_runs_schema_is_in_its_log(shop, client, crash):
    name = shop.script(Call("refund", {"amount": 5}), '{"total": "five"}')
    await client.start(name, session=name, output=TOTAL)
    (request,) = await pending(client, name)
    with pytest.raises(RefusedError, match="an output schema is for a new one"):
        await client.start("More.", session=name, output=TOTAL)
    if crash:
        shop.daemon.restart()

    with shop.replying("does not fit its schema", 'So: {"total": 5}'):
        await client.approve(request.id)
        log = await finished(client, name)

    assert (log[-1].text, log[-1].typed, len(of_type(log, "repair"))) == ('{"total":5}', True, 1)


async def test_a_bad_schema_and_a_customers_are_refused_and_nothing_is_logged(shop, client):
    name = shop.script("{}")
    with pytest.raises(RefusedError, match=r"the output schema is unusable: .* none is fetched"):
        await client.send(name, session=name, output={"$ref": f"{shop.model.base_url}/schema.json"})
    with pytest.raises(RefusedError, match="there is no session"):
        await client.session(name)

    async with shop.daemon.client((await client.create_token(name, ["chat"])).secret) as customer:
        with pytest.raises(RefusedError, match="may not send an output schema"):
            await customer.send(name, output=TOTAL)
        assert await customer.sessions() == []


def test_the_config_takes_a_table_or_a_file_and_names_a_mistake(tmp_path):
    def schema_from(value):
        (tmp_path / "perdure.toml").write_text(f"[agents.a]\noutput_schema = {value}")
        return load_config(tmp_path / "perdure.toml").agents["a"].output_schema

    (tmp_path / "good.json").write_text('{"type": "object"}', encoding="utf-16")
    (tmp_path / "bad.json").write_text('{"type": "objet"}')

    assert schema_from('"good.json"') == schema_from('{ type = "object" }') == {"type": "object"}
    for value, cause in {
        '"bad.json"': "bad.json is not a usable",
        "{ type = 1 }": "type: 1",
        "1": "table",
    }.items():
        with pytest.raises(SetupError, match=cause):
            schema_from(value)
