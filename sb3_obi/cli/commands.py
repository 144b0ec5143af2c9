"""The commands of ``sb3-obi``. Each imports what is slow only when it runs, so that help is quick."""

import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click

import sb3_obi
from sb3_obi.common.extras import require

_SAFETY = "An SB3 zip runs code when it is loaded: use only files that you trust."
_METRICS = "What is summed: reward, return (as Monitor records it), length, success, or a key of info."
_SHARED_OPTIONS = (
    click.option("--stochastic", is_flag=True, help="Judge a model's sampled actions, not its deterministic ones."),
    click.option("--vec-normalize", metavar="FILE", help="A model's VecNormalize statistics, if not beside it."),
    click.option("--horizon", type=int, help="The most steps of an episode that count. Default: the env's limit."),
    click.option("--confidence-level", type=float, default=0.95, show_default=True),
    click.option("--seed", type=int, default=0, show_default=True),
    click.option("--jobs", "n_jobs", type=int, help="Share the work among this many processes."),
    click.option("--json", "as_json", is_flag=True, help="Print only JSON, with null for infinities."),
)
_ESTIMATE_OPTIONS = (
    click.option("--env", metavar="ID", help="Run this Gymnasium env."),
    click.option("--log", multiple=True, metavar="FILE", help="Read a CSV or Parquet file, or minari:ID; may repeat."),
    click.option("--epsilon", type=float, help="With --env, act ε-greedily instead of as the policy does."),
    click.option("--steps", "--n-steps", "n_steps", type=int, help="Default: 100,000 in an env, or the whole log."),
    click.option(
        "--episodes", "n_episodes", type=int, help="With --env, play this many of each policy, on shared seeds."
    ),
    click.option("--metric", help=f"{_METRICS} Default: reward."),
    click.option("--precision", type=float, help="Stop early once the interval is within ± this."),
    click.option("--gamma", type=float, help="The discount; 1 for the plain return. Default: the model's, or 0.99."),
    click.option("--column", multiple=True, metavar="OURS=YOURS", help="Rename a column; list several with commas."),
    click.option(
        "--ends",
        type=click.Choice(["real", "cut", "bandit"]),
        help="What a log's last rows are, if it has no end flag.",
    ),
    click.option("--return-range", type=(float, float), metavar="LOW HIGH", help="The returns that are possible."),
    click.option("--markov", is_flag=True, default=None, help="State that an observation holds all that matters."),
    click.option("--stationary", is_flag=True, default=None, help="State that the env never changed during the log."),
    *_SHARED_OPTIONS,
)


def _add_options(options: Sequence[Any], command: Any) -> Any:
    for option in reversed(options):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(package_name="sb3_obi")
@click.pass_context
def cli(context: click.Context) -> None:
    """How good is a policy, and how sure can you be?"""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@cli.command(epilog=_SAFETY)
@click.argument("policy")
@partial(_add_options, _ESTIMATE_OPTIONS)
def evaluate(policy: str, as_json: bool, **options: Any) -> None:
    """Estimate a policy's value, with an interval.

    POLICY is an SB3 zip, a Q-table or an action for each state as .npy, or column:NAME for a log's own advice.
    """
    (estimate,) = _estimates([policy], **options).values()
    _print(as_json, estimate, estimate)


@cli.command(epilog=_SAFETY)
@click.argument("policies", nargs=-1, required=True)
@partial(_add_options, _ESTIMATE_OPTIONS)
def compare(policies: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Compare two or more policies on the same data.

    Each is as for evaluate; with --log, also the word "behavior", for what was really done. For two,
    --json prints the first minus the second; for more, a list of every difference, which all hold at once.
    """
    if len(set(policies)) != len(policies) or len(policies) < 2:
        raise click.UsageError("compare needs at least two policies, each given once")
    estimates = _estimates(policies, **options)
    if len(estimates) == 2:
        difference = sb3_obi.compare(*estimates.values())
        _print(as_json, difference, f"{estimates}\n{difference}")
    else:
        _print(as_json, list(sb3_obi.rank(estimates)), estimates)


@cli.command(epilog=_SAFETY)
@click.argument("policies", nargs=-1, required=True)
@click.option("--env", metavar="ID", required=True, help="Run this Gymnasium env.")
@click.option("--tolerance", type=float, default=0.0, help="How far below the very best the winner may be.")
@click.option("--episodes", "n_episodes", type=int, default=1000, show_default=True, help="The most that each plays.")
@click.option("--metric", default="return", show_default=True, help=_METRICS)
@partial(_add_options, _SHARED_OPTIONS)
def select(
    policies: tuple[str, ...], stochastic: bool, vec_normalize: str | None, as_json: bool, **options: Any
) -> None:
    """Find the best policy, from as few episodes as possible.

    POLICIES are folders of checkpoints, SB3 zips or .npy Q-tables.
    """
    from sb3_obi.runs.select_best import checkpoints_in

    paths = [str(path) for given in policies for path in (checkpoints_in(given) if Path(given).is_dir() else [given])]
    with redirect_stdout(sys.stderr):
        found = sb3_obi.select_best({path: _policy(path, stochastic, vec_normalize) for path in paths}, **options)
    summary = {name: getattr(found, name) for name in ("best", "rivals", "order", "n_steps", "estimates")}
    _print(as_json, summary, found)


@cli.command()
@click.option("--logdir", default="runs", show_default=True, help="Where TensorBoard's files go.")
@click.option("--steps", type=click.IntRange(1), default=40_960, show_default=True)
def demo(logdir: str, steps: int) -> None:
    """Train and evaluate policies whose exact values are known."""
    from sb3_obi.cli.demo import run

    run(logdir, steps, tensorboard=shlex.quote(str(Path(sys.executable).with_name("tensorboard"))))


def _print(as_json: bool, data: object, text: object) -> None:
    from sb3_obi.reporting.tables import to_json

    click.echo(to_json(data) if as_json else text)


def _policy(path: str, stochastic: bool, vec_normalize: str | None) -> Any:
    """Return the policy that an argument names."""
    if path == "behavior":
        return path
    if path.startswith("column:"):
        return sb3_obi.Column(path.removeprefix("column:").split(","))
    if not path.lower().endswith(".npy"):
        return sb3_obi.ModelPolicy(path, not stochastic, vec_normalize)
    if stochastic or vec_normalize:
        raise click.UsageError("--stochastic and --vec-normalize apply only to SB3 models")
    import numpy as np

    from sb3_obi.policies.conversion import as_policy

    with open(path, "rb") as file:
        try:
            return as_policy("it", np.lib.format.read_array(file))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a Q-table or an array of actions saved by numpy.save: {error}") from error


def _log(name: str) -> Any:
    """Return the log that an argument names."""
    if name.startswith("minari:"):
        return require("minari", "minari").load_dataset(name.removeprefix("minari:"))
    return Path(name)


def _estimates(
    paths: Sequence[str],
    env: str | None,
    log: tuple[str, ...],
    epsilon: float | None,
    stochastic: bool,
    vec_normalize: str | None,
    column: tuple[str, ...],
    **keywords: Any,
) -> Any:
    """Evaluate the policies at these paths, as the options of ``evaluate`` and ``compare`` ask."""
    if (env is None) != bool(log):
        raise click.UsageError("give either --env or --log")
    if log and epsilon is not None:
        raise click.UsageError("--epsilon applies only to --env; a log gives its own behaviour, as action_prob")
    if env is not None and "behavior" in paths:
        raise click.UsageError("the policy 'behavior' needs --log")
    if not all("=" in pair for pair in column):
        raise click.UsageError("--column must look like reward=payoff")
    columns = {ours: yours.split(",") for ours, yours in (pair.split("=", 1) for pair in column)}

    # Envs and models may print, and stdout is for the result alone.
    with redirect_stdout(sys.stderr):
        policies = {path: _policy(path, stochastic, vec_normalize) for path in paths}
        behavior = None
        if epsilon is not None:
            behavior = {
                path: sb3_obi.EpsilonGreedy(getattr(each, "q_table", each), epsilon) for path, each in policies.items()
            }
        logs = list(map(_log, log))
        source = logs[0] if len(logs) == 1 else logs or env
        return sb3_obi.evaluate_policies(policies, source, behavior, columns=columns or None, **keywords)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. An error is printed as one line."""
    try:
        with warnings.catch_warnings():
            # A warning that comes just before an error would make two lines of one mistake.
            warnings.filterwarnings("ignore", module="gymnasium")
            return cli.main(arguments, "sb3-obi", standalone_mode=False) or 0
    except click.Abort:
        return 130
    except Exception as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        expected = isinstance(error, click.ClickException | ValueError | TypeError | OSError | ImportError)
        click.echo(f"sb3-obi: {'' if expected else f'{type(error).__name__}: '}{' '.join(message.split())}", err=True)
        return 2 if isinstance(error, click.UsageError) else 1
