//! The text of one start of nccl-tests, and whether all of it is there.

use super::row::{factor, overlap};
use super::{Row, Sweep, word_after};
use crate::import::MAX_GPUS;
use crate::import::collector::Collector;
use crate::import::command::{CommandLine, collective_of};
use crate::import::lines::excerpt;
use crate::import::machine::{Device, pci_address};
use crate::report::size_in_words;

/// The parts of a run's output, in their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Nothing,
    Version,
    Name,
    Flags,
    Devices,
    Columns,
    Rows,
    Footer,
}

/// The sizes that the header announces.
#[derive(Clone, Copy, Default)]
struct Sizes {
    least: u64,
    most: u64,
    factor: u64,
    step: u64,
}

impl Sizes {
    fn after(self, size: u64) -> u64 {
        match (self.factor, self.step) {
            (..=1, step @ 1..) => size.saturating_add(step),
            (factor, _) => size.max(1).saturating_mul(factor.max(2)),
        }
    }
}

pub(super) struct Run {
    pub sweep: Sweep,
    pub part: Part,
    sizes: Sizes,
    /// The size and the busbw of the latest row.
    pub latest: Option<(u64, f64)>,
    reached: u64,
    /// The number of rows so far, and the sum of their mean busbw.
    total: (usize, f64),
    /// The footer's count of failed checks.
    pub failed_checks: Option<u64>,
}

impl Run {
    pub fn new(sweep: Sweep, command: Option<&CommandLine>) -> Self {
        // The header replaces these, if it is there.
        let sizes = command.map(|it| Sizes {
            most: it.bytes("-e", "--maxbytes").unwrap_or(0),
            factor: it.number("-f", "--stepfactor").unwrap_or(0),
            ..Sizes::default()
        });
        Self {
            sweep,
            part: Part::Nothing,
            sizes: sizes.unwrap_or_default(),
            latest: None,
            reached: 0,
            total: (0, 0.0),
            failed_checks: None,
        }
    }

    pub fn heading(&mut self, part: Part, words: &str) -> Option<()> {
        self.part = part;
        let (sweep, number) = (&mut self.sweep, |key| word_after(words, key)?.parse().ok());
        match part {
            Part::Version => {
                sweep.run.machine.version = words.split(' ').next().map(excerpt);
                sweep.nccl_version = word_after(words, "nccl-library=")?.parse().ok();
            }
            Part::Name => sweep.name = Some(collective_of(words.trim_ascii())?.to_owned()),
            Part::Flags => {
                let threads: u64 = words.split(' ').next()?.parse().ok()?;
                let gpus = threads.checked_mul(number("nGpus ")?)?;
                sweep.job.gpus_per_process = Some(gpus as usize).filter(|it| (1..=64).contains(it));
                sweep.run.settings.skip_verification = number("validation:") == Some(0);
                (self.sizes.least, self.sizes.most) = (number("minBytes ")?, number("maxBytes ")?);
                self.sizes.factor = 0;
                match word_after(words, "step:")?.split_once('(')? {
                    (factor, "factor)") => self.sizes.factor = factor.parse().ok()?,
                    (step, _) => self.sizes.step = step.parse().ok()?,
                }
            }
            _ => {}
        }
        Some(())
    }

    pub fn cap(&mut self, most: u64) {
        self.sizes.most = most;
    }

    pub fn has_rank(&self, rank: usize) -> bool {
        self.sweep.run.machine.devices.contains_key(&rank)
    }

    /// Whether it has listed as many GPUs as one process drives.
    pub fn has_own_ranks(&self) -> bool {
        self.sweep.run.machine.devices.len() >= self.sweep.job.gpus_per_process.unwrap_or(1)
    }

    pub fn first_host(&self) -> Option<&str> {
        let first = self.sweep.run.machine.devices.values().next();
        first.map(|device| &device.host[..])
    }

    pub fn list(&mut self, rank: Rank) {
        self.part = self.part.max(Part::Devices);
        self.sweep.add_rank(rank.number, rank.device, &rank.slot);
        self.sweep
            .members
            .extend(rank.prints.then_some(rank.number));
    }

    pub fn push(&mut self, row: Row, collector: &mut Collector) {
        let out_of_place = row.out_of_place.busbw;
        let in_place = row.in_place.as_ref().map_or(out_of_place, |it| it.busbw);
        self.total = (
            self.total.0 + 1,
            self.total.1 + out_of_place.midpoint(in_place),
        );
        (self.part, self.latest) = (Part::Rows, Some((row.size, out_of_place)));
        self.reached = self.reached.max(row.size);
        self.sweep.rows.push(row);
        // An endless run (-N 0) is folded as it comes.
        if self.sweep.rows.len() >= 1 << 14 {
            self.sweep.flush(collector);
        }
    }

    /// Whether the rows have the mean that a footer gives.
    pub fn has_mean(&self, mean: f64) -> bool {
        (self.total.1 / self.total.0 as f64 - mean).abs() <= 0.01 * mean + 0.01
    }

    /// Whether there is one row for each size that the header announces.
    fn has_every_row(&self) -> bool {
        let sizes = std::iter::successors(Some(self.sizes.least), |&it| Some(self.sizes.after(it)));
        let due = sizes
            .take(self.total.0 + 1)
            .take_while(|&it| it <= self.sizes.most);
        let is_whole = |row: &Row| row.in_place.is_some();
        self.sizes.most > 0 && due.count() == self.total.0 && self.sweep.rows.iter().all(is_whole)
    }

    /// Holds the rows against each other and against the footer, whose means are given.
    pub fn check(&mut self, means: &[f64]) {
        let is_off = !means.is_empty() && !means.iter().any(|&mean| self.has_mean(mean));
        let is_off = is_off && self.has_every_row();
        let Sweep { rows, run, .. } = &mut self.sweep;
        if is_off {
            run.cut_short("The rows do not have the average that the footer gives: the log was edited, or mixes several runs.".to_owned());
        }
        let mut factors = Vec::from_iter(rows.iter().map(|row| factor(&row.out_of_place)));
        factors.retain(|it| it.end() - it.start() < 0.1);
        factors.sort_by(|a, b| a.start().total_cmp(b.start()));
        if let Some(usual) = factors.get(factors.len() / 2) {
            // Tables that were retyped may have lost a decimal.
            let (usual, before) = (usual.start() * 0.98..=usual.end() * 1.02, rows.len());
            rows.retain(|row| !overlap(&factor(&row.out_of_place), &usual).is_empty());
            if rows.len() < before {
                run.cut_short(DAMAGED_ROW.to_owned());
            }
        }
        if self.failed_checks == Some(0) && rows.iter().any(|row| row.wrong() > 0) {
            rows.retain(|row| row.wrong() == 0);
            run.cut_short(
                "Rows count wrong elements, but the footer counts none. Those rows were left out."
                    .to_owned(),
            );
        }
        (self.sweep).count_failed_checks(self.failed_checks.unwrap_or(0));
    }

    /// Without a footer, nothing shows that the run outlived this line.
    pub fn doubt_end(&mut self, line: &str) {
        let run = &mut self.sweep.run;
        if self.part == Part::Rows && !run.failed && !run.interrupted {
            run.cut_short(format!("The table has no footer, and the log says: {line}"));
        }
    }

    /// `is_checked_in_rows` is false where only the footer tells of wrong data.
    pub fn finish(mut self, is_checked_in_rows: bool, collector: &mut Collector) {
        let Sizes { most, .. } = self.sizes;
        let is_short = self.sizes.after(self.reached) <= most;
        let run = &mut self.sweep.run;
        let is_open = self.part > Part::Nothing && self.part < Part::Footer && !run.failed;
        match self.reached {
            _ if !is_open => {}
            0 => run.cut_short(
                "A run of nccl-tests stops before its first row: it hung, or the log is cut off."
                    .to_owned(),
            ),
            reached if is_short => run.cut_short(format!(
                "The table stops at {} of {}: the run hung, or the log is cut off.",
                size_in_words(reached),
                size_in_words(most)
            )),
            _ if most > 0 && !is_checked_in_rows && !run.settings.skip_verification => {
                run.cut_short(
                    "The footer is missing, which alone says whether the data arrived intact."
                        .to_owned(),
                );
            }
            _ => {}
        }
        self.sweep.finish(collector);
    }
}

pub(super) const DAMAGED_ROW: &str = "A row of the table is cut off, or its size, time, algbw and busbw do not agree. What does not agree was left out.";

/// A line such as `Rank 0 Group 0 Pid 12 on node01 device 0 [0000:1b:00] NAME`.
pub(super) struct Rank {
    pub number: usize,
    pub device: Device,
    /// Its PCI address, of which old versions print only the bus.
    slot: String,
    /// It is in the first rank's group.
    prints: bool,
}

impl Rank {
    pub fn parse(line: &str) -> Option<Self> {
        let number = word_after(line, "Rank ")?.parse().ok();
        let (address, name) = line.split_once('[')?.1.split_once(']')?;
        Some(Self {
            number: number.filter(|&rank| rank < MAX_GPUS)?,
            device: Device {
                name: excerpt(name.trim_ascii()),
                host: word_after(line, " on ").map_or_default(excerpt),
                ranked: true,
                ordinal: word_after(line, " device ")?.parse().ok()?,
                pci_address: pci_address(address),
            },
            slot: excerpt(address),
            prints: word_after(line, " Group ").is_none_or(|group| group == "0"),
        })
    }
}
