"""Converts between Word's .docx and Markdown, with headings, italics, bold and scene breaks."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import multimode
from typing import TYPE_CHECKING

from entropy_sampler.errors import PromptError

if TYPE_CHECKING:
    from docx.document import Document
    from docx.styles.style import CharacterStyle
    from docx.text.run import Run

    _Styles = dict[str, list[CharacterStyle]]

_MAIN_PART = "word/document"
_MAX_UNPACKED_BYTES = 128 << 20
# Tracked changes count as accepted. A text box is not part of the running text.
_NOT_TEXT = "ancestor::w:del or ancestor::w:moveFrom or ancestor::w:txbxContent"
_HIDDEN = "w:rPr/w:vanish[not(@w:val = '0' or @w:val = 'false' or @w:val = 'off')]"
_DELETED_END = "w:pPr/w:rPr/w:del | w:pPr/w:rPr/w:moveFrom"
_HEADING = re.compile(r"(#{1,6}) +")
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def is_docx(data: bytes) -> bool:
    return data.startswith(b"PK\3\4") and _MAIN_PART.encode() in data


def read_docx(data: bytes, name: str) -> str:
    import docx

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= _MAX_UNPACKED_BYTES:
            return _join_paragraphs(list(_paragraphs(docx.Document(io.BytesIO(data)))))
    except Exception as error:  # The ZIP, XML and Word readers each have errors of their own.
        raise PromptError(
            f"{name} is a damaged .docx, or another of Word's formats, such as a template. "
            "Open it in Word, and save it as a Word Document."
        ) from error
    raise PromptError(f"{name} unpacks to over the limit of {_MAX_UNPACKED_BYTES >> 20} MiB.")


def write_docx(markdown: str) -> bytes:
    """Each line becomes a paragraph, and two blank lines or more become an empty one."""
    import docx
    from markdown_it import MarkdownIt

    parser = MarkdownIt("zero").enable(["emphasis", "escape"])
    document = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    end = document.add_paragraph()  # Inserting before it takes constant time, and adding does not.
    lines = enumerate(_NOT_IN_XML.sub("", markdown).split("\n"))
    written = [(number, line) for number, line in lines if line.strip()]
    for (previous, _), (number, line) in pairwise(written[:1] + written):
        if number - previous > 2:
            end.insert_paragraph_before()
        heading = _HEADING.match(line)
        paragraph = end.insert_paragraph_before(style=heading and f"Heading {len(heading[1])}")
        depths = Counter[str]()
        for token in parser.parseInline(line[heading.end() if heading else 0 :])[0].children or ():
            depths[token.tag] += token.nesting
            if token.content:
                run = paragraph.add_run(token.content)
                # False would turn off a heading's bold.
                run.italic, run.bold = depths["em"] > 0 or None, depths["strong"] > 0 or None
    document.element.body.remove(end._p)
    document.save(output := io.BytesIO())
    return output.getvalue()


def _paragraphs(document: "Document") -> Iterator[str]:
    """Each as Markdown. One whose end is a tracked deletion runs on into the next."""
    from docx.text.run import Run

    styles = _styles(document)
    elements = document.element.body.xpath(f".//w:p[not({_NOT_TEXT})]")
    runs: list[Run] = []
    for element in elements:
        shown = element.xpath(f".//w:r[not({_NOT_TEXT} or {_HIDDEN})]")
        runs += (Run(run, document) for run in shown)
        if element.xpath(_DELETED_END) and element is not elements[-1]:
            continue
        names = "\n".join(style.name or "" for style in styles.get(element.style or "", ()))
        if heading := re.search(r"(?im)^(?:title|heading (\d))$", names):
            title = "".join(run.text for run in runs).strip()
            yield title and f"{'#' * int(heading[1] or 1)} {title}"
        else:
            yield _with_emphasis(runs, styles).strip()
        runs = []


def _styles(document: "Document") -> "_Styles":
    """By id: the style, and then those that it is based on."""
    styles: _Styles = {}
    for style in document.styles:
        bases = styles[style.style_id] = []
        while hasattr(style, "font") and style not in bases:
            bases.append(style)
            style = style.base_style
    return styles


def _with_emphasis(runs: "list[Run]", styles: "_Styles") -> str:
    def stars_of(run: "Run") -> str:
        fonts = [run.font, *(style.font for style in styles.get(run._r.style or "", ()))]
        is_italic = next((font.italic for font in fonts if font.italic is not None), False)
        is_bold = next((font.bold for font in fonts if font.bold is not None), False)
        return ("*" if is_italic else "") + ("**" if is_bold else "")

    groups = groupby((run for run in runs if run.text), stars_of)
    spans = [(stars, "".join(run.text for run in group)) for stars, group in groups]
    text = ""
    for (stars, words), (_, following) in pairwise([*spans, ("", "")]):
        # In Markdown, a star between a letter and punctuation cannot open or close as meant.
        marks = "".join(set(re.findall(r"[^\w\s]", words)))
        rest = words.lstrip(marks) if text[-1:].isalnum() else words
        inner = rest.rstrip(marks) if following[:1].isalnum() else rest
        marked = re.sub(r"\S(?:.*\S)?", rf"{stars}\g<0>{stars}", inner)  # Line by line.
        text += words.removesuffix(rest) + marked + rest.removeprefix(inner)
    return text


def _join_paragraphs(paragraphs: list[str]) -> str:
    """A gap that is wider than the writer's usual one is a scene break, and gets two blank lines.

    Some writers put an empty paragraph after every paragraph, or around each heading.
    """
    filled = [(number, text) for number, text in enumerate(paragraphs) if text]
    gaps = {
        number: number - previous
        for (previous, before), (number, text) in pairwise(filled)
        if not (_HEADING.match(before) or _HEADING.match(text))
    }
    usual = min(multimode(gaps.values()), default=1)
    return "\n\n".join(f"\n{text}" if gaps.get(n, 0) > usual else text for n, text in filled)
