//! nvbandwidth's text format, line by line.

use std::rc::Rc;

use super::Session;
use super::block::{Block, columns_in_header, hundredths};
use super::perf::Perf;
use super::sums::{Sums, split_key};
use crate::catalog::{self, Test};
use crate::import::MAX_GPUS;
use crate::import::collector::Collector;
use crate::import::command::CommandLine;
use crate::import::lines::{all_bytes, excerpt, is_ellipsis};
use crate::import::machine::Device;

const BANNER: &str = "nvbandwidth Version:";

/// Whether a line shows that nvbandwidth's output has begun.
pub(in crate::import) fn opens(line: &str) -> bool {
    line.starts_with(BANNER) || running(line).is_some() || is_title(line)
}

fn running(line: &str) -> Option<&str> {
    let name = line
        .strip_prefix("Running ")?
        .trim_ascii_start()
        .strip_suffix('.')?;
    is_name(name).then_some(name)
}

fn is_name(word: &str) -> bool {
    all_bytes(word, |byte| byte.is_ascii_alphanumeric() | (byte == b'_')) && word.contains('_')
}

fn is_title(line: &str) -> bool {
    let starts = [
        "memcpy ",
        "memory latency",
        "Device to Device",
        "multicast ",
        "UBLKCP ",
        "fabric ",
    ];
    line.starts_with("Bisect benchmarking")
        || (line.ends_with("(GB/s)") || line.ends_with("(ns)"))
            && starts.iter().any(|start| line.starts_with(start))
}

pub(in crate::import) struct Text {
    session: Session,
    block: Block,
    /// The line before, if it could be the host's name.
    word: String,
    perf: Perf,
    sums: Sums,
}

impl Text {
    pub fn new(label: &str, command: Option<Rc<CommandLine>>) -> Self {
        Self {
            session: Session::new(label, command),
            block: Block::default(),
            word: String::new(),
            perf: Perf::default(),
            sums: Sums::default(),
        }
    }

    /// Reads a line, and says whether it was nvbandwidth's.
    pub fn line(&mut self, number: usize, line: &str, collector: &mut Collector) -> bool {
        if line.starts_with(|c: char| c.is_ascii_digit()) {
            if let Some(columns) = columns_in_header(line) {
                if self.block.matrix().columns > 0 {
                    self.open(number, collector);
                }
                (self.block.matrix().columns, self.block.next_row) = (columns, 0);
                return true;
            }
            if self.block.sum.is_none() && self.block.row(line).is_some() {
                return true;
            }
            self.block.has_unread_row |= self.block.first_line > 0
                && line
                    .split_ascii_whitespace()
                    .any(|word| word.contains('.') && hundredths(word).is_some());
        }
        if self.block.sum.is_none() && self.block.matrix().columns > 0 && is_ellipsis(line) {
            // The rows that follow may be those of another matrix.
            self.open(0, collector);
        }
        let space = line.bytes().position(|byte| byte == b' ');
        let (first, rest) = line.split_at(space.unwrap_or(line.len()));
        if rest.is_empty() && first != "Waived:" {
            self.word.clear();
            self.word.push_str(line);
            return false;
        }
        let read = self.worded(number, line, first, rest.trim_ascii_start(), collector);
        self.word.clear();
        read.is_some()
    }

    fn worded(
        &mut self,
        number: usize,
        line: &str,
        first: &str,
        rest: &str,
        collector: &mut Collector,
    ) -> Option<()> {
        let after = |start: &str| Some(excerpt(rest.strip_prefix(start)?.trim_ascii()));
        match first {
            _ if is_title(line) => self.title(number, line, collector),
            "Running" => {
                let name = running(line)?;
                self.open(number, collector);
                self.name(name);
            }
            "SUM" => self.sum(rest).or_else(|| self.lone_sum(rest, collector))?,
            "&&&&" => match rest.strip_prefix("PERF ") {
                Some(rest) => self
                    .perf
                    .line(rest, &mut self.session, collector)
                    .or_else(|| self.sum(rest))?,
                None => self.perf.is_open = false,
            },
            "COEFFICIENT_OF_VARIATION" => {
                let decimals = rest.rsplit_once('.')?.1.len();
                self.session.version_hint = Some(if decimals > 2 { (0, 11) } else { (0, 10) });
            }
            "Waived" | "Waiving" => {
                let (name, reason) = rest.split_once([':', '.'])?;
                self.open(number, collector);
                match catalog::by_name(name) {
                    Some(test) => self.session.waive(test, reason, collector),
                    None if is_name(name) => self.session.skip_unknown(name, true),
                    None => return None,
                }
            }
            "Waived:" => {
                let test = self
                    .open_test()
                    .filter(|_| self.block.printed.main.rows == 0)?;
                self.block = Block::default();
                self.session.waive(test, rest, collector);
            }
            "ERROR" | "ERROR:" if rest.contains("Testcase ") => {
                self.session
                    .run
                    .note(format!("nvbandwidth said: {}", excerpt(line)));
            }
            "Error:" | "ERROR:" if self.open_test().is_some() || self.perf.is_open => {
                self.fail(line, collector);
                // nvbandwidth goes on to its next test after such an error.
                self.session.run.failed = self.perf.is_open;
            }
            "NOTE:" => self.session.warn(rest),
            "nvbandwidth" => {
                let version = after("Version:")?;
                self.restart(collector).run.machine.version = Some(version);
            }
            "Built" => self.session.run.machine.build = after("from Git version:")?,
            "Driver" => self.session.run.machine.driver = Some(after("Version:")?),
            "MPI" => self.session.run.machine.mpi = Some(after("version:")?),
            "CUDA" => {
                let code = rest
                    .strip_prefix("Driver Version")?
                    .rsplit([' ', '('])
                    .next()?;
                self.session.run.machine.cuda = code.trim_end_matches(')').parse().ok();
            }
            "Devices:" => {
                self.session.run.gpus = rest.parse().ok().filter(|&gpus| gpus <= MAX_GPUS)?
            }
            "Device" | "Process"
                if rest.starts_with(|c: char| c.is_ascii_digit()) && rest.contains(": ") =>
            {
                let host = std::mem::take(&mut self.word);
                if self.has_output() {
                    self.restart(collector);
                }
                let machine = &mut self.session.run.machine;
                if machine.devices.is_empty() && host.ends_with(char::is_alphanumeric) {
                    machine.host = excerpt(&host);
                }
                self.session
                    .add_device(if first == "Device" { rest } else { line })?;
            }
            _ => return None,
        }
        Some(())
    }

    fn name(&mut self, name: &str) {
        self.block.test = catalog::by_name(name);
        if self.block.test.is_none() {
            self.block.unknown.get_or_insert_with(|| name.to_owned());
        }
    }

    fn title(&mut self, number: usize, title: &str, collector: &mut Collector) {
        let has = |words: [&str; 2]| words.iter().any(|word| title.contains(word));
        let is_both_ways = title.contains("<->");
        let is_total = is_both_ways && title.contains(" Total ");
        let flow = [["Read1", "Write1"], ["Read2", "Write2"]]
            .into_iter()
            .position(|words| is_both_ways && has(words));
        let follows = self
            .block
            .flow
            .is_some_and(|last| is_total || flow > Some(last));
        if !follows && (self.block.matrix().columns > 0 || !self.block.title.is_empty()) {
            self.open(number, collector);
        }
        if self.block.first_line == 0 {
            self.block.first_line = number;
        }
        if title.starts_with("memcpy local") {
            self.session.version_hint = Some((0, 8));
        }
        self.block.title = excerpt(title);
        self.block.printed.is_total = is_total || flow.is_some();
        (self.block.flow, self.block.sum) = (flow, None);
    }

    fn sum(&mut self, line: &str) -> Option<()> {
        let mut words = line.split_ascii_whitespace();
        let key = words
            .next()
            .filter(|_| self.block.matrix().rows > 0 && self.block.sum.is_none())?;
        let (name, part) = split_key(key);
        // Without its title, only this line shows that a matrix is one direction and not the total.
        if let (None, Some(flow)) = (
            self.block.flow,
            part.and_then(|it| ["1", "2"].iter().position(|n| it.ends_with(n))),
        ) {
            let printed = &mut self.block.printed;
            printed.flows[flow] = std::mem::take(&mut printed.main);
            self.block.flow = Some(flow);
        }
        self.block.sum = Some(hundredths(words.next()?)?);
        self.block.printed.is_total |= name != key;
        if self.block.test.is_none_or(|test| test.name != name) {
            self.name(name);
        }
        Some(())
    }

    fn lone_sum(&mut self, line: &str, collector: &mut Collector) -> Option<()> {
        let (key, sum) = line.split_once(' ')?;
        let sum = hundredths(sum.trim_ascii())?;
        // Beside a damaged matrix, a mean could hide the very cell that is low.
        if self.block.matrix().columns == 0 && !self.block.has_unread_row {
            self.block = Block::default();
            self.sums.add(key, sum, &mut self.session, collector);
        }
        Some(())
    }

    /// A device that stands alone, and so may be another program's.
    pub fn take_lone_device(&mut self) -> Option<Device> {
        let is_alone = !self.has_output() && self.session.run.machine.version.is_none();
        let devices = &mut self.session.run.machine.devices;
        (is_alone && devices.len() == 1)
            .then(|| devices.pop_first())?
            .map(|it| it.1)
    }

    /// Notes that the job was stopped from outside.
    pub fn stop(&mut self, note: String) {
        if !self.session.run.failed {
            self.session.run.cut_short(note);
        }
    }

    /// The test that has been announced, and has not printed its sum yet.
    fn open_test(&self) -> Option<&'static Test> {
        self.block.test.filter(|_| self.block.sum.is_none())
    }

    fn has_output(&self) -> bool {
        self.session.run.has_results()
            || self.block.first_line > 0
            || self.perf.has_values()
            || !self.sums.is_empty()
    }

    /// Only the first error counts: the others follow from it.
    pub fn fail(&mut self, line: &str, collector: &mut Collector) {
        if !self.session.run.failed {
            let test = self.open_test();
            self.session.run.failed = true;
            self.open(0, collector);
            self.session.fail(test, line, collector);
        }
    }

    /// Closes the block so far, and opens the next.
    fn open(&mut self, first_line: usize, collector: &mut Collector) {
        let block = std::mem::take(&mut self.block);
        self.block.first_line = first_line;
        self.session.close(block, collector);
    }

    pub fn finish(mut self, collector: &mut Collector) {
        self.open(0, collector);
        self.perf.close(&mut self.session, collector);
        self.sums.close(&mut self.session, collector);
        let lacks_tests = self.session.lacks_tests(self.session.version(collector));
        let mut run = self.session.run;
        if lacks_tests && !run.failed {
            run.cut_short("The log has fewer tests than its command asked for.".to_owned());
        }
        if self.perf.is_open && !run.failed {
            run.cut_short("The log ends before nvbandwidth's closing line.".to_owned());
        } else if !run.has_results() && !run.interrupted && !run.machine.is_fragment() {
            run.note("One run of nvbandwidth printed its header, but no matrix.");
        }
        collector.finish(run);
    }

    /// The session of a run that starts here. A command line applies to the first run after it.
    pub fn restart(&mut self, collector: &mut Collector) -> &mut Session {
        if self.has_output() || !self.session.run.machine.is_fragment() {
            let next = Self::new(&self.session.run.machine.label, None);
            std::mem::replace(self, next).finish(collector);
        }
        &mut self.session
    }
}
