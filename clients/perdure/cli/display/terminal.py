"""Printing while a prompt is on the screen."""

from prompt_toolkit.application import get_app_or_none

from perdure.cli.display.output import paint
from perdure.client import reveal


def print_above_prompt(safe_text: str) -> None:
    """Print lines that may hold our own styles. The prompt, if there is one, moves down."""
    app = get_app_or_none()
    if app and app.is_running:
        app.renderer.erase()
        app.invalidate()
    print(safe_text, flush=True)


def tell_above_prompt(text: str, style: str = "") -> None:
    print_above_prompt(paint(reveal(text), style))
