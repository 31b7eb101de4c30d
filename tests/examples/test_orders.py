"""The order example, as it is written, in a real daemon that is killed at each stage."""

import asyncio
import json
import os
import runpy
import shutil
from pathlib import Path

import httpx2
import pytest

from perdure.kernel import create_agent, fake_provider, tool_call
from tests.support.daemon import eventually, free_port
from tests.support.model_server import Call, by_turn
from tests.support.shop_fixtures import finished, logged, of_type
from tests.support.shop_waits_fixtures import waiting

EXAMPLE = Path(__file__).parents[2] / "examples/orders"


@pytest.mark.system
@pytest.mark.timeout(400)
async def test_an_order_has_each_effect_once_though_the_daemon_is_killed_at_each_stage(
    start_daemon, model_server
):
    model_server.always(by_turn(Call("order", {"item": "kettle"}), "Delivered."))
    daemon = start_daemon(
        (EXAMPLE / "perdure.toml").read_text(),
        files={"shop.py": (EXAMPLE / "shop.py").read_text()},
        env={"OPENAI_BASE_URL": model_server.base_url},
        web=f"127.0.0.1:{free_port()}",
    )
    ledger = daemon.folder / "ledger.jsonl"

    def effects():
        return [json.loads(line) for line in ledger.read_text().splitlines()]

    async def kill():
        await asyncio.to_thread(daemon.restart)

    async with daemon.client() as client, httpx2.AsyncClient(trust_env=False, timeout=60) as http:
        os.mkfifo(ledger)  # With no reader, this holds the charge in the middle of its step.
        await client.start("One kettle, please.", session="kettle")
        await logged(client, "kettle", "step_started")
        daemon.kill()
        ledger.unlink()
        await kill()
        [doubt] = await eventually(client.approvals)
        assert doubt.kind == "unknown_outcome" and "charge" in doubt.event.prompt and not ledger.exists()
        await client.approve(doubt.id)  # It had no effect, so it may run again.

        [question] = await eventually(client.approvals)
        await kill()
        await client.answer(question.id, "ship")

        await waiting(client, "kettle", "callback")
        await kill()
        assert (await http.post(effects()[-1]["callback_url"], json="P-17")).status_code == 200

        await waiting(client, "kettle", "sleep")
        await kill()
        await client.move_clock("kettle")

        await waiting(client, "kettle", "signal")
        await kill()
        daemon.cli("signal", "kettle", "rated", "--data", "5")
        [result] = of_type(await finished(client, "kettle"), "tool_result")

    assert (result.status, result.content) == ("completed", "Shipped as P-17. The customer gave it 5 stars.")
    assert [effect["effect"] for effect in effects()] == ["charge", "book", "email"]


async def test_a_mistyped_answer_is_asked_about_again_and_a_declined_question_refunds(tmp_path):
    shop = runpy.run_path(shutil.copy(EXAMPLE / "shop.py", tmp_path))
    answers = ["shipp", None]
    model = fake_provider([tool_call("order", item="mug"), "Refunded."])

    async def answer(_):
        return answers.pop(0)

    await create_agent(model, tools=[shop["order"]], input_handler=answer).send("One mug.")

    effects = [json.loads(line)["effect"] for line in shop["LEDGER"].read_text().splitlines()]
    assert (answers, effects) == ([], ["charge", "refund"])
