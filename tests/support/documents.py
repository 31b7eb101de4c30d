"""Documents for tests to send."""

from perdure.kernel import DocumentBlock


def pdf(name="invoice.pdf", *, pages=1, padding=0):
    """As much of a PDF as the scripted servers look at."""
    body = b"1 0 obj <</Type /Pages>> endobj\n" + b"2 0 obj <</Type /Page>> endobj\n" * pages
    return DocumentBlock(name, b"%PDF-1.7\n%\xe2\xe3\0\n" + body + bytes(padding) + b"%%EOF\n")
