from perdure.evals import Eval, define_eval, includes


@define_eval(agent="coder", workspace="slugify/project", tests="slugify/checks")
async def slugify(t: Eval) -> None:
    """Fixes a function, and passes tests that it never saw."""
    await t.send("slugify() in slugs.py keeps punctuation. Make it keep only letters and digits.")

    t.succeeded()
    t.file_changed("slugs.py")
    t.not_in_diff("TODO")
    t.check(t.diff.patch("slugs.py"), includes("+import re")).at_least(1)
