"""The passes, on plain messages."""

import re

from perdure.kernel import (
    ImageBlock,
    Message,
    ToolCall,
    ToolResultBlock,
    estimate_tokens,
    memory_spill_store,
    micro_pass,
    reactive_trim,
    run_pipeline,
    snip_pass,
    split_turns,
    token_budget_compactor,
    tool_result_budget_pass,
)


def batch(name, *results):
    ids = [f"{name}.{n}" for n in range(len(results))]
    calls = Message.assistant(*(ToolCall("work", id=id) for id in ids))
    return [calls, *(Message("tool", (ToolResultBlock(*pair),)) for pair in zip(ids, results, strict=True))]


def loop(*results):
    return [Message.user("goal"), *(m for n, result in enumerate(results) for m in batch(n, result))]


def results_in(messages):
    return [result.content for message in messages for result in message.tool_results]


def test_estimates_weigh_latin_text_cjk_and_images():
    assert estimate_tokens("abcd" * 100) == 100
    assert estimate_tokens("漢字" * 100) == 200
    assert estimate_tokens([Message.user(ImageBlock("image/png", b""))]) > 1_000


def test_turns_split_a_tool_loop_but_never_a_batch():
    messages = [Message.user("a"), *batch("x", "1", "2", "3"), *batch("y", "4"), Message.user("b")]
    assert split_turns(messages) == [messages[:5], messages[5:7], messages[7:]]
    assert split_turns([]) == []


def test_snip_keeps_the_first_turn_and_the_last_twenty_messages():
    short, long = loop(*"r" * 24), loop(*"r" * 40)
    assert snip_pass()(short) == short
    snipped = snip_pass()(long)
    assert snipped == [*long[:3], Message.user("[Earlier turns were removed.]"), *long[-20:]]
    again = snip_pass()([*snipped, *long[1:]])
    assert again == snipped


def test_snip_keeps_the_request_that_is_being_worked_on():
    messages = [*loop("r"), Message.user("second request"), *loop(*"r" * 40)[3:]]
    assert Message.user("second request") in snip_pass()(messages)


def test_micro_clears_all_but_the_last_three_results():
    assert results_in(micro_pass()(loop(*"abcde"))) == ["[Cleared]", "[Cleared]", "c", "d", "e"]
    assert results_in(micro_pass(0)([*loop("a"), Message.assistant("ok")])) == ["[Cleared]"]


def test_micro_leaves_results_that_the_model_has_not_read():
    messages = [Message.user("goal"), *batch("x", *"abcde")]
    assert micro_pass()(messages) == messages


def test_the_budget_pass_spills_the_largest_results_until_the_rest_fit():
    store = memory_spill_store()
    messages = loop("a" * 90_000, "é" * 75_000, "c" * 90_000)
    first, spilled, last = results_in(tool_result_budget_pass(store)(messages))
    assert (first, last) == ("a" * 90_000, "c" * 90_000)
    assert spilled.startswith("ééé")
    assert store.get(re.search(r"ref (\w+)\]$", spilled)[1]) == "é" * 75_000
    assert store.get("unknown") is None
    assert tool_result_budget_pass(store)(messages[:3]) == messages[:3]


def test_a_pipeline_runs_any_functions_in_order():
    messages = loop(*"abcde")
    kept = run_pipeline([micro_pass(), lambda kept: [kept[0], *kept[3:]]], messages)
    assert results_in(kept) == ["[Cleared]", "c", "d", "e"]
    assert messages == loop(*"abcde")


def test_reactive_trim_keeps_the_goal_and_cuts_the_last_turns_short():
    trimmed = reactive_trim(loop(*"abc", "d" * 9_000))
    assert trimmed[0].text == "goal"
    assert results_in(trimmed) == ["c", "d" * 399 + "…\n[9000 chars were cut]"]


async def test_the_token_budget_drops_no_more_turns_than_it_must():
    messages = loop(*(letter * 400 for letter in "abcdef"))
    assert await token_budget_compactor(10_000).compact(messages) == messages
    kept = await token_budget_compactor(420).compact(messages)
    assert [result[0] for result in results_in(kept)] == ["d", "e", "f"]


def test_passes_chained_by_hand_keep_the_reference_to_a_spilled_result():
    store, text = memory_spill_store(), "x" * 5000
    messages = [
        Message.user("Go."),
        Message.assistant(ToolCall("read", "{}", "c1")),
        Message("tool", (ToolResultBlock("c1", text),)),
        Message.assistant("Read."),
    ]
    passes = [tool_result_budget_pass(store, 100), micro_pass(0), micro_pass(0)]
    chained = messages
    for step in passes:
        chained = step(chained)
    assert chained == run_pipeline(passes, messages)
    assert store.get(re.search(r"ref (\w+)", chained[2].tool_results[0].content)[1]) == text
