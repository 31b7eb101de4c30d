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


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/SKILL.md": "# Steps"}, "SKILL.md: it must begin with"),
        (
            {"a/SKILL.md": SKILL.replace("description", "descripton").replace("when:", "")},
            "Is `descripton` meant",
        ),
        ({"a/SKILL.md": "---\nname: [\n---\n"}, "not valid YAML.*line 3"),
        ({"a/SKILL.md": SKILL, "b/SKILL.md": SKILL}, "both named 'refunds'"),
        ({"a/notes.md": ""}, "no SKILL.md"),
    ],
)
def test_a_faulty_skill_is_refused_with_its_file_and_the_cause(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        Skills([make_files(tmp_path, files)])
