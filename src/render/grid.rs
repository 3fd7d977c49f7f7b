//! A test's cells, arranged for showing. Nothing here trusts a saved report's indices.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use super::words::{self, extent, group, percent, rounded};
use crate::catalog::{self, Crowd, Pattern, Ways};
use crate::report::{
    Cell, FailureKind, Health, Inventory, Knee, Place, Position, TestResult, Unit,
};
use crate::stats;

/// With more GPUs than this, a matrix of results is too wide to read.
pub const WIDEST: usize = 16;
/// Longer lists of cells, curves or failures are cut here.
pub const LIST_LIMIT: usize = 8;

/// What one position of a matrix shows.
#[derive(Clone, Copy, Debug)]
pub enum Entry<'a> {
    Measured(&'a Cell),
    Failed(FailureKind),
}

impl<'a> Entry<'a> {
    pub fn cell(self) -> Option<&'a Cell> {
        match self {
            Self::Measured(cell) => Some(cell),
            Self::Failed(_) => None,
        }
    }

    pub fn mark(self) -> Option<Mark> {
        match self {
            Self::Measured(cell) => Mark::of(cell),
            Self::Failed(kind) => Some(Mark::of_failure(kind)),
        }
    }

    /// The result times `scale`, and the sign of its mark.
    pub fn text(self, scale: f64) -> String {
        let value = self.cell().map(|cell| rounded(cell.value * scale));
        value.unwrap_or_default() + self.mark().map_or("", Mark::sign)
    }
}

/// Why a position needs a second look, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Failed,
    Low,
    Unmeasured,
    Inconclusive,
    Cache,
}

impl Mark {
    pub fn of(cell: &Cell) -> Option<Self> {
        match cell.health? {
            Health::Low => Some(Self::Low),
            Health::Inconclusive => Some(Self::Inconclusive),
            Health::Cache => Some(Self::Cache),
            Health::Healthy | Health::Unknown => None,
        }
    }

    pub fn of_failure(kind: FailureKind) -> Self {
        match kind {
            FailureKind::Unmeasured => Self::Unmeasured,
            _ => Self::Failed,
        }
    }

    /// Whether the mark counts against the hardware.
    pub fn is_bad(self) -> bool {
        matches!(self, Self::Failed | Self::Low)
    }

    /// Follows a result, or stands in for a missing one.
    pub fn sign(self) -> &'static str {
        match self {
            Self::Failed => "FAILED",
            Self::Low => "!",
            Self::Unmeasured => "none",
            Self::Inconclusive => "?",
            Self::Cache => "c",
        }
    }

    pub fn word(self, unit: Unit) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Low if unit == Unit::Nanoseconds => "slow",
            Self::Low => "low",
            Self::Unmeasured => "not measured",
            Self::Inconclusive => "inconclusive",
            Self::Cache => "cache, not memory",
        }
    }
}

pub struct Grid<'a> {
    pub test: &'a TestResult,
    pub pattern: Option<Pattern>,
    /// The worst that was seen at each position.
    pub entries: BTreeMap<Position, Entry<'a>>,
}

impl<'a> Grid<'a> {
    pub fn new(test: &'a TestResult) -> Self {
        let measured = (test.cells.iter()).map(|cell| (cell.position(), Entry::Measured(cell)));
        let failed = test.failures.iter().flat_map(|failure| {
            (failure.cells.iter()).map(|&position| (position, Entry::Failed(failure.kind)))
        });
        let mut seen: Vec<_> = measured.chain(failed).collect();
        seen.sort_by(|a, b| (a.0.cmp(&b.0)).then_with(|| worse_first(test.unit, a.1, b.1)));
        seen.dedup_by_key(|&mut (position, _)| position);
        Self {
            test,
            pattern: catalog::by_name(&test.name).map(|known| known.pattern),
            entries: seen.into_iter().collect(),
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = &'a Cell> {
        self.entries.values().filter_map(|entry| entry.cell())
    }

    /// The GPUs that the entries are about, in ascending order.
    pub fn gpus(&self) -> Vec<usize> {
        let ends = self.entries.keys().map(|&at| self.ends(at));
        let gpus = ends.flat_map(|(gpu, peer)| gpu.into_iter().chain(peer));
        BTreeSet::from_iter(gpus).into_iter().collect()
    }

    /// Whether both rows and columns are GPUs.
    pub fn is_square(&self) -> bool {
        let mut positions = self.entries.keys();
        positions.any(|&at| self.ends(at).1.is_some())
    }

    /// The GPU that a position is about, and its peer.
    pub fn ends(&self, at: Position) -> (Option<usize>, Option<usize>) {
        use Pattern::*;
        match self.pattern {
            _ if self.test.collective.is_some() => (None, None),
            Some(Peer(..) | PeerLatency | CountedLatency) => (Some(at.row), Some(at.column)),
            None if self.test.rows > 1 => (Some(at.row), Some(at.column)),
            Some(Bisect) => (Some(at.row), None),
            Some(BroadcastFromAll | MulticastPut | MulticastReduce) => (None, None),
            _ => (Some(at.column), None),
        }
    }

    /// `GPU 3`, `GPU 3 writing to GPU 5`.
    pub fn place(&self, inventory: &Inventory, at: Position) -> String {
        let verb = match self.pattern {
            Some(Pattern::Peer(catalog::Access::Write, Ways::One)) => "writing to",
            Some(Pattern::Peer(catalog::Access::Read, Ways::One) | Pattern::PeerLatency) => {
                "reading from"
            }
            _ => "with",
        };
        let name = |gpu| inventory.gpu_in_words(gpu);
        match self.ends(at) {
            (Some(gpu), Some(peer)) => format!("{} {verb} {}", name(gpu), name(peer)),
            (Some(gpu), None) => name(gpu),
            (None, _) => "All GPUs".into(),
        }
    }

    /// The worst few of the marked entries, or else the one slowest.
    pub fn worst(&self) -> Vec<(Position, Entry<'a>)> {
        let mut ranked: Vec<_> = self.entries.iter().map(|(&at, &e)| (at, e)).collect();
        ranked.sort_by(|a, b| worse_first(self.test.unit, a.1, b.1));
        ranked.truncate(self.marks().values().flatten().count().clamp(1, LIST_LIMIT));
        ranked
    }

    /// The numbers that belong beside a cell's value, with their names.
    pub fn beside(&self, cell: &Cell) -> Vec<(&'static str, f64)> {
        let flow_from = |gpu| cell.flows.iter().find(|f| f.source == Place::Gpu(gpu));
        match self.pattern {
            Some(Pattern::LocalCopy) => vec![("memory traffic", 2.0 * cell.value)],
            Some(Pattern::Host(_, Ways::Both, _)) => {
                let opposing = cell.flows.iter().find(|flow| !flow.reported);
                opposing.map_or_default(|flow| {
                    vec![("other way", flow.value), ("sum", cell.value + flow.value)]
                })
            }
            Some(Pattern::Peer(_, Ways::Both)) => {
                let flows = flow_from(cell.row).zip(flow_from(cell.column));
                flows.map_or_default(|(out, back)| {
                    vec![("outward", out.value), ("back", back.value)]
                })
            }
            _ => Vec::new(),
        }
    }

    /// Each kind of number beside the values, for every entry in order.
    pub fn rows_beside(&self) -> Vec<(&'static str, Vec<Option<f64>>)> {
        if self.cells().all(|cell| self.beside(cell).is_empty()) {
            return Vec::new();
        }
        let beside = |entry: &Entry| entry.cell().map_or_default(|cell| self.beside(cell));
        let all: Vec<_> = self.entries.values().map(beside).collect();
        let names = all
            .iter()
            .max_by_key(|beside| beside.len())
            .into_iter()
            .flatten();
        let row = |index: usize| all.iter().map(|b| Some(b.get(index)?.1)).collect();
        names
            .enumerate()
            .map(|(index, name)| (name.0, row(index)))
            .collect()
    }

    /// The sum over the GPUs, where all were measured in one window and none failed.
    pub fn total(&self) -> Option<f64> {
        let shared = matches!(
            self.pattern,
            Some(Pattern::Host(_, _, Crowd::Batch) | Pattern::Bisect)
        );
        let values = self.entries.values().map(|e| Some(e.cell()?.value));
        values.sum::<Option<f64>>().filter(|_| shared)
    }

    /// The cells of each position in order of size, if any position has several sizes.
    /// A collective is one curve.
    pub fn curves(&self) -> BTreeMap<Position, Vec<&'a Cell>> {
        let origin = Position { row: 0, column: 0 };
        let whole = self.test.collective.is_some();
        let sized = self.test.cells.iter().filter(|cell| cell.size.is_some());
        let first = sized.clone().next().map(|cell| cell.size);
        if !whole && sized.clone().all(|cell| Some(cell.size) == first) {
            return BTreeMap::new();
        }
        let mut curves = group(sized.map(|c| (if whole { origin } else { c.position() }, c)));
        for curve in curves.values_mut() {
            curve.sort_by_key(|cell| cell.size);
        }
        let varies = |curve: &Vec<&Cell>| curve.array_windows().any(|[a, b]| a.size != b.size);
        if !whole && !curves.values().any(varies) {
            curves.clear();
        }
        curves
    }

    /// The first few curves, with those that have low cells preferred; and how many are left out.
    pub fn chief_curves(&self, all: bool) -> (Vec<(Position, Vec<&'a Cell>)>, usize) {
        let mut curves: Vec<_> = self.curves().into_iter().collect();
        let limit = if all { usize::MAX } else { LIST_LIMIT };
        let hidden = curves.len().saturating_sub(limit);
        curves.sort_by_key(|(_, cells)| !cells.iter().any(|c| c.health == Some(Health::Low)));
        curves.truncate(limit);
        curves.sort_by_key(|&(at, _)| at);
        (curves, hidden)
    }

    pub fn knees(&self, at: Position) -> impl Iterator<Item = &'a Knee> {
        (self.test.knees.iter()).filter(move |knee| knee.position == at)
    }

    /// `87% to 88% of the 450.0 ceiling`.
    pub fn shares(&self) -> Option<String> {
        let shares = extent(self.cells().filter_map(Cell::share), percent)?;
        let ceilings = extent(self.cells().filter_map(|cell| cell.ceiling), rounded)?;
        Some([&shares, " of the ceiling (", &ceilings, ")"].concat())
    }

    /// `memory traffic 2232`, and the like for each number beside the values.
    pub fn asides(&self) -> Vec<String> {
        let show = |(name, values): (&str, Vec<Option<f64>>)| {
            Some(format!(
                "{name} {}",
                extent(values.into_iter().flatten(), rounded)?
            ))
        };
        let total = self.total().filter(|_| self.entries.len() > 1);
        let total = total.map(|total| format!("total {}", rounded(total)));
        self.rows_beside()
            .into_iter()
            .filter_map(show)
            .chain(total)
            .collect()
    }

    /// The whole matrix in one sentence.
    pub fn overview(&self) -> String {
        let values: Vec<f64> = self.cells().map(|cell| cell.value).collect();
        let median = stats::median(&values).filter(|_| values.len() > 2);
        let widest = self.cells().filter_map(|cell| cell.spread).reduce(f64::max);
        let unit = self.test.unit.symbol();
        let parts = [
            extent(values.iter().copied(), rounded).map(|range| format!("{range} {unit}")),
            median.map(|median| format!("median {}", rounded(median))),
            self.shares(),
            widest.map(|spread| format!("worst spread {}", words::spread(spread))),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    /// The overview, and the numbers beside the values.
    pub fn digest(&self) -> String {
        let mut parts = vec![self.overview(), self.asides().join(", ")];
        parts.retain(|part| !part.is_empty());
        parts.join("; ")
    }

    /// The marks of all the cells, of which a curve has many at each position.
    pub fn all_marks(&self) -> BTreeSet<Mark> {
        self.test.cells.iter().filter_map(Mark::of).collect()
    }

    /// The positions that bear each mark.
    pub fn marks(&self) -> BTreeMap<Mark, Vec<Position>> {
        let entries = self.entries.iter();
        group(entries.filter_map(|(&at, entry)| Some((entry.mark()?, at))))
    }
}

/// Marked entries come first, then the slower.
pub fn worse_first(unit: Unit, a: Entry, b: Entry) -> Ordering {
    let rank = |entry: Entry| (entry.mark().is_none(), entry.mark());
    let speed = |entry: Entry| match (entry.cell(), unit) {
        (Some(cell), Unit::Nanoseconds) => -cell.value,
        (Some(cell), Unit::GigabytesPerSecond) => cell.value,
        (None, _) => 0.0,
    };
    (rank(a).cmp(&rank(b))).then(speed(a).total_cmp(&speed(b)))
}
