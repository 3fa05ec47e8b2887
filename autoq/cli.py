"""The command line. Heavy imports wait until a command needs them, so that help and config errors come at once."""

import io
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from autoq import __version__
from autoq.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

BAD_INPUT, NOT_MET = 2, 3

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config; autoq init writes one.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="The output folder of a finished run.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class Format(StrEnum):
    autoq = "autoq"
    engine = "engine"
    onnx = "onnx"
    torch_export = "torch.export"
    torchscript = "torchscript"


@contextmanager
def _command(as_json: bool = False) -> Iterator[None]:
    """Bad input ends in a message, and stdout is kept for the result."""
    sys.path.append(str(Path.cwd()))  # for a factory named as package.module:function
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            yield
    except (InputError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        if as_json:
            typer.echo(json.dumps({"error": str(error)}))
        raise typer.Exit(BAD_INPUT) from None


def _show(facts: Any, as_json: bool, in_words: Callable[[], None], met: bool = True) -> None:
    if as_json:
        typer.echo(json.dumps(facts, indent=1))
    else:
        in_words()
    if not met:
        raise typer.Exit(NOT_MET)


def _config(path: Path, overrides: list[str] | None) -> Any:
    from autoq.config_file import read_config

    sys.path.append(str(path.parent.resolve()))
    return read_config(path, overrides or ())


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"autoq {__version__}")
        raise typer.Exit


@app.callback()
def main(version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True)] = False) -> None:
    """Find the fastest int8 version of a PyTorch model that keeps an accuracy budget.

    Exit status: 0 on success, 2 for bad input, 3 when no model keeps the budgets and limits and beats float.
    """
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a console that is not UTF-8 lacks some of what is printed


@app.command()
def init(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or folder, or file.py:function.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The config to write.")] = Path("config.yaml"),
    trust: Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")] = False,
) -> None:
    """Write a config to start from."""
    with _command():
        from autoq.commands.init import write_config

        advice = write_config(model, output, trust)
    typer.echo(advice)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from autoq.config import Config

    typer.echo(json.dumps(Config.model_json_schema(), indent=1))


@app.command()
def doctor(as_json: Json = False) -> None:
    """Show this machine's kernels and runtimes, and the speed-up to expect."""
    with _command(as_json):
        from autoq.commands import doctor

        facts = doctor.examine()
    _show(facts, as_json, lambda: doctor.show(facts))


@app.command()
def inspect(config: ConfigFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """List each layer with its type, shape, share of the time and choices."""
    with _command(as_json):
        settings = _config(config, overrides)
        from autoq.commands import inspect

        facts = inspect.describe(settings)
    _show(facts, as_json, lambda: inspect.show(facts))


@app.command()
def tune(
    config: ConfigFile,
    overrides: Overrides = None,
    worker: Annotated[bool, typer.Option("--worker", help="Only add trials to the shared study.")] = False,
    as_json: Json = False,
) -> None:
    """Search, judge and deliver. Run it again to go on with an unfinished study."""
    began = time.monotonic()
    with _command(as_json):
        settings = _config(config, overrides)
        from autoq.measure.timing_lock import TimingLock

        with TimingLock(settings.storage).working():  # importing and loading are work that would disturb a timing
            import autoq.tuner as tuner
            from autoq.commands import runs

            job = runs.prepare(settings)
        if worker:
            facts: dict[str, Any] = {"trials": tuner.work(job, began)}
        else:
            result = tuner.tune(job, began)
            facts = runs.write(result, settings, Path(settings.output))
    if worker:
        advice = f"The study has {facts['trials']} trials. Run the same command without --worker for the verdict."
        _show(facts, as_json, lambda: typer.echo(advice))
    else:
        _show(facts, as_json, lambda: runs.show(result, facts), met=result.verdict != "missed")


@app.command()
def deliver(
    run: RunFolder,
    trial: Annotated[int, typer.Option(help="The trial's number, as in trials.csv and MLflow.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, RUN/trial-N.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Deliver another trial of a finished run, with its own verdict."""
    with _command(as_json):
        import autoq.tuner as tuner
        from autoq.commands import runs

        settings, _ = runs.reopen(run, overrides or [], trial, needs_study=True)
        result = tuner.deliver(runs.prepare(settings), trial)
        facts = runs.write(result, settings, output or run / f"trial-{trial}")
    _show(
        facts, as_json, lambda: runs.show(result, facts), met=result.verdict != "missed" and facts["improves_on_float"]
    )


@app.command()
def export(
    run: RunFolder,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file or folder to write.")],
    kind: Annotated[Format, typer.Option("--format")] = Format.autoq,
    trial: Annotated[int | None, typer.Option(help="By default, the delivered one.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a trial of a finished run in another format, and check the file's outputs."""
    with _command(as_json):
        from autoq.commands.export import export_trial

        facts = export_trial(run, overrides or [], trial, kind.value, output)
    _show(facts, as_json, lambda: typer.echo(facts["summary"]))


@app.command()
def verify(
    saved: Annotated[Path, typer.Argument(help="The folder of a saved model or an exported engine.")],
    config: ConfigFile,
    overrides: Overrides = None,
    min_speedup: Annotated[
        float | None, typer.Option(min=0, help="The least speed-up that passes: 1, or 0 if tuned for size.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a saved model's budget and speed, on this machine and the config's holdout."""
    with _command(as_json):
        settings = _config(config, overrides)
        from autoq.commands.verify import check

        facts = check(saved, settings, min_speedup)
    _show(facts, as_json, lambda: typer.echo(facts["summary"]), met=facts["passed"])
