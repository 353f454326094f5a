"""Opens a study's folder, and runs what is left to run."""

import contextlib
import os
import shutil
import tempfile
import weakref

from steadyrl.tune import view
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.lifecycle import Lifecycle
from steadyrl.tune.plan import Plan
from steadyrl.tune.runner import Runner
from steadyrl.tune.study import Study


def run_study(plan: Plan, out: str | os.PathLike[str] | None, verbose: bool) -> Study:
    folder = StudyFolder(tempfile.mkdtemp(prefix="steadyrl-study-") if out is None else out)
    study = Study(folder, plan.goal, len(plan.seeds))
    if out is None:
        weakref.finalize(study, shutil.rmtree, folder.path, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        stack.callback(folder.claim().release)
        folder.begin(plan.identity(), plan.details(), plan.fingerprints, plan.settings.allow_changed_code)
        stack.callback(folder.sync)
        trials = Lifecycle(plan, folder)
        show = stack.enter_context(view.showing(plan, study, trials)) if verbose else lambda: None
        Runner(plan, trials, show).run()
    if verbose and study.ranking:
        print(view.conclusion(plan, study))
    return study
