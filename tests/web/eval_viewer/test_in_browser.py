"""The eval viewer in a real Chromium."""

import itertools
import re

import pytest
from playwright.async_api import expect

from perdure.evals import record_sessions
from perdure.web.eval_viewer.app import viewer_app
from perdure.web.hosting import Port, hosting
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, pending
from tests.support.shop_waits_fixtures import waiting
from tests.web.samples import result, write_run

# The first may install the browser. Each looks at its pages at both widths.
pytestmark = [pytest.mark.system, pytest.mark.timeout(900), pytest.mark.screens("desk")]

DAYS = [f"2026-01-0{day}T00-00-00" for day in range(1, 5)]

# Each piece of text that is under WCAG's 4.5 to 1 against what is painted behind it. axe-core skips symbols.
FAINT_TEXT = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (colour, alpha = 1) => {
    Object.assign(canvas, { fillStyle: colour, globalAlpha: alpha }).fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((c) => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return [...document.querySelectorAll("main *:not(svg *, option)")].flatMap((element) => {
    const own = [...element.childNodes].some((node) => node.nodeType == 3 && node.data.trim());
    if (!own || !element.checkVisibility()) return [];
    const styles = [];
    for (let at = element; at; at = at.parentElement) styles.unshift(getComputedStyle(at));
    const behind = styles.map((style) => paint(style.backgroundColor)).at(-1);
    const text = paint(styles.at(-1).color, styles.reduce((alpha, style) => alpha * style.opacity, 1));
    const ratio = Math.max(text / behind, behind / text);
    return ratio < 4.5 ? [`${element.className} ${element.textContent.slice(0, 20)}: ${ratio}`] : [];
  });
}"""


@pytest.fixture
async def viewer(tmp_path):
    port = Port("127.0.0.1:0", "--listen")
    async with hosting(viewer_app(tmp_path), port):
        yield port.url


@pytest.fixture
def is_legible(accessible):
    async def is_legible(tab):
        for scheme, width in ("dark", 360), ("light", 1280):
            await tab.emulate_media(color_scheme=scheme)
            await tab.set_viewport_size({"width": width, "height": 800})
            assert await tab.evaluate(FAINT_TEXT) == []
            await accessible(tab)

    return is_legible


async def test_a_session_with_an_edit_a_subagent_and_a_rewind_reads_as_it_happened(
    shop, client, tmp_path, viewer, open_tab, is_legible
):
    errand = shop.script(Call("refund", {"amount": 7}), "The fee is refunded.")
    files = {"auth.py": "token = make_token(user)\n", ".env": "PASSWORD=second2\n"}
    name = shop.script(
        Call("refund", {"amount": 5}),
        Call("subagent", {"agent": "helper", "prompt": errand}),
        [Call("write_file", {"path": path, "content": text}) for path, text in files.items()],
        "All paid.",
        lambda request: f"You said: {request.last_user_text}",
    )
    await client.create_session(name)
    await client.put_files(name, {"auth.py": "token = old_token(user)\n", ".env": "PASSWORD=first1\n"})
    await client.start(name, session=name)
    await client.approve((await pending(client, name))[0].id, input={"amount": 900})
    await client.deny((await pending(client, name))[0].id, "No fees.")
    paid = len(await finished(client, name))
    await client.send("Take this back.", session=name)
    await client.rewind(name, paid)
    await client.send("Thank you.", session=name)
    await record_sessions(client, [name], tmp_path)

    tab = await open_tab(viewer)
    await tab.get_by_role("link", name=name).click()

    own, below = tab.locator(".nested-0"), tab.locator(".nested-1")
    await expect(own.locator(".call").first).to_contain_text(
        re.compile(r"amount: 900.*Edited and approved by admin.*asked for.*5", re.DOTALL)
    )
    await expect(below.locator(".said.agent")).to_contain_text(errand)
    await expect(below.locator(".call")).to_contain_text(
        re.compile("amount: 7.*Denied by admin: No fees", re.DOTALL)
    )
    await expect(below.locator(".said.assistant")).to_contain_text("The fee is refunded.")
    await expect(tab.locator(".gone:has(.said)")).to_have_text(
        [re.compile("rewound.*Take this back", re.DOTALL)] * 2
    )
    await expect(own.last).to_contain_text("You said: Thank you.")
    await is_legible(tab)
    await tab.get_by_role("link", name="Diff", exact=True).click()
    await expect(tab.locator(".tally")).to_have_text(["+1 −1"] * 2)
    await expect(tab.locator(".line.added")).to_contain_text("token = make_token(user)")
    await expect(tab.locator(".diff").first).to_contain_text("Some changed lines are masked")
    await is_legible(tab)


async def test_any_two_runs_and_any_two_attempts_are_compared(tmp_path, viewer, open_tab, is_legible):
    def said(*texts):
        return [{"type": "message", "role": "assistant", "text": text} for text in texts]

    def repeated(id, passed):
        return [result(id, "passed" if n < passed else "failed", attempt=n) for n in range(5)]

    first = [result("broke"), result("fell", "failed"), *repeated("shaky", 5)]
    write_run(tmp_path, DAYS[0], first, {"broke/events.json": said("Hello.", "30 days.", "Bye.")})
    write_run(tmp_path, DAYS[1], [result("broke", "failed", model=model) for model in ("small", "large")])
    write_run(tmp_path, DAYS[2], [result("fell", "failed")])
    now = [result("broke", "failed"), result("fell", "errored"), *repeated("shaky", 4)]
    write_run(tmp_path, DAYS[3], now, {"broke/events.json": said("Hello.", "Hm.", "45 days.", "Bye.")})

    tab = await open_tab(viewer)

    changes = tab.locator("#changes li")
    await expect(changes).to_contain_text(["Worse broke", "Worse fell", "Within noise shaky"])
    await expect(tab.locator("#flaky li")).to_contain_text(["shaky pass@5 = 4/5 (80%)"])
    await expect(tab.locator("#evals tbody tr").last).to_contain_text("95% interval 38–96%")
    await is_legible(tab)
    await tab.set_viewport_size({"width": 360, "height": 800})
    name, move = [await changes.last.locator(part).bounding_box() for part in (".grow", ".move")]
    assert name["y"] < move["y"], "on a phone, the eval is named before its figures"
    await changes.first.get_by_role("link", name="Side by side").click()
    await expect(tab.locator("#attempts .side:visible")).to_have_text(["Left:", "Right:"])
    await expect(tab.locator("#transcripts .pair")).to_have_count(4)
    await expect(tab.locator(".differs")).to_contain_text(["30 days.", "45 days."])
    await is_legible(tab)
    await tab.locator("#attempts a").last.click()
    await tab.get_by_label("Beside").select_option(f"{DAYS[1]}/1")
    await tab.get_by_role("button", name="Show side by side").click()
    await expect(tab.locator("#attempts .about").last).to_contain_text("large")

    await tab.goto(viewer)
    await tab.get_by_label("Compare with").select_option(DAYS[2])
    await tab.get_by_role("button", name="Compare").click()
    await expect(changes).to_contain_text(["Worse fell", "New broke", "New shaky", "On the 1 eval that both"])
    await expect(tab.locator(".totals")).not_to_contain_text("was")


async def test_side_by_side_tells_calls_apart_by_their_waits_and_by_a_rewind(
    courier, tmp_path, viewer, open_tab, is_legible
):
    prompt = courier.script(Call("ship"), "Shipped.")
    sessions = [f"{prompt}-{kind}" for kind in ("first", "same", "rewound", "open", "parked")]
    async with courier.daemon.client() as client:
        for session in sessions[:3]:
            await client.start(prompt, session=session)
            hook = await logged(client, session, "callback_created")
            await waiting(client, session, "callback")
            await client.answer_callback(session, hook.id, "parcel-7")
            await finished(client, session)
        await client.rewind(sessions[2], 1)
        for session in sessions[3:]:  # Both calls are still open, at different waits.
            with courier.replying(session, Call("ship", {"seconds": 3600})):
                await client.start(session, session=session)
                await waiting(client, session, "callback")
        await client.answer_callback(sessions[4], (await logged(client, sessions[4], "callback_created")).id)
        await waiting(client, sessions[4], "sleep")
        run = (await record_sessions(client, sessions, tmp_path)).name

    tab = await open_tab(f"{viewer.rstrip('/')}/side-by-side?left={run}/0&right={run}/1")
    await expect(tab.locator(".heading")).to_contain_text("The transcripts are the same")
    for left, right in (0, 2), (3, 4):
        await tab.goto(f"{viewer.rstrip('/')}/side-by-side?left={run}/{left}&right={run}/{right}")
        await expect(tab.locator(".differs .call")).to_have_count(2)
    await expect(tab.locator(".stages").last).to_contain_text("Sleep: cool-off")
    await is_legible(tab)


async def test_what_was_not_finished_judged_or_priced_is_shown_as_such(
    tmp_path, viewer, open_tab, is_legible
):
    soft = {"severity": "soft", "passed": True, "score": 0}
    assertions = [
        {"name": "said no", **soft},
        {"name": "never asked", **soft, "detail": "the judge was not asked"},
        {"name": "close", **soft, "passed": False, "score": 0.799, "threshold": 0.8},
    ]
    priced = [result("e", model=f"m{n}", estimatedCostUSD=0.02) for n in range(4)]
    write_run(tmp_path, DAYS[0], [*priced, result("e", "failed", verdict="scored", assertions=assertions)])
    write_run(tmp_path, DAYS[1], [result("e"), result("f", "skipped", skipReason="interrupted")])

    tab = await open_tab(viewer)
    await expect(tab.get_by_role("heading", level=1)).to_have_text("1 of 2 attempts passed")
    await expect(tab.locator("#interrupted")).to_contain_text("1 attempt did not finish")
    await expect(tab.locator("main")).not_to_contain_text("100%")
    await is_legible(tab)

    await tab.get_by_role("link", name="All runs").click()
    await expect(tab.locator("tbody tr")).to_contain_text(["interrupted", "strict"])
    await tab.get_by_role("link", name=DAYS[0]).click()
    await expect(tab.locator(".overview")).to_contain_text(
        re.compile("≥ .0.08.*no known price: m.*strict", re.DOTALL)
    )
    for width in (360, 1280):
        await tab.set_viewport_size({"width": width, "height": 800})
        boxes = [await circle.bounding_box() for circle in await tab.locator(".plot circle").all()]
        gaps = [max(abs(a["x"] - b["x"]), abs(a["y"] - b["y"])) for a, b in itertools.combinations(boxes, 2)]
        assert len(boxes) == 5 and min(gaps) >= 22
    await is_legible(tab)
    await tab.locator("#evals .lead a").first.click()
    await expect(tab.locator("#assertions .mark")).to_have_text(["?", "?", "~"])
    await expect(tab.locator("#assertions small")).to_contain_text(
        ["0.00, with no threshold", "not judged", "0.799, needs 0.800"]
    )
    await is_legible(tab)
