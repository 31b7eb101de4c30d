"""Awkward text, and run folders, for the tests of both the console and the viewer."""

import json

MARKUP = '<img src="/nowhere" onerror="alert(1)"><script>alert(2)</script><b id="injected">bold</b>'
MARKDOWN = "**strong** ![chart](https://example.invalid/pixel.png) [link](javascript:alert(3))"


def result(id, outcome="passed", **keys):
    usage = {"inputTokens": 900, "outputTokens": 100}
    return {"id": id, "outcome": outcome, "agent": "a", "model": "m", "usage": usage, **keys}


def write_run(root, name, results, files=None):
    """`files` maps paths to text, or to what their JSON or JSON Lines should hold."""
    summary = {"startedAt": "2026-01-15T14:23:00.000Z", "durationMs": 1500, "results": results}
    for path, content in {"summary.json": summary, **(files or {})}.items():
        if not isinstance(content, str):
            lines = content if path.endswith(".jsonl") else [content]
            content = "".join(json.dumps(line) + "\n" for line in lines)
        (root / name / path).parent.mkdir(parents=True, exist_ok=True)
        (root / name / path).write_bytes(content.encode())
    return root / name
