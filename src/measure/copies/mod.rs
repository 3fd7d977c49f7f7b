//! Bandwidth: rounds behind the gate until every reported flow has its samples.

mod busy_host;
mod run;
mod sources;
#[cfg(test)]
mod tests;

use std::slice;

use super::round::{self, Leg, Timeline};
use super::schedule::Program;
use super::trial::Trial;
use super::verify;
use crate::plan::Action;
use crate::ranks::Workers;
use crate::report::{FailureKind, Settings};
use run::CopyRun;
use sources::HostSources;

/// Rounds in a row that may give nothing before a load counts as unmeasurable.
const ATTEMPTS: u32 = 6;

/// Several waves take turns where they can, one sample at a time. Each is verified in its first.
pub(super) fn measure(
    workers: &mut Workers,
    waves: &mut [Vec<Trial>],
    settings: &Settings,
    may_prolong: bool,
) {
    let has_others = waves.len() > 1;
    let mut sources = HostSources::default();
    let begin = |trials: &mut Vec<Trial>| {
        verified_rounds(
            workers,
            trials,
            settings,
            &mut sources,
            has_others,
            may_prolong,
        )
    };
    let mut runs: Vec<Vec<CopyRun>> = waves.iter_mut().map(begin).collect();
    let mut order = Vec::from_iter(0..waves.len());
    let mut random = fastrand::Rng::with_seed(0);
    while has_others && !workers.is_stopping() {
        if next_turn(workers, waves, &mut runs, &order) {
            continue;
        } else if !busy_host::ask_for_more(&mut runs) {
            break;
        }
        // In a fixed order, a cell would always follow the same load, and could keep step with
        // other load that comes at regular times. More samples would not even that out.
        random.shuffle(&mut order);
    }
    for (trial, run) in waves.iter_mut().flatten().zip(runs.iter().flatten()) {
        if run.has_result() {
            let cells = trial.load.cells().into_iter();
            trial.cells = cells
                .filter_map(|position| run.cell(position, &trial.load.flows))
                .collect();
        }
    }
}

/// Gives each wave a round. False if none wanted one.
fn next_turn(
    workers: &mut Workers,
    waves: &mut [Vec<Trial>],
    runs: &mut [Vec<CopyRun>],
    order: &[usize],
) -> bool {
    let mut has_run = false;
    for &wave in order {
        if workers.is_stopping() {
            break;
        }
        let (trials, runs) = (&mut waves[wave], &mut runs[wave]);
        // A GPU that broke under another load leaves this one with the samples that it has.
        let is_broken = |&gpu: &usize| workers.error(gpu).is_some();
        for (trial, run) in trials.iter().zip(runs.iter_mut()) {
            run.is_cut_short |= trial.load.gpus().iter().any(is_broken);
        }
        has_run |= next_round(workers, trials, runs);
    }
    has_run
}

/// Fills the sources, runs one round or else all, and checks the destinations.
fn verified_rounds<'a>(
    workers: &mut Workers,
    trials: &mut [Trial],
    settings: &'a Settings,
    sources: &mut HostSources,
    has_others: bool,
    may_prolong: bool,
) -> Vec<CopyRun<'a>> {
    let mut patterns = Vec::from_iter(trials.iter().map(|trial| sources.patterns(trial)));
    let mut runs: Vec<CopyRun> = (trials.iter().zip(&patterns))
        .map(|(trial, patterns)| CopyRun::new(trial, patterns, settings))
        .collect();
    // Lanes that must overlap take their rounds in a row. With other loads between the rounds,
    // the two streams of a bidirectional copy kept failing to overlap on an H100.
    let are_single = runs.iter().all(|run| run.lanes.len() == 1);
    let in_turns = has_others && are_single;
    for run in &mut runs {
        (run.in_turns, run.may_prolong) = (in_turns, may_prolong && are_single);
    }
    for (trial, patterns) in trials.iter().zip(&mut patterns) {
        // The read test's kernel is the check itself, which is slow on wrong data.
        if settings.skip_verification && trial.load.action != Action::Read {
            patterns.clear();
        }
    }
    if !workers.is_stopping() {
        verify::run(workers, trials, |index, trial| {
            sources.fills(trial, &patterns[index])
        });
    }
    let mut has_run = false;
    while !(workers.is_stopping() || has_run && in_turns)
        && (next_round(workers, trials, &mut runs)
            || busy_host::ask_for_more(slice::from_mut(&mut runs)))
    {
        has_run = true;
    }
    // What was cut short may never have copied, and its destination would read as wrong data.
    for (trial, run) in trials.iter_mut().zip(&runs) {
        if !(run.has_result() || has_run && in_turns) {
            trial.check_workers(workers);
            let message = "the run was interrupted".into();
            trial.fail(FailureKind::Unmeasured, Vec::new(), message);
        }
    }
    // This also empties the tallies that the read test may have filled.
    verify::run(workers, trials, |index, trial| {
        verify::checks(trial, &patterns[index])
    });
    for (trial, patterns) in trials.iter().zip(&patterns) {
        sources.note(trial, patterns);
    }
    runs
}

/// Runs a round for the trials that want one. False if none does.
fn next_round(workers: &mut Workers, trials: &mut [Trial], runs: &mut [CopyRun]) -> bool {
    for (trial, run) in trials.iter().zip(runs.iter_mut()) {
        run.is_cut_short |= !trial.is_alive();
    }
    let mut active: Vec<(&mut Trial, &mut CopyRun)> = (trials.iter_mut().zip(runs))
        .filter(|(trial, run)| trial.is_alive() && !run.is_done())
        .collect();
    let Some(inventory) = active.first().map(|(trial, _)| trial.inventory) else {
        return false;
    };
    let legs: Vec<Leg> = active.iter().flat_map(|(_, run)| run.legs()).collect();
    let mut hosts = legs
        .iter()
        .map(|leg| inventory.gpus.get(leg.lane.gpu).map(|gpu| gpu.host));
    let first_host = hosts.next();
    let one_host = hosts.all(|host| Some(host) == first_host);
    let programs: Vec<Program> = legs.iter().map(|leg| leg.program).collect();
    let mut results = round::run(workers, &legs, one_host)
        .into_iter()
        .zip(programs);

    for (trial, run) in &mut active {
        let (timelines, programs): (Vec<_>, Vec<_>) =
            results.by_ref().take(run.lanes.len()).unzip();
        trial.check_workers(workers);
        let timelines: Option<Vec<Timeline>> = timelines.into_iter().collect();
        let gained = timelines
            .as_ref()
            .is_some_and(|timelines| run.learn(timelines, &programs));
        run.fruitless_rounds = if gained { 0 } else { run.fruitless_rounds + 1 };
        if run.fruitless_rounds >= ATTEMPTS {
            let message = match timelines {
                None => "the work could not be queued before the gate timed out",
                Some(_) => "the flows could not be shown to run at the same time",
            };
            trial.fail(FailureKind::Unmeasured, trial.load.gpus(), message.into());
        }
    }
    true
}
