"""Inspection of PDF files."""

from pypdf import PdfReader


def read_pdf_text(path):
    return "\n".join(page.extract_text() for page in PdfReader(path).pages)


def read_pdf_font_types(path):
    """Return the subtypes of the fonts, after asserting that each outline font is embedded."""
    font_types = set()
    for page in PdfReader(path).pages:
        for font in page["/Resources"]["/Font"].values():
            font = font.get_object()
            font = font.get("/DescendantFonts", [font])[0].get_object()
            font_types.add(font["/Subtype"])
            if font["/Subtype"] != "/Type3":
                assert any(key.startswith("/FontFile") for key in font["/FontDescriptor"])
    return font_types
