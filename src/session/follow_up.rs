//! Runs the experiments that the judge asks for.

use super::{Session, add_failure};
use crate::catalog::{Pattern, Ways, by_name};
use crate::data::LIMITS;
use crate::judge;
use crate::report::{Cell, Change, Experiment, Health, Outcome, Report};

/// Seconds for the experiments that look for a cause.
const BUDGET: f64 = 4.0;
/// Longer for those that clear a GPU, since one between two slow ones would otherwise be blamed.
const PARTNERS_BUDGET: f64 = 30.0;

impl Session {
    /// Judges the report, and measures its low cells again before they are shown or blamed.
    pub(super) fn repeat_low_cells(&mut self) {
        self.judge();
        // Asking for experiments takes as long as judging, which adds up in a rack.
        let mut cells = self.report.tests.iter().flat_map(|test| &test.cells);
        if cells.all(|cell| cell.health == Some(Health::Healthy) && !judge::has_fallen(cell)) {
            return;
        }
        let follow_up = self.follow_up;
        self.experiment(|report, experiment, _| {
            // These results may be wrong, so they are repeated even without follow-ups.
            let is_unsure = |(test, cell): (usize, usize)| {
                let cell = &report.tests[test].cells[cell];
                cell.concurrent || judge::has_fallen(cell)
            };
            experiment.change == Change::Repeat
                && (follow_up || subject(report, experiment).is_some_and(is_unsure))
        });
    }

    pub(super) fn find_causes(&mut self) {
        self.judge();
        let follow_up = self.follow_up;
        let budget = |change: &Change| match change {
            Change::Test { name, .. }
                if by_name(name)
                    .is_some_and(|it| matches!(it.pattern, Pattern::Peer(_, Ways::One))) =>
            {
                PARTNERS_BUDGET
            }
            _ => BUDGET,
        };
        self.experiment(|_, it, spent| follow_up && spent < budget(&it.change));
    }

    /// Runs the judge's experiments for as long as `admit` lets some in, and keeps the report
    /// judged. `admit` also gets the seconds spent so far.
    fn experiment(&mut self, admit: impl Fn(&Report, &Experiment, f64) -> bool) {
        let began = self.elapsed();
        loop {
            let done = self.report.experiments.len();
            for mut experiment in judge::follow_ups(&self.report) {
                if self.is_stopping() || !admit(&self.report, &experiment, self.elapsed() - began) {
                    continue;
                }
                self.progress.advance(0, "following up a low result");
                experiment.outcome =
                    Some(self.runner.experiment(&experiment, &self.report.inventory));
                self.report.experiments.push(experiment);
                self.apply_repeat();
            }
            if self.report.experiments.len() == done {
                return;
            }
            self.judge();
        }
    }

    fn judge(&mut self) {
        // A result that still waits may tell of a GPU that broke.
        if self.measured_ahead.is_empty() {
            self.runner.note_failures(&mut self.report);
        }
        judge::judge(&mut self.report);
    }

    /// If the last experiment was a repeat, its outcome takes the place of its cell, unless it
    /// [only confirms](only_confirms) it.
    fn apply_repeat(&mut self) -> Option<()> {
        let experiment = self
            .report
            .experiments
            .last()
            .filter(|last| last.change == Change::Repeat)?;
        let (test, index) = subject(&self.report, experiment)?;
        let test = self.report.tests.get_mut(test)?;
        match experiment.outcome.clone()? {
            Outcome::Measured { mut cell, .. } => {
                let old = test.cells.get_mut(index)?;
                if !only_confirms(&cell, old) {
                    cell.at_seconds = old.at_seconds;
                    *old = *cell;
                }
            }
            Outcome::Failed { failure } => {
                test.cells.remove(index);
                add_failure(test, failure);
            }
            Outcome::Skipped { .. } => {}
        }
        Some(())
    }
}

/// On a busy host, the first result has many samples from a long time, and is the more precise.
fn only_confirms(repeat: &Cell, first: &Cell) -> bool {
    let limits = &LIMITS.repeat;
    let gigabytes = first.samples.len() as f64 * first.size.unwrap_or(0) as f64 / 1e9;
    !first.concurrent
        && gigabytes / first.value > limits.least_seconds
        && first.samples.len() >= limits.more_samples * repeat.samples.len()
        && (repeat.value / first.value - 1.0).abs() <= limits.agrees
}

/// The test and the cell that raised an experiment, by their places in the report.
fn subject(report: &Report, experiment: &Experiment) -> Option<(usize, usize)> {
    let wanted = (experiment.position, Some(experiment.size), experiment.value);
    let mut tests = (report.tests.iter().enumerate()).filter(|(_, it)| it.name == experiment.test);
    tests.find_map(|(index, test)| {
        let mut cells = test.cells.iter();
        let cell = cells.position(|cell| (cell.position(), cell.size, cell.value) == wanted)?;
        Some((index, cell))
    })
}
