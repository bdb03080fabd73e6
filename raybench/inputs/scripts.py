"""Plans the comparisons of `--script`: its task, its arms, and a place for each of their knobs."""

import hashlib
import math
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from raybench import ids, limits
from raybench.errors import InputError, suggest
from raybench.execution import machine
from raybench.inputs.descriptions import with_file_hashes
from raybench.inputs.generated import save_generated
from raybench.inputs.options import Options
from raybench.inputs.script_arms import Project, Version
from raybench.lake.lake import chosen_location
from raybench.plugins.description import SCRIPT, Arm, Code, TrackDescription, TrainerDescription
from raybench.protocol.outcome import Role
from raybench.protocol.plan import Plan, Space, make_plan
from raybench.scripts import command, trees
from raybench.scripts.constants import constants_in, numbers_in
from raybench.scripts.description import ScriptArm, ScriptTask, ScriptVersion
from raybench.scripts.packages import packages_of
from raybench.scripts.scores import compiled_regex
from raybench.scripts.untracked import SOURCE, is_under


def script_comparer(
    words: Sequence[str], options: Options
) -> tuple[TrackDescription, Callable[[str], tuple[TrackDescription, Arm, Arm, Plan]]]:
    """Return the task, and a function from one of `words` to its task, baseline, idea and plan."""
    limits.COMPARISONS.check(len(words), "The sweep")
    against = options.against or "HEAD"
    lake = os.path.abspath(chosen_location(options.lake))
    project = Project(Path(options.folder or "."), [*words, against, lake])
    planner = ScriptPlanner(project, options, against)
    baseline = planner.arm(planner.base, "baseline")

    def compare(word: str) -> tuple[TrackDescription, Arm, Arm, Plan]:
        if word == against:
            raise InputError(f"{word} is the name of both arms.", "Name the baseline with --against.")
        version = project.version(word, planner.base, planner.task.script)
        idea = planner.arm(version, "idea")
        track = replace(planner.track, warnings=tuple(planner.warnings(version, idea, baseline)))
        return track, baseline, idea, make_plan(track, baseline, idea, options.grids(), rivals=True)

    return planner.track, compare


class ScriptPlanner:
    """Holds what all the arms of a script share."""

    def __init__(self, project: Project, options: Options, against: str | Version) -> None:
        assert options.script and options.metric
        self._project, self._options = project, options
        words = [self._from_root(word) for word in command.split_command(options.script)]
        script = command.script_among(words, project.prefix, project.working_tree)
        self.base = project.version(against, None, script) if isinstance(against, str) else against
        if options.metric_regex:
            compiled_regex(options.metric_regex)
        self.task = ScriptTask(
            str(project.root),
            project.prefix,
            words,
            dict(map(self._variable, options.env)),
            script or command.script_among(words, project.prefix, self.base.tree),
            options.metric,
            options.test_metric,
            options.metric_regex,
            options.metric_file and self._metric_file(options.metric_file),
            [self._kept_seed(place) for place in options.keep_seed],
            self._threads(),
            max(1, math.ceil(options.gpus_per_trial or 1)),
            *project.data_files(),
        )
        self._protected = [self._protected_path(path) for path in options.protect]
        self._hashes = trees.ContentHashes(project.root)
        self._base_hashes = self._hashes.of(self.base.tree)
        self._base_archive = _saved_archive(self.base.tree)
        self.track = self._describe_task()

    @cached_property
    def _checkout(self) -> str:
        """A regular expression for the absolute path of the checkout."""
        roots = {
            str(self._project.root),
            os.path.abspath(os.path.join(self._options.folder or ".", self._up())),
        }
        return rf"(?<![\w./~}}-])(?:{'|'.join(map(re.escape, roots))})(?![\w.@+-])"

    def _from_root(self, text: str) -> str:
        """Make an absolute path into the checkout lead into the run's copy, or the arms would not differ."""
        return re.sub(self._checkout, "{root}", text)

    def _up(self) -> str:
        return os.path.relpath(self._project.root, self._project.folder)

    def _variable(self, setting: str) -> tuple[str, str]:
        name, equals, value = setting.partition("=")
        if not (equals and name.isidentifier()):
            raise InputError(f"--env {setting} cannot be read.", "Write --env NAME=VALUE.")
        return name, self._from_root(value)

    def _metric_file(self, name: str) -> str:
        name = self._from_root(name)
        if os.path.isabs(name) or posixpath.normpath(f"{self._project.prefix}/{name}").startswith(".."):
            raise InputError(
                f"--metric-file {name} lies outside the project, where all runs would share it.",
                "Give a path inside it, or one that starts with {dir}.",
            )
        return name

    def _kept_seed(self, place: str) -> list[str]:
        """Return the file and the text of a line, by which it is found in arms whose lines have moved."""
        file, _, number = place.rpartition(":")
        name = self._project.inside(file)
        blob = self._project.working_tree.get(name) or self.base.tree.get(name)
        lines = blob.content.decode(errors="replace").split("\n") if blob else []
        if not (number.isdecimal() and 1 <= int(number) <= len(lines) and lines[int(number) - 1].strip()):
            raise InputError(
                f"--keep-seed {place} is no line of code.", "Write FILE:LINE, as in train.py:12."
            )
        return [name, lines[int(number) - 1].strip()]

    def _protected_path(self, path: str) -> str:
        name = self._project.inside(path)
        if not any(is_under(file, [name]) for file in self.base.tree):
            raise InputError(
                f"--protect {path} is not among the files of {self.base.name}.",
                "Name a tracked file or folder. Untracked data is the same for all arms.",
            )
        return name

    def _threads(self) -> int | None:
        options = self._options
        if options.cpus_per_trial or not options.workers:
            return options.cpus_per_trial
        return 1 if options.cluster or options.address else max(1, machine.cores() // options.workers)

    def _describe_task(self) -> TrackDescription:
        task, options, project = self.task, self._options, self._project
        environment = os.environ | task.env
        program = task.words[0].replace("{root}", task.root)
        elsewhere = options.cluster or options.address
        if not (
            elsewhere or "/" in program or command.find_program(program, str(project.folder), environment)
        ):
            raise InputError(
                f"There is no program {program} on the PATH.", "Install it, or activate its environment."
            )
        uses_python = any(name.endswith(".py") for name in (*self.base.tree, *project.working_tree))
        packages = packages_of(task.words, str(project.folder), task.root, environment) if uses_python else []
        files = {self._data_path(path): "" for path in options.file}
        identity = ids.script_task_hash(task, bool(options.lower_is_better), packages)
        description = TrackDescription(
            name=posixpath.basename(task.script or task.words[0]),
            doc="",
            code=Code(task.as_source(), "", {}, task.root, files),
            training_hash=identity,
            checks_hash=identity,
            model_name="the script's own model",
            metric_name=task.test_metric or task.metric,
            lower_is_better=bool(options.lower_is_better),
            sampling=None,
            epochs=1,
            batch_size=1,
            grid={},
            knobs=numbers_in(self.base.tree[task.script].content) if task.script in self.base.tree else {},
        )
        return with_file_hashes(description)

    def _data_path(self, path: str) -> str:
        if not os.path.exists(self._project.folder / os.path.expanduser(path)):
            raise InputError(f"--file names {path}, which does not exist.", "Check the path.")
        name, expanded = self._project.inside(path), os.path.expanduser(path)
        return expanded if os.path.isabs(expanded) and name.startswith("..") else name

    def arm(self, version: Version, role: Role) -> Arm:
        grids, task, base = self._options.grids(), self.task, self.base.tree
        space = {**grids.both, **getattr(grids, role)}
        constants = self._check_places(version, space)
        self._check_files(version)
        hashes = self._hashes.of(version.tree)
        changed = sorted(n for n in hashes.keys() | base.keys() if hashes.get(n) != self._base_hashes.get(n))
        own = {name: blob for name, blob in version.tree.items() if blob != base.get(name)}
        archives = {path.name: path for path in (self._base_archive, *([_saved_archive(own)] if own else []))}
        deleted = sorted(base.keys() - version.tree.keys())
        stored = ScriptVersion(
            list(archives), deleted, version.settings, version.commit or self._project.head or ""
        )
        files = {name: name.partition(".")[0] for name in archives}
        identity = ids.script_arm_hash(hashes, version.settings)
        # A setting changes the script too, if it goes to a constant and differs from the baseline's.
        rewrites = any(version.settings.get(knob) != self.base.settings.get(knob) for knob in constants)
        touched = {*changed, *filter(None, [task.script] * rewrites)}
        description = ScriptArm(
            name=version.name,
            doc="",
            code=Code(stored.as_source(), SCRIPT, {}, str(save_generated(archives)), files),
            training_hash=identity,
            checks_hash=identity,
            track="",
            space=space,
            hooks=(),
            chained=(),
            predictions=(),
            trainer=TrainerDescription(task.metric, self.track.lower_is_better, None, None),
            diff=trees.unified_diff(base, version.tree, changed),
            changed=tuple(changed),
            protected=tuple(sorted(name for name in touched if is_under(name, self._protected))),
        )
        return Arm(version.name, (description,))

    def _check_places(self, version: Version, space: Space) -> set[str]:
        """Refuse a knob with no place, or a placeholder with no knob. Return those for constants."""
        task, knobs = self.task, {*space, *version.settings}
        placed = command.placeholders([*task.words, *task.env.values()])
        for knob in sorted(space.keys() & version.settings.keys()):
            raise InputError(f"{knob} is both set by {version.name} and in --grid.", "Set it or tune it.")
        for knob in sorted(knobs & command.GIVEN_BY_RAYBENCH):
            raise InputError(
                f"{{{knob}}} is filled in by raybench, so it cannot be a knob.", "Rename the knob."
            )
        wanted = placed | command.placeholders([task.metric_file or ""])
        for name in sorted(wanted - knobs - command.GIVEN_BY_RAYBENCH):
            raise InputError(
                f"The arm {version.name} gives no value for {{{name}}}.",
                f"Tune it with --grid {name}=A,B, or set it in both arms, as in {name}=A --against {name}=B.",
            )
        knobs |= self._options.design().tune_at.keys()
        is_python = task.script in version.tree and task.script.endswith(".py") and knobs - placed
        constants = constants_in(version.tree[task.script].content) if task.script and is_python else {}
        for knob in sorted(knobs - placed - constants.keys()):
            known = f" {suggest(knob, [*constants, *placed])}" if constants or placed else ""
            raise InputError(
                f"The knob {knob} has no place in {version.name}: the command has no {{{knob}}}, "
                f"and {task.script or 'it'} no top-level Python constant of that name.",
                f"Add one, or tune it in one arm alone with --grid idea.{knob}=A,B.{known}",
            )
        return knobs - placed

    def _check_files(self, version: Version) -> None:
        if self.task.script and self.task.script not in version.tree:
            raise InputError(
                f"{version.name} has no {self.task.script}.", "Commit the script, so that both arms have it."
            )
        script = version.tree.get(self.task.script or "")
        goes_back = rf"""(?m)^[^#\n]*\b(?:cd|pushd|chdir)[ (]+["']?{self._checkout}"""
        if script and re.search(os.fsencode(goes_back), script.content):
            raise InputError(
                f"{self.task.script} changes to {self._project.root}, so all arms would run the same files.",
                "Remove that line, or use a relative path. A run starts in a copy of this folder.",
            )
        for file, line in self.task.kept_seeds:
            if line.encode() not in version.tree.get(file, trees.Blob("", b"")).content:
                raise InputError(
                    f"--keep-seed names the line `{line}`, which {file} lacks in {version.name}.",
                    "Give both arms the same line, so that they keep the same seed.",
                )

    def warnings(self, version: Version, idea: Arm, baseline: Arm) -> Iterator[str]:
        [description], base = idea.parts, self.base
        assert isinstance(description, ScriptArm)
        if idea.id == baseline.id and idea.space == baseline.space:
            yield f"{version.name} has the same code and settings as {base.name}, so they cannot differ."
        if version.settings and description.changed and self._options.against is None:
            yield (
                f"{version.name} also holds your uncommitted changes to {', '.join(description.changed)}. "
                "To judge the settings alone, give --against ."
            )
        checkout = re.compile(os.fsencode(self._checkout))
        name_of_root = os.fsencode(self._project.root.name)
        if absolute := [
            name
            for name, blob in version.tree.items()
            if name_of_root in blob.content and SOURCE.fullmatch(name) and checkout.search(blob.content)
        ]:
            yield (
                f"{absolute[0]} holds the path {self._project.root}. Through it a run reads and writes your "
                "checkout, and not its own arm."
            )
        if description.protected:
            yield f"{version.name} changes {', '.join(description.protected)}, which --protect names."
        if version.commit and base.commit and version.commit != base.commit:
            common = self._project.repository.merge_base(version.commit, base.commit)
            if common and common != base.commit:
                yield (
                    f"{version.name} is behind {base.name}, so it also undoes what came after their "
                    f"merge base {common[:12]}. Rebase it, or give --against {common[:12]}."
                )


def _saved_archive(tree: trees.Tree) -> Path:
    """Write an archive into the cache, named after its own hash."""
    content = trees.archive(tree)
    name = f"{hashlib.sha256(content).hexdigest()}.tar.gz"
    return save_generated({name: content}) / name
