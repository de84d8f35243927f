"""Converts between Word's .docx and Markdown, with headings, italics and bold."""

import io
import re
import zipfile
from itertools import groupby
from typing import TYPE_CHECKING

from entropy_sampler.errors import PromptError

if TYPE_CHECKING:
    from docx.text.paragraph import Paragraph

_MAIN_PART = "word/document"
_MAX_UNPACKED_BYTES = 128 << 20
# Tracked changes count as accepted. A text box is not part of the running text.
_NOT_TEXT = "ancestor::w:del or ancestor::w:moveFrom or ancestor::w:txbxContent"
_EMPHASIS = re.compile(r"(\*{1,3})(?=[^\s*])([^*]*[^\s*])\1")
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def is_docx(data: bytes) -> bool:
    return data.startswith(b"PK\3\4") and _MAIN_PART.encode() in data


def read_docx(data: bytes, name: str) -> str:
    import docx
    from docx.text.paragraph import Paragraph

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        document = docx.Document(io.BytesIO(data)) if size <= _MAX_UNPACKED_BYTES else None
    except Exception as error:  # The ZIP, XML and Word readers each have errors of their own.
        raise PromptError(
            f"{name} is a damaged .docx. Open it in Word, and save it again."
        ) from error
    if document is None:
        raise PromptError(f"{name} unpacks to over the limit of {_MAX_UNPACKED_BYTES >> 20} MiB.")
    styles = {style.style_id: (style.name or "").lower() for style in document.styles}
    elements = document.element.body.xpath(f".//w:p[not({_NOT_TEXT})]")
    paragraphs = (_as_markdown(Paragraph(element, document), styles) for element in elements)
    return "\n\n".join(filter(None, paragraphs))


def write_docx(markdown: str) -> bytes:
    """Each line becomes a paragraph."""
    import docx

    document = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    end = document.add_paragraph()  # Inserting before it takes constant time, and adding does not.
    for line in filter(str.strip, _NOT_IN_XML.sub("", markdown).split("\n")):
        heading = re.match(r"(#{1,6}) +", line)
        paragraph = end.insert_paragraph_before(style=heading and f"Heading {len(heading[1])}")
        parts = ["", *_EMPHASIS.split(line[heading.end() :] if heading else line)]
        for index in range(1, len(parts), 3):
            paragraph.add_run(parts[index])
            if index + 2 < len(parts):
                run, stars = paragraph.add_run(parts[index + 2]), len(parts[index + 1])
                run.italic, run.bold = stars != 2, stars > 1
    document.element.body.remove(end._p)
    document.save(output := io.BytesIO())
    return output.getvalue()


def _as_markdown(paragraph: "Paragraph", styles: dict[str, str]) -> str:
    from docx.text.run import Run

    def stars_of(run: Run) -> str:
        style = styles.get(run._r.style or "")
        is_italic, is_bold = run.italic or style == "emphasis", run.bold or style == "strong"
        return ("*" if is_italic else "") + ("**" if is_bold else "")

    runs = [Run(element, paragraph) for element in paragraph._p.xpath(f".//w:r[not({_NOT_TEXT})]")]
    if heading := re.fullmatch(r"title|heading (\d)", styles.get(paragraph._p.style or "", "")):
        title = "".join(run.text for run in runs).strip()
        return title and f"{'#' * int(heading[1] or 1)} {title}"
    text = ""
    for stars, group in groupby((run for run in runs if run.text), stars_of):
        words = "".join(run.text for run in group)
        text += re.sub(r"\S(?:.*\S)?", rf"{stars}\g<0>{stars}", words)  # Line by line.
    return text.strip()
