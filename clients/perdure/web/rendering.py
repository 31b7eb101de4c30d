"""Templates, and the filters and files that all pages share."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup
from starlette.responses import HTMLResponse
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from perdure.client import choices_for
from perdure.kernel import still_needed
from perdure.kernel.internal import clean_text, shorten
from perdure.web import diffs, text
from perdure.web.outlines import outline
from perdure.wire import event_to_json

_FOLDER = Path(__file__).parent


def page(template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    return HTMLResponse(clean_text(_templates.get_template(template).render(values)), status)


def fragment(template: str, macro: str, *arguments: Any) -> Markup:
    """Render one macro of a template."""
    return Markup(getattr(_templates.get_template(template).module, macro)(*arguments))


def static_files() -> Mount:
    return Mount("/static", StaticFiles(directory=_FOLDER / "static"))


def url(*segments: object, **query: object) -> str:
    """A path on this server. Query values that are empty are left out."""
    given = urlencode({name: value for name, value in query.items() if value})
    return "/" + "/".join(quote(str(segment), safe="") for segment in segments) + (given and f"?{given}")


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest_s = divmod(round(seconds), 60)
    return f"{minutes} min {rest_s} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def money(usd: float | None) -> str:
    if usd is None:
        return "–"
    if 0 < usd < 0.00005:
        return "<$0.0001"
    return f"${usd:,.2f}" if usd >= 0.1 or not usd else f"${usd:.4f}"


def figure(number: float) -> str:
    if number >= 999_500:
        return f"{number / 1e6:.1f}M"
    return f"{number / 1000:.0f}k" if number >= 10_000 else f"{number:,.0f}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def moment(unix_s: float, form: str = "ago") -> Markup:
    """A time, which the page's script keeps in the reader's terms: `ago`, `until` or `clock`."""
    try:
        at = datetime.fromtimestamp(unix_s, UTC)
    except (OSError, OverflowError, ValueError):
        return Markup("in the far future")
    tag = Markup('<time datetime="{}" data-form="{}">{}</time>')
    return tag.format(at.isoformat(timespec="milliseconds"), form, f"{at:%Y-%m-%d %H:%M} UTC")


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"url": url, "compare": diffs.compare, "event_to_json": event_to_json}
_templates.globals |= {"choices_for": choices_for, "still_needed": still_needed}
_FILTERS = (text.exact, text.prose, text.markdown, text.as_json, outline, shorten)
_FORMATS = (duration, money, figure, plural, moment)
_templates.filters |= {function.__name__: function for function in (*_FILTERS, *_FORMATS)}
