"""What a step costs when its tool runs on a worker, in counts."""

from tests.benchmarks.race import event_commits
from tests.benchmarks.rows.workers import STEPS, daemon_and_worker
from tests.benchmarks.stage import Stage, take_steps


async def test_a_remote_call_needs_at_most_one_more_commit_than_a_local_one(postgres, tmp_path):
    async with daemon_and_worker(Stage(postgres, tmp_path)) as (url, client, *_):
        for agent in ("local", "remote"):
            await take_steps(client, agent, STEPS, agent)
        local, remote = (event_commits(postgres, url, [session]) for session in ("local", "remote"))
        assert sum(event.type == "call_claimed" for event in await client.log("remote")) == STEPS
    assert min(local, remote) >= 2 * STEPS and remote <= local + STEPS
