"""The public names, signatures, flags and settings. After adding to them on purpose: python tests/test_public.py"""

import inspect
import json
from pathlib import Path

import typer

import leadline
from leadline.cli import app
from leadline.research.experiment import CONFIG_TYPES
from leadline.runs.settings import as_mapping

PINNED = Path(__file__).with_name("public.json")
# The public members of each class, which the pages under docs/reference list.
MEMBERS = {
    "Market": "symbol kind tick_size lot_size synthetic ts mid summary extra_features between to_arrow to_pandas "
    "to_polars trades features labels plot with_features with_market",
    "Forecaster": "horizons symbols extra_features metrics predict evaluate stream stream_batch",
    "Agent": "metrics observation_names act reset gym_env",
    "Backtest": "metrics fills orders equity sweep",
    "UserStrategy": "with_params",
    "Paper": "step step_bar replay warm_up end_segment settle_funding save_state restore_state position net_pnl fees "
    "funding status ts extra_features",
    "Step": "orders fills",
    "Order": "ts action order side qty type price reason",
    "Fill": "ts side price qty fee liquidity order reason",
    "Context": "names inputs width history branches",
    "Lesson": "batch features values",
    "Batch": "observation later actions returns discounts",
    "Encoder": "encode",
    "ExtraLoss": "loss",
    "ReplayTransform": "transform",
    "Result": "snapshots sampled_trace final_trace delta_after timing audit",
    "Stream": "step step_bar reset warm_up save_state restore_state horizons extra_features p_move expected_move "
    "status",
    "BatchStream": "step step_bar reset warm_up extra_features p_move expected_move status",
}


def signature_text(thing):
    if not inspect.isfunction(thing):
        return ""
    signature = inspect.signature(thing)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def python_names():
    from leadline.agents.components.base import Context, Lesson
    from leadline.agents.experience.replay import Batch
    from leadline.forecast.live.batch import BatchStream
    from leadline.forecast.live.stream import Stream
    from leadline.trading.own_strategy.definition import UserStrategy
    from leadline.trading.paper_steps import Fill, Order, Step

    modules = leadline, leadline.plasticity
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    returned = Stream, BatchStream, Step, Order, Fill, Context, Lesson, Batch, UserStrategy
    for kind in filter(inspect.isclass, {*exported.values(), *returned}):
        for name in MEMBERS.get(kind.__name__, "").split():
            assert hasattr(kind, name) or f".{name}" in (source := inspect.getsource(kind)) or f" {name}:" in source
            yield f"{kind.__name__}.{name}{signature_text(getattr(kind, name, None))}"
    yield from (name + signature_text(value) for name, value in exported.items())


def commands(command, name):
    flags = (flag for parameter in command.params for flag in parameter.opts if flag.startswith("-"))
    yield " ".join([name, *sorted(flags)])
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def interface():
    return {
        "python": sorted(python_names()),
        "commands": sorted(commands(typer.main.get_command(app), "leadline")),
        "settings": sorted({name for config in CONFIG_TYPES.values() for name in as_mapping(config())}),
    }


def test_public_interface_is_the_pinned_one():
    assert interface() == json.loads(PINNED.read_text())


if __name__ == "__main__":
    PINNED.write_text(json.dumps(interface(), indent=1) + "\n")
