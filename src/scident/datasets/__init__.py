"""Public screens, and simulated ones with a known answer."""

from ._demo import demo_screen
from ._demo_lanes import write_demo_lanes
from ._kang import kang_2018
from ._norman import norman_2019
from ._simulator import simulate, simulate_groups
from ._spike_in import spike_in_screen

__all__ = [
    "demo_screen",
    "kang_2018",
    "norman_2019",
    "simulate",
    "simulate_groups",
    "spike_in_screen",
    "write_demo_lanes",
]
