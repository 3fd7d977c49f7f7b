//! nvbandwidth's output from v0.4 on, and how its versions differ in what they count.

mod access;
mod block;
mod json;
mod naming;
mod perf;
mod sums;
mod text;

pub(super) use access::peers;
pub(super) use block::{columns_in_header, hundredths};
pub(super) use json::Json;
pub(super) use text::{Text, opens};

use std::collections::BTreeMap;
use std::num::NonZero;
use std::rc::Rc;

use super::collector::{Collector, LoggedRun};
use super::command::{CommandLine, NVBANDWIDTH};
use super::fatal;
use super::lines::excerpt;
use super::machine::{Device, pci_address};
use crate::catalog::{self, Access, Engine, Pattern, Test, Ways};
use crate::report::{Cell, Failure, FailureKind, FlowRate, MIB, Place, Position, TestResult, Unit};

/// Major and minor.
type Version = (u32, u32);

/// The buffer size that a version of nvbandwidth takes for a copy when it has no `-b`.
pub fn default_size(test: &Test, version: Version) -> u64 {
    match test.index {
        _ if version < (0, 7) => 64 * MIB,
        38 | 47 | 48 if version >= (0, 11) => 4096 * MIB,
        39 | 40 | 41 | 43 if version >= (1, 0) => 4096 * MIB,
        _ => 512 * MIB,
    }
}

/// Whether a printed number can be a measurement.
fn is_value(value: f64) -> bool {
    value > 0.0 && value < 1e15
}

/// The results of one printed matrix.
#[derive(Default)]
struct Matrix {
    /// The rows that were read whole.
    rows: usize,
    columns: usize,
    /// In order, without the cells that read `N/A`.
    cells: Vec<(Position, f64)>,
}

impl Matrix {
    fn push(&mut self, row: usize, column: usize, value: Option<f64>) {
        (self.cells).extend(value.map(|value| (Position { row, column }, value)));
    }

    fn at(&self, row: usize, column: usize) -> Option<f64> {
        let found = (self.cells).binary_search_by_key(&Position { row, column }, |cell| cell.0);
        Some(self.cells.get(found.ok()?)?.1).filter(|&value| is_value(value))
    }
}

/// What one test printed.
#[derive(Default)]
struct PrintedTest {
    /// The only matrix, or the total of a test with three.
    main: Matrix,
    /// The two directions that make up a total.
    flows: [Matrix; 2],
    /// The test printed three matrices, or at least their total.
    is_total: bool,
}

/// One run, in any format.
pub(super) struct Session {
    run: LoggedRun,
    command: Option<Rc<CommandLine>>,
    /// The version that details of the output give away, where no line states it.
    version_hint: Option<Version>,
    /// The tests so far, a bit for each index.
    seen: u128,
    /// Likewise, with those that gave no matrix.
    named: u128,
    /// The tests so far that the catalog lacks, and whether each has ended.
    unknown: BTreeMap<String, bool>,
}

impl Session {
    fn new(label: &str, command: Option<Rc<CommandLine>>) -> Self {
        let mut run = LoggedRun::new(NVBANDWIDTH, label);
        if let Some(command) = &command {
            let given = |short, long| command.values(short, long).is_some();
            run.settings.samples = command.number("-i", "--testSamples");
            run.settings.loop_count = command.number("", "--loopCount");
            run.settings.mean = given("-m", "--useMean");
            run.settings.skip_verification = given("-s", "--skipVerification");
            run.settings.disable_affinity = given("-d", "--disableAffinity") || command.is_bound;
            run.is_limited = Some(given("", "--gpus") || given("", "--pair"));
            run.machine.environment.clone_from(&command.environment);
        }
        Self {
            run,
            command,
            version_hint: None,
            seen: 0,
            named: 0,
            unknown: BTreeMap::new(),
        }
    }

    fn version(&self, collector: &Collector) -> Option<Version> {
        let parse = |text: &str| {
            let mut numbers = text
                .trim_start_matches('v')
                .split(|c: char| !c.is_ascii_digit());
            Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
        };
        let stated = self.run.machine.version.as_deref().and_then(parse);
        (stated.or(self.version_hint)).or_else(|| parse(collector.latest_version(NVBANDWIDTH)?))
    }

    /// Reads `3: NAME (PCI)`, `3: NAME (PCI): (HOST)` or `Process 7 (HOST): device 3: NAME (PCI)`.
    fn add_device(&mut self, line: &str) -> Option<()> {
        let mut device = Device::default();
        let (rank, line) = match line.strip_prefix("Process ") {
            Some(process) => {
                let (rank, rest) = process.split_once(" (")?;
                let (host, rest) = rest.split_once("): device ")?;
                device.host = excerpt(host);
                (Some(rank.trim_ascii().parse().ok()?), rest)
            }
            None => (None, line),
        };
        let (ordinal, mut name) = line.split_once(": ")?;
        (device.ordinal, device.ranked) = (ordinal.parse().ok()?, rank.is_some());
        if let Some((before, host)) = name.rsplit_once(": (") {
            (name, device.host) = (before, excerpt(host.trim_end_matches(')')));
        }
        if let Some((before, address)) = name.rsplit_once(" (") {
            device.pci_address = pci_address(address.trim_end_matches(')'));
            name = device.pci_address.as_ref().map_or(name, |_| before);
        }
        device.name = excerpt(name.trim_ascii());
        self.run.machine.add(rank.unwrap_or(device.ordinal), device);
        Some(())
    }

    fn warn(&mut self, warning: &str) {
        if warning.contains("chosen a buffer size") {
            self.run.settings.small_buffer = true;
            self.run.note("nvbandwidth warned that its buffer was below the default, which can lower the results.");
        } else if warning.contains("Buffers are at most") {
            // linkgauge shrank its buffers, so the command line no longer tells their size.
            self.command = None;
        }
    }

    fn skip_unknown(&mut self, name: &str, has_ended: bool) {
        let name = excerpt(name);
        self.run
            .note(format!("{name} is not a known test, and was left out."));
        self.unknown.insert(name, has_ended);
    }

    fn waive(&mut self, test: &Test, reason: &str, collector: &mut Collector) {
        self.named |= 1 << test.index;
        let reason = match reason.trim_ascii() {
            "" if matches!(test.pattern, Pattern::Peer(..))
                && test.engine != Engine::Tma
                && !test.is_multinode() =>
            {
                "nvbandwidth found no two GPUs with peer access".to_owned()
            }
            "" => "nvbandwidth gave no reason".to_owned(),
            given => excerpt(given),
        };
        collector.add(
            &mut self.run,
            TestResult::waived(test.name, test.unit(), reason),
        );
    }

    /// Records an error line against the test that was running, or else against the program.
    fn fail(&mut self, test: Option<&Test>, line: &str, collector: &mut Collector) {
        let machine = &self.run.machine;
        let ranks = if machine.has_ranks() {
            machine.listed()
        } else {
            0
        };
        self.run.failed = true;
        self.add_failure(test, fatal::explain(line, ranks), collector);
    }

    fn add_failure(&mut self, test: Option<&Test>, failure: Failure, collector: &mut Collector) {
        self.named |= test.map_or(0, |test| 1 << test.index);
        let mut result = match test {
            Some(test) => TestResult::new(test.name, test.unit(), 0, 0),
            None => TestResult::new(NVBANDWIDTH, Unit::GigabytesPerSecond, 0, 0),
        };
        result.fail(failure);
        collector.add(&mut self.run, result);
    }

    /// Marks a test as not measured, although it printed results.
    fn distrust(&mut self, test: &Test, why: &str, collector: &mut Collector) {
        self.add_failure(
            Some(test),
            fatal::failure(FailureKind::Unmeasured, why.to_owned()),
            collector,
        );
    }

    /// Records a test's results on `gpus` GPUs, counted as linkgauge counts.
    fn record(
        &mut self,
        test: &Test,
        printed: &PrintedTest,
        gpus: usize,
        collector: &mut Collector,
    ) {
        let (rows, columns) = test.shape(gpus);
        let fits = |(at, _): &(Position, f64)| at.row < rows && at.column < columns;
        if gpus > super::MAX_GPUS || !printed.main.cells.iter().all(fits) {
            let note = format!(
                "The matrix of {} does not have that test's shape.",
                test.name
            );
            return self.run.cut_short(note);
        }
        self.run.gpus = self.run.gpus.max(gpus);
        let version = self.version(collector);
        let mut scale = 1.0;
        if test.pattern == Pattern::LocalCopy {
            let Some(version) = version else {
                let why = "nvbandwidth counts each byte of a local copy once up to v0.10 and twice \
                    since, and the log does not show which ran. Add its `nvbandwidth Version:` line";
                return self.distrust(test, why, collector);
            };
            if version >= (0, 11) {
                scale = 0.5;
                self.run.note("This nvbandwidth counts each byte of a local copy twice. Those results are halved here.");
            }
        }
        let size = self.size(test, version);
        self.seen |= 1 << test.index;
        let between_two = test.shape(2) == (2, 2);
        let mut result = TestResult::new(test.name, test.unit(), rows, columns);
        result.cells.reserve_exact(printed.main.cells.len());
        let mut void = Vec::new();
        for &(at @ Position { row, column }, value) in &printed.main.cells {
            if !is_value(value) {
                void.push(at);
                continue;
            }
            let mut cell = Cell {
                row,
                column,
                value: value * scale,
                size,
                ..Cell::default()
            };
            match test.pattern {
                _ if between_two && row == column => continue,
                // The row of rank i holds the flow from its partner to i.
                Pattern::Bisect if !self.run.machine.build.starts_with("linkgauge") => {
                    cell.row = catalog::opposite(row, gpus)
                }
                Pattern::Peer(access, Ways::Both) if printed.is_total => {
                    cell.flows =
                        flows(test, access, printed, cell.position(), version).unwrap_or_default();
                }
                // Up to v0.5 the copy engine's matrix holds one direction of the two.
                Pattern::Peer(_, Ways::Both) if test.engine == Engine::Ce => {
                    let Some(opposite) = printed.main.at(column, row) else {
                        continue;
                    };
                    cell.value += opposite;
                }
                _ => {}
            }
            result.cells.push(cell);
        }
        // Between GPUs, some versions print 0.00 where there is no access.
        let may_lack_access =
            between_two || matches!(test.pattern, Pattern::AllToOne(_) | Pattern::OneToAll(_));
        let is_for_each = matches!(
            test.pattern,
            Pattern::Host(..) | Pattern::HostLatency | Pattern::LocalCopy | Pattern::Local(_)
        );
        if is_for_each && printed.main.rows == 1 && self.run.is_limited != Some(true) {
            let row = (0..printed.main.columns).map(|column| Position { row: 0, column });
            void = row
                .filter(|at| printed.main.at(0, at.column).is_none())
                .collect();
        }
        if !void.is_empty() && !may_lack_access {
            let why = "The log shows N/A, zero or no finite number where a result should be";
            result.fail(Failure {
                cells: void,
                ..fatal::failure(FailureKind::Unmeasured, why.to_owned())
            });
        }
        if matches!(test.pattern, Pattern::Peer(_, Ways::Both))
            && test.engine == Engine::Ce
            && !printed.is_total
        {
            self.run.note("This nvbandwidth prints one direction of a two-way copy between GPUs. Cells here add both.");
        }
        collector.add(&mut self.run, result);
    }

    fn size(&mut self, test: &Test, version: Option<Version>) -> Option<u64> {
        if test.unit() == Unit::Nanoseconds {
            return Some(2 * MIB);
        }
        // A test that comes again was started by a command that the paste leaves out.
        if self.seen & (1 << test.index) != 0 {
            self.command = None;
        }
        let command = self.command.as_deref().filter(|command| !command.ambiguous);
        let size = command.and_then(|command| {
            if command.values("-b", "--bufferSize").is_some() {
                let mebibytes = command.number::<NonZero<u32>>("-b", "--bufferSize")?;
                return Some(u64::from(mebibytes.get()) * MIB);
            } else if version.is_none() {
                self.run.note(
                    "Commands without -b are taken to have used 512 MiB, the default since v0.7.",
                );
            }
            Some(default_size(test, version.unwrap_or((0, 7))))
        });
        if size.is_none() {
            self.run
                .note("The buffer size is unknown: only a command line shows it.");
        }
        size
    }
}

/// The two flows of a cell, in the catalog's order.
fn flows(
    test: &Test,
    access: Access,
    printed: &PrintedTest,
    Position { row, column }: Position,
    version: Option<Version>,
) -> Option<Vec<FlowRate>> {
    let pair = |row, column| {
        Some([
            printed.flows[0].at(row, column)?,
            printed.flows[1].at(row, column)?,
        ])
    };
    let mut values = pair(row, column)?;
    let writes_on_one_host = access == Access::Write && !test.is_multinode();
    // From v0.10 the lower triangle is a copy of the upper, with its flows in the upper's order.
    let mirrored = row > column && pair(column, row) == Some(values);
    if mirrored != (writes_on_one_host && version.is_some_and(|version| version <= (0, 8))) {
        values.reverse();
    }
    let (from, to) = if writes_on_one_host {
        (row, column)
    } else {
        (column, row)
    };
    let flow = |source, destination, value| FlowRate {
        source: Place::Gpu(source),
        destination: Place::Gpu(destination),
        value,
        reported: true,
    };
    Some(vec![flow(from, to, values[0]), flow(to, from, values[1])])
}
