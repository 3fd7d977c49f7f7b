//! Gathers the runs in a log into one report for each machine and program.

use std::collections::HashMap;

use super::command::{NCCL, NCCL_TESTS, NVBANDWIDTH};
use super::machine::Machine;
use super::{Hints, MAX_ENTRIES, Refusal, nvbandwidth};
use crate::parallel::in_parallel;
use crate::report::{
    Cell, Command, Conclusion, Failure, Origin, Position, Report, Settings, Status, TestResult,
    Unit,
};
use crate::stats;

/// Notes and failures past this number repeat the first ones.
const MAX_REMARKS: usize = 24;

/// Adds a remark that is not there yet.
pub(super) fn remark<T: PartialEq>(remarks: &mut Vec<T>, new: T) {
    if remarks.len() < MAX_REMARKS && !remarks.contains(&new) {
        remarks.push(new);
    }
}

/// One start of a program.
#[derive(Default)]
pub(super) struct LoggedRun {
    pub program: &'static str,
    pub machine: Machine,
    pub settings: Settings,
    /// The width of the widest matrix so far.
    pub gpus: usize,
    pub interrupted: bool,
    pub failed: bool,
    /// Those that belong to no test.
    pub failures: Vec<Failure>,
    /// For each GPU, those that it has access to.
    pub peers: Option<Vec<Vec<usize>>>,
    /// Its command chose some GPUs or pairs. `None` without a command.
    pub is_limited: Option<bool>,
    notes: Vec<String>,
    /// Where its results go, from the first one on.
    group: Option<usize>,
}

impl LoggedRun {
    pub fn new(program: &'static str, label: &str) -> Self {
        let mut run = Self {
            program,
            ..Self::default()
        };
        run.machine.label = label.to_owned();
        run
    }

    pub fn has_results(&self) -> bool {
        self.group.is_some()
    }

    pub fn note(&mut self, note: impl Into<String>) {
        remark(&mut self.notes, note.into());
    }

    /// Notes that results are missing.
    pub fn cut_short(&mut self, note: String) {
        self.interrupted = true;
        self.note(note);
    }
}

#[derive(Default)]
pub(super) struct Collector {
    pub hints: Hints,
    groups: Vec<Group>,
    by_machine: HashMap<(&'static str, Machine, usize), usize>,
    latest: Option<usize>,
    entries: usize,
    /// The notes of runs that gave no result, and do not show their machine.
    pub stray_notes: Vec<String>,
    stray_interruption: bool,
}

/// The runs of one program on one machine.
#[derive(Default)]
struct Group {
    run: LoggedRun,
    tests: Vec<TestResult>,
    /// The test for each collective, type, operation and root, of which there may be any number.
    collectives: HashMap<(String, String, String, Option<usize>), usize>,
    /// Likewise for each NIC.
    transfers: HashMap<String, usize>,
    /// For each test, the cell at each place. Built only once a run differs from the first.
    places: Vec<Places>,
    conclusion: Option<Conclusion>,
}

type Places = HashMap<(Position, Option<u64>), usize>;

impl Collector {
    /// The version of the program in the runs so far, for a fragment that shows none.
    pub fn latest_version(&self, program: &str) -> Option<&str> {
        let run = &self.groups.get(self.latest?)?.run;
        run.machine
            .version
            .as_deref()
            .filter(|_| run.program == program)
    }

    /// The model in the latest run, if that had this many GPUs.
    pub fn latest_model(&self, gpus: usize) -> Option<&str> {
        let run = Some(&self.groups.get(self.latest?)?.run).filter(|run| run.gpus == gpus)?;
        let first = run.machine.devices.values().next();
        first.map(|it| &it.name[..]).filter(|name| !name.is_empty())
    }

    /// Adds what linkgauge concluded: from the latest table, or in a run of its own.
    pub fn conclude(&mut self, mut run: LoggedRun, conclusion: Conclusion, ends_table: bool) {
        let table = self.latest.and_then(|latest| self.groups.get(latest));
        let is_its_table =
            |it: &Group| it.run.program == NCCL_TESTS && it.run.machine.label == run.machine.label;
        run.group = self
            .latest
            .filter(|_| ends_table && table.is_some_and(is_its_table));
        self.entries += conclusion
            .findings
            .iter()
            .map(|it| 4 + it.gpus.len() / 16)
            .sum::<usize>();
        if !conclusion.is_whole() {
            run.cut_short(
                "The text of linkgauge lacks its verdict, or findings that led to it.".to_owned(),
            );
        }
        if let Some(group) = self.join(&mut run) {
            let known = group.conclusion.get_or_insert_default();
            let verdicts = known.verdict.into_iter().chain(conclusion.verdict);
            known.verdict = verdicts.max_by_key(|it| it.gravity());
            known.findings.extend(conclusion.findings);
        }
        self.finish(run);
    }

    /// Counts entries that a few bytes of the log stand for, so that they cannot cost time without end.
    pub fn charge(&mut self, implied: usize) {
        self.entries += implied / 16;
    }

    /// Notes that results are missing, of no run in particular.
    pub fn cut_short(&mut self, note: String) {
        self.stray_interruption = true;
        remark(&mut self.stray_notes, note);
    }

    pub fn check_size(&self) -> Result<(), Refusal> {
        (self.entries <= MAX_ENTRIES).ok_or(Refusal::TooManyResults)
    }

    pub fn add(&mut self, run: &mut LoggedRun, test: TestResult) {
        self.entries += self.join(run).map_or(0, |group| group.add(test));
    }

    /// Makes a run part of its machine's group.
    fn join(&mut self, run: &mut LoggedRun) -> Option<&mut Group> {
        run.gpus = run.gpus.max(run.machine.listed());
        let index = run.group.unwrap_or_else(|| self.group_for(run));
        (run.group, self.latest) = (Some(index), Some(index));
        let group = self.groups.get_mut(index)?;
        self.entries += run.gpus.saturating_sub(group.run.gpus);
        group.run.gpus = group.run.gpus.max(run.gpus);
        Some(group)
    }

    fn group_for(&mut self, run: &LoggedRun) -> usize {
        let continues = |&latest: &usize| {
            self.groups
                .get(latest)
                .is_some_and(|Group { run: known, .. }| {
                    known.program == run.program
                        && known.machine.label == run.machine.label
                        && (known.gpus == run.gpus || run.gpus == 0)
                        && (run.machine == known.machine
                            || run.machine.is_fragment() && run.machine.environment.is_empty())
                })
        };
        if let Some(latest) = self.latest.filter(continues) {
            return latest;
        }
        let key = (run.program, run.machine.clone(), run.gpus);
        *self.by_machine.entry(key).or_insert_with(|| {
            self.entries += 16
                + run
                    .machine
                    .networks
                    .values()
                    .map(|it| 1 + it.ports.len())
                    .sum::<usize>();
            // Machines mostly run the same tests, and growing would leave half the room unused.
            let tests = self.groups.last().map_or(0, |last| last.tests.len());
            self.groups.push(Group {
                tests: Vec::with_capacity(tests),
                run: LoggedRun {
                    machine: run.machine.clone(),
                    settings: run.settings.clone(),
                    ..LoggedRun::new(run.program, "")
                },
                ..Group::default()
            });
            self.groups.len() - 1
        })
    }

    pub fn finish(&mut self, mut run: LoggedRun) {
        // A machine that gave no result must neither vanish nor cast doubt on another.
        let is_told = !run.notes.is_empty() && run.machine.is_identified();
        if !run.has_results() && (is_told || run.program == NCCL) {
            self.join(&mut run);
        }
        let (notes, interrupted) = match run.group.and_then(|index| self.groups.get_mut(index)) {
            Some(Group { run: all, .. }) => {
                all.settings.skip_verification |= run.settings.skip_verification;
                all.settings.small_buffer |= run.settings.small_buffer;
                for name in run.settings.assumed_collectives {
                    remark(&mut all.settings.assumed_collectives, name);
                }
                all.is_limited = all.is_limited.max(run.is_limited);
                all.peers = run.peers.or(all.peers.take());
                (run.failures.into_iter()).for_each(|it| remark(&mut all.failures, it));
                (&mut all.notes, &mut all.interrupted)
            }
            None => (&mut self.stray_notes, &mut self.stray_interruption),
        };
        *interrupted |= run.interrupted;
        run.notes.into_iter().for_each(|note| remark(notes, note));
    }

    /// Each report, after the launcher's prefix on its lines.
    pub fn reports(mut self, file: &str) -> Vec<(String, Report)> {
        // NCCL's lines alone are a report only if no table stands beside them.
        if self
            .groups
            .iter()
            .any(|group| group.run.program == NCCL_TESTS)
        {
            self.groups
                .retain(|group| group.run.program != NCCL || !group.tests.is_empty());
        }
        if let Some(Group { run, .. }) = self.groups.last_mut() {
            run.notes.append(&mut self.stray_notes);
            run.interrupted |= self.stray_interruption;
        }
        let labelled = |group: Group| (group.run.machine.label.clone(), group.report(file));
        in_parallel(self.groups, labelled)
    }
}

impl Group {
    /// Adds a run of a test, and counts the entries that are new.
    fn add(&mut self, test: TestResult) -> usize {
        let next = self.tests.len();
        let index = match &test.collective {
            Some(it) => {
                let kind = (
                    test.name.clone(),
                    it.datatype.clone(),
                    it.operation.clone(),
                    it.root,
                );
                *self.collectives.entry(kind).or_insert(next)
            }
            None if test.transfer.is_some() => {
                *self.transfers.entry(test.name.clone()).or_insert(next)
            }
            None => (self.tests.iter().position(|it| it.name == test.name)).unwrap_or(next),
        };
        if index < next {
            self.places.resize_with(next, Places::new);
            return merge(&mut self.tests[index], test, &mut self.places[index]);
        }
        let ranks = test.collective.as_ref().map_or(0, |kind| kind.gpus.len());
        let entries = 4 + test.cells.len() + ranks / 16;
        self.tests.push(test);
        entries
    }

    fn report(self, file: &str) -> Report {
        let Self {
            mut run,
            tests,
            conclusion,
            ..
        } = self;
        let mut inventory = run.machine.inventory(run.gpus);
        if run.program == NVBANDWIDTH
            && !run.interrupted
            && run.is_limited != Some(true)
            && !inventory.has_ranks()
        {
            // Only linkgauge lists GPUs that it was told to leave out.
            let may_leave_out =
                run.is_limited.is_none() && run.machine.build.starts_with("linkgauge");
            run.peers = nvbandwidth::peers(&tests, run.gpus, may_leave_out);
        }
        for (gpu, peers) in inventory
            .gpus
            .iter_mut()
            .zip(run.peers.into_iter().flatten())
        {
            gpu.peers = Some(peers);
        }
        let needs_tests = run.program != NCCL && conclusion.is_none();
        let origin = if run.machine.is_called("stand-in") {
            // This origin has no place for the file's name.
            run.notes
                .insert(0, format!("Read from {file}, a log of {}.", run.program));
            Origin::StandIn
        } else {
            Origin::Log {
                program: run.program.to_owned(),
                version: run.machine.version.clone(),
                file: file.to_owned(),
            }
        };
        let mut report = Report {
            simulated: run.machine.is_called("simulated"),
            interrupted: run.interrupted || (needs_tests && tests.is_empty()),
            failures: run.failures,
            conclusion,
            notes: run.notes,
            settings: run.settings,
            tests,
            ..Report::new(Command::Run, origin, inventory)
        };
        for note in report.tests.iter_mut().filter_map(settle) {
            remark(&mut report.notes, note);
        }
        let has_sizes = |test: &TestResult| {
            let mut sizes = test.cells.iter().filter_map(|cell| cell.size);
            let first = sizes.next().filter(|_| test.transfer.is_none());
            first.is_some_and(|first| sizes.any(|size| size != first))
        };
        if run.program == NCCL_TESTS {
            report.command = Command::Collective;
        } else if run.program == NCCL && report.tests.is_empty() {
            report.command = Command::Doctor;
        } else if !report.tests.is_empty() && report.tests.iter().all(has_sizes) {
            report.command = Command::Sweep;
        }
        report
    }
}

/// Adds a further run of a test, and counts the cells that are new.
fn merge(test: &mut TestResult, new: TestResult, by_place: &mut Places) -> usize {
    let before = test.cells.len();
    if test.status == Status::Waived || new.status == Status::Failed {
        (test.status, test.reason) = (new.status, new.reason);
    }
    (test.rows, test.columns) = (test.rows.max(new.rows), test.columns.max(new.columns));
    for failure in new.failures {
        remark(&mut test.failures, failure);
    }
    let place = |cell: &Cell| (cell.position(), cell.size);
    for (turn, cell) in new.cells.into_iter().enumerate() {
        let index = if test.cells.get(turn).map(place) == Some(place(&cell)) {
            turn
        } else {
            if by_place.is_empty() {
                by_place.extend(test.cells.iter().map(place).zip(0..));
            }
            *by_place.entry(place(&cell)).or_insert(test.cells.len())
        };
        match test.cells.get_mut(index) {
            Some(kept) => repeat(kept, cell, test.unit),
            None => test.cells.push(cell),
        }
    }
    test.cells.len() - before
}

/// Keeps the worse of two runs, so that a log is judged as the worst of its runs would be.
fn repeat(kept: &mut Cell, new: Cell, unit: Unit) {
    if kept.samples.is_empty() {
        kept.samples.push(kept.value);
    }
    kept.samples.push(new.value);
    let worse = match unit {
        Unit::GigabytesPerSecond => new.value < kept.value,
        Unit::Nanoseconds => new.value > kept.value,
    };
    if worse {
        let samples = std::mem::take(&mut kept.samples);
        *kept = Cell { samples, ..new };
    }
}

/// Puts a test's cells in order, and describes any repeats.
fn settle(test: &mut TestResult) -> Option<String> {
    const KEPT_SAMPLES: usize = 1000;
    test.cells.sort_by_key(|cell| (cell.size, cell.position()));
    if test.collective.is_some() {
        test.columns = test.cells.len();
        (test.cells.iter_mut().zip(0..)).for_each(|(cell, column)| cell.column = column);
    }
    let runs = test.cells.iter().map(|cell| cell.samples.len()).max()?;
    for cell in &mut test.cells {
        cell.spread = stats::spread(&cell.samples).filter(|spread| spread.is_finite());
        cell.samples.truncate(KEPT_SAMPLES);
    }
    (runs > 1).then(|| {
        format!(
            "{} ran {runs} times; each cell holds its worst run.",
            test.name
        )
    })
}
