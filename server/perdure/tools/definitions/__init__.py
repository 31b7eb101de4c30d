"""The Markdown files that people write for agents: instructions, skills and subagents."""
