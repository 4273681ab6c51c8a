"""What an entry of saved plans holds: one path of segments, and the sizes and settings that it serves."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from claret.cl_kernels.codegen.launch import JoinedProgram
from claret.runtime.execution.dynamic_shapes import Settings, Specialization
from claret.runtime.execution.graph_breaks import Segment
from claret.runtime.execution.replay import Feeds, HostReplay
from claret.runtime.execution.saved_plans import Entry, SavedPlans
from claret.runtime.execution.state import StateStore
from claret.runtime.plan import Plan
from claret.symbolic import ShapeEnv

_PATH, _GUARDS, _LINES = range(3)  # an entry's values


class SavedPath(NamedTuple):
    plans: tuple[Plan, ...]
    guards: tuple[str, ...]  # of the segments
    choices: tuple[Hashable, ...]  # the guards' values
    programs: tuple[JoinedProgram, ...]  # which later plans may use too


def save_path(
    saved: SavedPlans,
    key: str,
    segments: Sequence[Segment],
    choices: Sequence[Hashable],
    programs: Sequence[JoinedProgram],
    specialization: Specialization | None,
) -> None:
    plans = tuple(segment.replay.plan for segment in segments)
    used = {call.name for plan in plans for call in plan.calls()}
    own = tuple(program for program in programs if program.name in used)
    path = plans, tuple(segment.guard for segment in segments), tuple(choices), own
    if not specialization:
        saved.save(key, None, path)
        return
    env, settings = specialization.env, specialization.settings
    guards = env.traced, settings and (settings.replay.plan, settings.expected)
    saved.save(key, (env.sizes, settings and settings.expected), path, guards, env.lines)


def read_path(entry: Entry, env: ShapeEnv | None) -> SavedPath | None:
    return SavedPath(*fields) if (fields := entry.value(_PATH, env)) else None


def serving_entries(
    saved: SavedPlans, key: str, wanted: Specialization, inputs: Feeds, store: StateStore
) -> Iterator[tuple[Entry, Specialization]]:
    """Only the plan that a trace at these sizes would make serves, so the cache never changes a result's bits."""
    sizes = wanted.env.sizes
    for entry in saved.entries(key, likeliest=(sizes, None)):
        env = ShapeEnv(())
        if not (guards := entry.value(_GUARDS, env)):
            continue
        traced, settings = guards
        env.restore(traced, functools.partial(entry.value, _LINES, env))
        if env.resize(sizes) or any(env.values[at] != traced.values[at] for at in traced.steering):
            continue
        found = Specialization(wanted.dynamic_signature, env)
        if settings:
            found.settings = Settings(HostReplay(settings[0], env, [], store), settings[1])
        if not (found.settings and found.settings.change_in(inputs)):
            yield entry, found
