"""`--help` with the options that most people need, and `--help-all` with every one."""

from typing import Any

from typer.core import TyperCommand

_SAMPLING = "preset max_tokens temperature alpha seed style banned_strings_file"
_MODEL = "model n_ctx n_gpu_layers draft_model"
COMMON_OPTIONS = {
    "generate": f"prompt_file prompts system raw suffix_file trace as_json context_shift direction "
    f"{_SAMPLING} {_MODEL}",
    "chat": f"system trace prompt_cache {_SAMPLING} {_MODEL}",
    "serve": "host port api_key parallel cors_origin whole_presets prompt_cache "
    f"{_SAMPLING} {_MODEL}",
    "tune": "out grid prompts suite books raw report_only ballots verdicts rivals seeds judge "
    "preset max_tokens model n_ctx",
    "profile": "out baseline prompts texts language as_json model",
    "bench": "method top_k tokens repeats context as_json model threads n_gpu_layers draft_model",
}


class GroupedHelp(TyperCommand):
    """Lists options under their `rich_help_panel`. Only `--help-all` shows the epilog."""

    _shows_all = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._shows_all = "--help-all" in args or self.name not in COMMON_OPTIONS
        ctx.help_option_names = ["-h", "--help", "--help-all"]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        common = COMMON_OPTIONS.get(self.name or "", "").split()
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            is_argument = parameter.param_type_name == "argument"
            is_shown = is_argument or self._shows_all or parameter.name in common
            if is_shown and (record := parameter.get_help_record(ctx)):
                title = "Arguments" if is_argument else getattr(parameter, "rich_help_panel", None)
                name = str(parameter.name) if is_argument else record[0]
                groups.setdefault(title or "Options", []).append((name, record[1]))
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self._shows_all:
            super().format_epilog(ctx, formatter)
        else:
            formatter.write_paragraph()
            formatter.write_text("--help-all lists every option.")
