//! The one run loop, for copies and collectives: plan, measure, judge, follow up.

pub mod check;
pub mod collective;
pub mod doctor;
mod follow_up;
mod inspection;
mod network;
mod progress;
mod sizing;
mod turns;

pub use progress::Progress;
pub use sizing::{Sizing, Step, prepare_host_buffers};

use std::collections::VecDeque;
use std::slice;

use crate::catalog::Test;
use crate::judge;
use crate::measure::Runner;
use crate::plan::Scope;
use crate::ranks::{Workers, fabric};
use crate::report::{Command, Failure, FailureKind, Report, TestResult};

/// Why a command ended without a result.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Bad usage, or input or output that cannot be used.
    #[error("{0}")]
    Usage(String),
    /// The machine does not let us measure.
    #[error("{0}")]
    Unable(String),
}

pub struct Session {
    pub report: Report,
    pub scope: Scope,
    /// Whether to look for the causes of low results.
    pub follow_up: bool,
    /// The results of the next steps, which took turns with an earlier one.
    measured_ahead: VecDeque<TestResult>,
    runner: Runner,
    progress: Progress,
}

impl Session {
    /// Opens the GPUs in `scope`. The report holds their inventory and the settings.
    pub fn open(workers: Workers, mut report: Report, scope: Scope, progress: Progress) -> Self {
        let settings = report.settings.clone();
        let mut runner = Runner::open(workers, &mut report.inventory, &scope.gpus, settings);
        inspection::at_start(&mut runner.workers, &mut report, &scope.gpus);
        Self {
            runner,
            report,
            scope,
            follow_up: true,
            measured_ahead: VecDeque::new(),
            progress,
        }
    }

    /// Plans each test at its sizes, allocates for all of them, and reads the sensors under load.
    pub fn prepare(
        &mut self,
        tests: impl IntoIterator<Item = (&'static Test, Vec<u64>)>,
        sizing: Sizing,
    ) -> Result<Vec<Step>, Error> {
        let mut steps = sizing::steps(tests, &self.report, &self.scope);
        let inventory = &mut self.report.inventory;
        // A check goes on within each host, but other runs name the tests that they want.
        if self.report.command != Command::Check
            && steps.iter().any(|step| step.test.is_multinode())
        {
            fabric::check(&mut self.runner.workers, inventory, &self.scope.gpus).map_err(
                |obstacle| {
                    Error::Unable(format!(
                        "nothing was measured, because {obstacle}\n`linkgauge collective` \
                         measures the network between hosts without an NVLink fabric."
                    ))
                },
            )?;
        }
        let (needs, note) = sizing::fit(&mut steps, sizing, &mut self.runner, inventory)?;
        self.report.notes.extend(note);
        self.runner.reserve(&needs, inventory);
        self.runner.survey(inventory);
        if let work @ 1.. = steps.iter().flat_map(Step::work).count() {
            self.progress.begin(work as u64);
        }
        Ok(steps)
    }

    pub fn is_stopping(&self) -> bool {
        self.runner.workers.is_stopping()
    }

    /// Seconds into the run.
    fn elapsed(&self) -> f64 {
        self.runner.workers.elapsed()
    }

    /// Measures a step, and adds its judged result to the report as the last test.
    /// False if an interruption left nothing to add.
    pub fn run(&mut self, step: &Step) -> bool {
        self.run_first(slice::from_ref(step))
    }

    /// [`run`](Self::run) for the first of the steps. The others may be measured with it, so they
    /// must be run next, in order.
    pub fn run_first(&mut self, steps: &[Step]) -> bool {
        if self.measured_ahead.is_empty() {
            self.measured_ahead = self.measure_together(turns::series(steps)).into();
        }
        let Some(result) = self.measured_ahead.pop_front().filter(has_news) else {
            return false;
        };
        self.report.tests.push(result);
        self.repeat_low_cells();
        true
    }

    /// Measures a step, and leaves the report alone.
    fn measure(&mut self, step: &Step) -> TestResult {
        self.measure_together(slice::from_ref(step)).remove(0)
    }

    /// One result for each step.
    fn measure_together(&mut self, steps: &[Step]) -> Vec<TestResult> {
        let gpus = self.report.inventory.gpus.len();
        let mut results = Vec::from_iter(steps.iter().map(|step| step.empty_result(gpus)));
        let numbered = steps.iter().enumerate();
        let work = numbered.flat_map(|(index, step)| step.work().map(move |it| (index, it)));
        let (owners, work): (Vec<usize>, Vec<_>) = work.unzip();
        let at_once = turns::waves_at_once(steps);
        let may_prolong = turns::may_prolong(steps, self.report.command);
        for (owners, work) in owners.chunks(at_once).zip(work.chunks(at_once)) {
            if self.is_stopping() {
                break;
            }
            let name = steps[owners[0]].test.name;
            self.progress.advance(0, name);
            let inventory = &self.report.inventory;
            let waves = self.runner.measure_in_turns(work, inventory, may_prolong);
            for (&owner, wave) in owners.iter().zip(waves) {
                for measured in wave {
                    match measured {
                        Ok(cells) => results[owner].cells.extend(cells),
                        Err(failure) => add_failure(&mut results[owner], failure),
                    }
                }
            }
            self.progress.advance(work.len() as u64, name);
        }
        for result in &mut results {
            (result.cells).sort_by_key(|cell| (cell.position(), cell.size));
        }
        results
    }

    /// What there is so far, judged as a run that was cut short.
    pub fn snapshot(&self) -> Report {
        let mut report = Report {
            interrupted: true,
            elapsed_seconds: self.elapsed(),
            ..self.report.clone()
        };
        judge::judge(&mut report);
        report
    }

    /// Reads the sensors again, looks for the causes of low results, and gives the verdict.
    pub fn finish(mut self) -> Report {
        self.report.interrupted |= self.is_stopping();
        // After an interruption, a step that took turns with an unfinished one may have found a fault.
        let waiting = self.measured_ahead.drain(..).filter(has_news);
        self.report.tests.extend(waiting);
        // A communicator that broke may have left work on the GPUs.
        let mut collectives = (self.report.tests.iter()).filter(|test| test.collective.is_some());
        if collectives.any(|test| {
            test.failures
                .iter()
                .any(|it| it.kind != FailureKind::WrongData)
        }) {
            self.follow_up = false;
            self.runner.survey_nics(&mut self.report.inventory);
        } else {
            self.runner.survey(&mut self.report.inventory);
        }
        inspection::at_end(&mut self.runner.workers, &mut self.report, &self.scope.gpus);
        self.find_causes();
        self.progress.end();
        self.report.elapsed_seconds = self.elapsed();
        self.report
    }
}

fn has_news(result: &TestResult) -> bool {
    result.reason.is_some() || !result.cells.is_empty() || !result.failures.is_empty()
}

/// Failures that differ only in their cells become one.
fn add_failure(result: &mut TestResult, failure: Failure) {
    match result
        .failures
        .iter_mut()
        .find(|known| known.message == failure.message)
    {
        Some(known) => {
            known.cells.extend(failure.cells);
            known.cells.sort_unstable();
            known.cells.dedup();
        }
        None => result.fail(failure),
    }
}
