import re

import pytest

from perdure.tools import Skills
from tests.tools.helpers import Worker, make_files

SKILL = "---\nname:\xa0refunds\ndescription: Use when: a café wants money\n---\n\n# Steps\n---\nBe kind.\n"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
async def test_the_prompt_names_a_skill_and_the_tool_loads_it(tmp_path, encoding, newline):
    make_files(
        tmp_path / "skills", {"a/SKILL.md": SKILL.replace("\n", newline).encode(encoding), "README.md": ""}
    )
    skills = Skills([tmp_path / "skills"])
    assert skills.prompt.splitlines()[1:] == ["- refunds: Use when: a café wants money"]
    assert (
        await Worker(tmp_path, tools=[skills.tool]).text("load_skill", name="refunds")
        == "# Steps\n---\nBe kind."
    )


async def test_a_skills_own_files_can_be_read_and_no_others(tmp_path):
    make_files(tmp_path, {"a/SKILL.md": SKILL, "a/ref/limits.md": "100", "secret": "x"})
    worker = Worker(tmp_path / "root", tools=[Skills([tmp_path / "a"]).tool])
    assert "ref/limits.md" in await worker.text("load_skill", name="refunds")
    assert await worker.text("load_skill", name="refunds", file="ref/limits.md") == "100"
    assert "has no file" in await worker.error("load_skill", name="refunds", file="../secret")
    assert "The skills are: refunds" in await worker.error("load_skill", name="refund")


def with_header(*lines):
    return "\n".join(["---", "name: deploy", *lines, "---", "Ship it."])


def listed(skills):
    return dict(line.removeprefix("- ").split(": ", 1) for line in skills.prompt.splitlines()[1:])


@pytest.mark.parametrize(
    ("text", "description"),
    [
        (with_header(f"description: {'x' * 1068}"), "x" * 1068),
        (with_header(f"description: {'x' * 9000}"), "x" * 3999 + "…"),
        (with_header("description: Ships.", "argument-hint: [env] [version]"), "Ships."),
        (with_header("description: Use when: asked,", "  or: told"), "Use when: asked, or: told"),
        (with_header('description: "Go" means ship'), '"Go" means ship'),
        (with_header("Description: >", "  Ships", "  things."), "Ships things."),
        (with_header("description: Ships.", "disable-model-invocation: false"), "Ships."),
        (with_header("description: Ships.", "user-invocable: false", "metadata:", "  v: 1"), "Ships."),
        (with_header(), "Ship it."),
        ("# Ship things\n\nFirst, build.", "Ship things"),
    ],
    ids=range(10),
)
def test_a_blemish_that_other_hosts_accept_does_not_stop_a_skill(tmp_path, text, description):
    assert listed(Skills([make_files(tmp_path, {"deploy/SKILL.md": text})])) == {"deploy": description}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("---\nname: a\ndescription: Never closed.", "it must begin with"),
        ("Title\n" + with_header("disable-model-invocation: true"), "it must begin with"),
        ("---\nname: [\n---\n", "not valid YAML.*line 3"),
        (SKILL, "both named 'refunds'"),
        (b"\x89PNG\0\0", "not text"),
        ("", "no `description`, and no text"),
        (SKILL + "x" * 300_000, "over 256,000 bytes"),
    ],
    ids=range(7),
)
def test_a_skill_that_cannot_be_read_is_skipped_with_a_warning(tmp_path, caplog, text, message):
    skills = Skills([make_files(tmp_path, {"a/SKILL.md": SKILL, "b/SKILL.md": text})])
    assert list(listed(skills)) == ["refunds"]
    (warning,) = caplog.messages
    assert re.search(f"b/SKILL.md is skipped: .*{message}", warning)


def test_a_folder_without_skills_is_a_mistake(tmp_path):
    with pytest.raises(ValueError, match=r"no SKILL\.md"):
        Skills([make_files(tmp_path, {"a/notes.md": ""})])


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("disable-model-invocation: true", {}),
        ('disable-model-invocation: "True"  # People only.', {}),
        ("disable_model_invocation: yes", {}),
        ("disableModelInvocation: true", {}),
        ("disable-model-invokation: ture", {}),
        ("", {"b/agents/openai.yaml": "policy:\n  allow_implicit_invocation: false\n"}),
    ],
)
async def test_a_skill_for_people_only_is_kept_from_the_model(tmp_path, caplog, line, files):
    files = {"a/SKILL.md": SKILL, "b/SKILL.md": with_header("description: Ships.", line), **files}
    skills = Skills([make_files(tmp_path / "skills", files)])
    assert list(listed(skills)) == ["refunds"] and "keeps it from models" in caplog.text
    worker = Worker(tmp_path / "root", tools=[skills.tool])
    assert (await worker.error("load_skill", name="deploy")).endswith("The skills are: refunds.")
    assert "has no file" in await worker.error("load_skill", name="refunds", file="../b/SKILL.md")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            with_header("description: a", "allowed-tools: Read", "hooks:", "  Stop: x"),
            "`allowed-tools`, `hooks`",
        ),
        (with_header("description: a", "disallowedTools: [Bash]"), "not the skill's `disallowed-tools`"),
        (with_header("descripton: a"), "Is `descripton` meant"),
        (with_header("description: Вычисляет площадь комнаты").encode("cp1251"), "cp1251, which is a guess"),
    ],
    ids=range(4),
)
def test_what_is_not_heeded_or_not_certain_is_warned_of(tmp_path, caplog, text, message):
    assert "deploy" in listed(Skills([make_files(tmp_path, {"SKILL.md": text})]))
    assert message in caplog.text


async def test_a_skill_knows_its_folder_and_says_when_its_files_are_not_all_listed(tmp_path):
    files = {f"{n:03}.md": "x" for n in range(101)} | {"SKILL.md": SKILL + "See ${CLAUDE_SKILL_DIR}/100.md"}
    folder = make_files(tmp_path / "a", files)
    worker = Worker(tmp_path / "root", tools=[Skills(folder).tool])
    text = await worker.text("load_skill", name="refunds")
    assert f"See {folder}/100.md" in text and text.endswith("099.md, and more that are not listed]")
    assert await worker.text("load_skill", name="refunds", file=f"{folder}/100.md") == "x"
