"""The `leadline` command. Commands import what they need when they run, so that `--help` is instant."""

import io
import signal
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import leadline
from leadline.cli import data, demo, forecast, paper, plasticity, research, runs, system, trading
from leadline.runtime.messages import LeadlineError, LeadlineWarning, note, printable, without_passwords
from leadline.runtime.termination import unwinding_on_sigterm


class _RedactingGroup(TyperGroup):
    """Hides passwords and control characters in Typer's usage errors, which repeat the arguments."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = printable(without_passwords(message))
            raise


app = typer.Typer(cls=_RedactingGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    demo.demo,
    data.inspect,
    data.prepare,
    data.table,
    data.cache,
    forecast.train,
    forecast.evaluate,
    forecast.predict,
    forecast.export,
    trading.backtest,
    paper.paper,
    research.validate,
    research.tune,
    runs.report,
    runs.compare,
    forecast.blend,
    system.doctor,
    plasticity.plasticity,
):
    app.command()(command)
app.add_typer(trading.agent_app, name="agent")
app.add_typer(runs.models_app, name="models")
app.add_typer(system.kernels_app, name="kernels")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"leadline {leadline.__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


@app.callback()
def _options(version: Version = False) -> None:
    """Order-book price forecasts, with a baseline beside every score. Start with: leadline demo"""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is, for a name that the locale cannot spell
    with unwinding_on_sigterm(lambda: sys.exit(128 + signal.SIGTERM)), warnings.catch_warnings():
        warnings.simplefilter("always", LeadlineWarning)
        warnings.showwarning = lambda message, *_, **__: print(printable(f"Warning: {message}"), file=sys.stderr)
        try:
            app(arguments, prog_name="leadline")
        except (LeadlineError, OSError, MemoryError) as error:
            note(f"Error: {'not enough memory. ' if isinstance(error, MemoryError) else ''}{error}")
            sys.exit(2)
