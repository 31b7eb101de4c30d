"""The eval viewer: a folder of niceeval runs as local pages. It needs no daemon."""

from perdure.web.eval_viewer.app import serve_viewer as serve_viewer
