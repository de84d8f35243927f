"""`--trace`: each token's future entropy, and where look-ahead changed the choice."""

import dataclasses
import os
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import TextIO

import colorama

from entropy_sampler.config.settings import Settings
from entropy_sampler.events import Candidate, Event, Step, Token
from entropy_sampler.sampling.futures import future_weight
from entropy_sampler.terminal import printable

# An ANSI colour that suits light and dark terminals, and the mark to print if colour is off.
_Style = tuple[int, str]
_LEVELS: dict[str, _Style] = {
    "0-0.2": (33, "▁"),
    "0.2-0.4": (37, "▂"),
    "0.4-0.6": (70, "▄"),
    "0.6-0.8": (172, "▆"),
    "0.8-1": (197, "█"),
}
_MODES: dict[str, _Style] = {
    "argmax": (33, "¹"),
    "sample": (37, "²"),
    "adaptive": (70, "³"),
    "think": (172, "⁴"),
    "resample": (197, "⁵"),
}
_LISTED_CANDIDATES = 8


@dataclass(frozen=True, slots=True)
class Trace:
    settings: Settings
    in_detail: bool
    has_legend: bool = True

    def showing(self, events: Iterable[Event], file: TextIO) -> Generator[Event, None, None]:
        """Passes the events on, and writes their trace to `file`."""
        out = _Printer(file)
        write = self._write_steps if self.in_detail else self._write_text
        try:
            yield from write(events, out)
        finally:
            out.end_line()

    def _write_text(self, events: Iterable[Event], out: "_Printer") -> Generator[Event, None, None]:
        waiting: Token | None = None  # The next step reports an entropy that this one skipped.
        try:
            for event in events:
                token = event if isinstance(event, Token) else None
                if waiting:
                    out.token(waiting, _level(token.step.preceding_entropy) if token else None)
                waiting = None
                if token is None:
                    out.write(printable(event.text))
                elif token.step.mode:
                    out.token(token, _MODES[token.step.mode])
                elif (entropy := _chosen(token.step).future_entropy) is not None:
                    out.token(token, _level(entropy))
                else:
                    waiting = token
                yield event
        finally:
            if waiting:
                out.token(waiting, None)
        if self.has_legend:
            self._write_legend(out)

    def _write_legend(self, out: "_Printer") -> None:
        by_mode = self.settings.strategy != "standard"
        out.end_line()
        entries = [out.styled(name, s) for name, s in (_MODES if by_mode else _LEVELS).items()]
        title = "entropix's mode" if by_mode else "future entropy, low to high"
        change = out.styled("look-ahead changed the choice", None, is_marked=True)
        out.write(f"\n{title}: {'  '.join(entries)}\n{change}\n")

    def _write_steps(
        self, events: Iterable[Event], out: "_Printer"
    ) -> Generator[Event, None, None]:
        texts: list[str] = []
        for event in events:
            if not texts:
                out.write("> chosen; ~ plain sampling's choice, if different; - not measured\n")
            texts.append(event.text)
            if isinstance(event, Token):
                out.write(self._describe(len(texts), event.step, out))
            yield event
        out.write(f"\n{printable(''.join(texts))}")

    def _describe(self, number: int, step: Step, out: "_Printer") -> str:
        notes = [f"alpha {step.alpha:.2f}", step.mode, "confident" if step.is_gated else None]
        heading = f"{number}. {', '.join(filter(None, notes))}"
        lines = [f"\n{heading:<34}{'p':>7}{'H':>7}{'score':>7}"]
        if step.attention:
            measures = dataclasses.asdict(step.attention).items()
            lines.append("   attention: " + ", ".join(f"{k} {v:.3g}" for k, v in measures))
        marks = {step.plain_token_id: "~", step.token_id: ">"}
        shown = [
            candidate
            for rank, candidate in enumerate(step.candidates)
            if rank < _LISTED_CANDIDATES
            or candidate.id in marks
            or candidate.future_entropy is not None
        ]
        for candidate in shown:
            figures = (candidate.p, candidate.future_entropy, self._score(candidate, step.alpha))
            cells = "".join("      -" if x is None else f"{x:7.3f}" for x in figures)
            line = f"  {marks.get(candidate.id, ' ')} {candidate.text!r:<30}{cells}"
            style = _level(candidate.future_entropy) if out.has_colour else None
            lines.append(out.styled(line, style))
        if rest := len(step.candidates) - len(shown):
            lines.append(f"    and {rest} more")
        return "\n".join(lines) + "\n"

    def _score(self, candidate: Candidate, alpha: float) -> float | None:
        if candidate.future_entropy is None:
            return candidate.p if alpha == -1 else None
        weight = future_weight(self.settings, candidate.future_entropy)
        return float(candidate.p ** (1 - max(0, alpha)) * weight ** (1 - max(0, -alpha)))


class _Printer:
    def __init__(self, out: TextIO) -> None:
        is_wanted = out.isatty() and os.environ.get("TERM") != "dumb"
        is_wanted = is_wanted or bool(os.environ.get("FORCE_COLOR"))
        self.has_colour = is_wanted and not os.environ.get("NO_COLOR")
        colorama.just_fix_windows_console()  # Otherwise a Windows console prints the colour codes.
        self._out = out
        self._is_mid_line = False

    def token(self, token: Token, style: _Style | None) -> None:
        is_changed = token.step.token_id != token.step.plain_token_id
        text = printable(token.text)
        if word := text.strip():
            before, _, after = text.partition(word)
            text = before + self.styled(word, style, is_marked=is_changed) + after
        elif is_changed and text:
            text = self.styled("↵" if "\n" in text else "·", style, is_marked=True) + text
        self.write(text)

    def styled(self, text: str, style: _Style | None, *, is_marked: bool = False) -> str:
        if not self.has_colour:
            return (f"[{text}]" if is_marked else text) + (style[1] if style else "")
        codes = (["4"] if is_marked else []) + ([f"38;5;{style[0]}"] if style else [])
        return f"\x1b[{';'.join(codes)}m{text}\x1b[0m" if codes else text

    def write(self, text: str) -> None:
        if text:
            print(text, end="", file=self._out, flush=True)
            self._is_mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self._is_mid_line:
            self.write("\n")


def _chosen(step: Step) -> Candidate:
    return next(candidate for candidate in step.candidates if candidate.id == step.token_id)


def _level(entropy: float | None) -> _Style | None:
    styles = list(_LEVELS.values())
    return None if entropy is None else styles[min(int(entropy * len(styles)), len(styles) - 1)]
