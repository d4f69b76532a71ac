"""The command's flags. A wrong one gets one line that says what would be right."""

import argparse
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NoReturn

import policysample
from policysample import envs
from policysample.agents import ppo

_MAX_ENVS = 65536


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"policysample: {' '.join(message.split())}\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options, or an exit with status 2."""
    parser = _Parser(prog="policysample", description=policysample.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=policysample.__version__)
    train = parser.add_subparsers(required=True).add_parser(
        "train",
        help="train an agent",
        description="Train an agent, and write metrics.csv, curve.png and summary.json.",
        allow_abbrev=False,
    )
    train.add_argument("agent", choices=["ppo"])
    train.add_argument("env", choices=envs.names())
    flags = [
        train.add_argument(
            "--seed",
            type=_whole_number(0, 2**64 - 1),
            default=0,
            metavar="N",
            help="decides every random draw (default: %(default)s)",
        ),
        train.add_argument(
            "--steps",
            type=_whole_number(1, ppo.MAX_STEPS),
            default=ppo.Config.total_steps,
            metavar="N",
            help="environment steps, rounded up to whole updates (default: %(default)s)",
        ),
        train.add_argument(
            "--num-envs",
            type=_whole_number(1, _MAX_ENVS),
            default=ppo.Config.num_envs,
            metavar="N",
            help="environments that run side by side (default: %(default)s)",
        ),
        train.add_argument(
            "--out",
            type=_folder,
            metavar="DIR",
            help="where the files go (default: a new folder under runs/)",
        ),
        train.add_argument("--overwrite", action="store_true", help="replace a run in --out"),
    ]
    options, unknown = parser.parse_known_args(argv)
    if unknown:
        choices = ", ".join(flag.option_strings[0] for flag in flags)
        parser.error(f"unknown argument {unknown[0]!r} (choose from {choices})")
    return options


def _whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        try:
            number = Decimal(text)  # Takes 1e6 and 1_000_000, and keeps a 64-bit seed exact.
            if lowest <= number <= highest and number == int(number):
                return int(number)
        except ArithmeticError:
            pass
        raise argparse.ArgumentTypeError(
            f"must be a whole number from {lowest} to {highest}, got {text!r}"
        )

    return convert


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must name a folder, got ''")
    return Path(text).expanduser()
