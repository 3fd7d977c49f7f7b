//! The little that a comparison needs of a report, so that thousands fit in memory.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{self, Facts};
use crate::catalog::{Crowd, Pattern, Ways};
use crate::data::{LIMITS, Medium};
use crate::judge::network::may_be_loaded;
use crate::judge::observe::copies::Observer;
use crate::report::words::{count, group, label};
use crate::report::{
    Cell, Code, Command, Endpoint, Failure, FailureKind, Finding, GIB, Health, Network,
    NetworkPair, Origin, Position, Report, Severity, TestResult, Unit, Verdict,
};
use crate::stats;
use crate::topology::{Path, Topology, Traffic};

pub struct Digest {
    pub(super) name: String,
    pub(super) class: Class,
    /// What is wrong with it when judged alone.
    pub(super) faults: Vec<Finding>,
    pub(super) verdict: Verdict,
    /// It has no verdict only because no range is known, which its peers can make up for.
    pub(super) lacks_only_range: bool,
    /// Why it has no verdict alone, unless it lacks only a range and is not low.
    pub(super) doubt: Option<Finding>,
    /// Cells are missing for reasons that say nothing about the hardware.
    pub(super) incomplete: bool,
    /// By name; a collective's includes its type, operation and ranks.
    pub(super) tests: BTreeMap<String, Test>,
    pub(super) facts: Facts,
    /// The report without its results.
    pub(super) machine: Report,
}

/// Only results of one class are peers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class {
    pub label: Option<&'static str>,
    /// The program that measured.
    pub method: String,
    pub models: BTreeSet<String>,
    pub hosts: usize,
    pub gpus: usize,
}

impl Class {
    /// Whether this is a machine like `whole` that has fewer GPUs.
    pub fn lacks_gpus_of(&self, whole: &Self) -> bool {
        (self.label, &self.models, self.hosts) == (whole.label, &whole.models, whole.hosts)
            && (1..whole.gpus).contains(&self.gpus)
    }
}

impl std::fmt::Display for Class {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let models: Vec<&str> = self.models.iter().map(String::as_str).collect();
        write!(
            f,
            "{} by {} on ",
            self.label.unwrap_or("measured"),
            self.method
        )?;
        match models[..] {
            [] => f.write_str(&count(self.gpus, "unnamed GPU"))?,
            _ => write!(f, "{} x {}", self.gpus, models.join(" or "))?,
        }
        if self.hosts > 1 {
            write!(f, " in {} hosts", self.hosts)?;
        }
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct Test {
    /// Absent for a collective.
    pub pattern: Option<Pattern>,
    pub unit: Unit,
    /// In the order of their places.
    pub points: Vec<Point>,
    pub failures: Vec<Failure>,
}

/// A position, then a buffer size.
pub(super) type Place = (Position, Option<u64>);

#[derive(Clone)]
pub(super) struct Point {
    pub place: Place,
    pub traffic: Traffic,
    pub value: f64,
    /// The standard error as a fraction of the value; zero where unknown.
    pub noise: f64,
    /// Other work, or the job's placement, may have lowered it.
    pub busy: bool,
}

impl Digest {
    pub fn new(name: String, report: &Report) -> Self {
        let topology = Topology::new(report);
        let is_fault = |it: &&Finding| it.severity == Severity::Fault;
        let gpus = &report.inventory.gpus;
        let method = match (&report.origin, report.command) {
            (Origin::Log { program, .. }, _) => program,
            (_, Command::Check) => "linkgauge check",
            _ => "linkgauge",
        };
        let mut failures = report.tests.iter().flat_map(|test| &test.failures);
        // Such a finding names known GPUs only if their result is low on some network.
        let is_low = |it: &Finding| {
            let mut named = it.gpus.iter().filter_map(|&gpu| topology.gpus.get(gpu));
            named.any(|it| it.product.is_some())
        };
        let tests = group(report.tests.iter().map(|test| (name_of(test), test)));
        Self {
            name,
            class: Class {
                label: label(report),
                method: method.to_owned(),
                models: (gpus.iter().map(|gpu| gpu.name.clone()))
                    .filter(|name| !name.is_empty())
                    .collect(),
                hosts: report.inventory.hosts.len().max(1),
                gpus: gpus.len(),
            },
            faults: report.findings.iter().filter(is_fault).cloned().collect(),
            verdict: report.verdict,
            lacks_only_range: (report.findings.iter())
                .all(|it| it.verdict() == Verdict::Healthy || it.is(Code::Unjudged)),
            doubt: (report.findings.iter())
                .filter(|it| it.verdict() == Verdict::Inconclusive)
                .find(|it| !it.is(Code::Unjudged) || is_low(it))
                .cloned(),
            incomplete: report.interrupted
                || failures.any(|failure| failure.kind == FailureKind::Unmeasured),
            tests: (tests.into_iter())
                .filter_map(|(name, runs)| Some((name, Test::new(&runs, &topology)?)))
                .chain(
                    report
                        .network
                        .iter()
                        .map(|it| ("network".into(), Test::of_network(it))),
                )
                .collect(),
            facts: facts::of(report),
            machine: Report::new(
                report.command,
                report.origin.clone(),
                report.inventory.clone(),
            ),
        }
    }

    pub(super) fn has_unknown_size(&self) -> bool {
        let mut points = self.tests.values().flat_map(|test| &test.points);
        points.any(|point| point.place.1.is_none())
    }
}

fn name_of(test: &TestResult) -> String {
    let mut words = vec![test.name.clone()];
    if let Some(run) = &test.collective {
        words.extend([run.datatype.clone(), run.operation.clone()]);
        words.extend(run.root.map(|root| format!("root {root}")));
        words.extend(
            run.ranks
                .map(|ranks| format!("on {}", count(ranks, "rank"))),
        );
        words.retain(|word| !word.is_empty() && word != "none");
    }
    words.join(" ")
}

impl Test {
    fn new(runs: &[&TestResult], topology: &Topology) -> Option<Self> {
        let first = runs.first()?;
        let mut observer = Observer::new(topology);
        let test = observer.begin(first);
        let pattern = test.map(|test| test.pattern);
        // A collective's columns only number its sizes.
        let position = |at: Position| {
            if pattern.is_some() {
                at
            } else {
                Position { row: 0, column: 0 }
            }
        };
        let place = |cell: &Cell| (position(cell.position()), cell.size);
        let mut cells: Vec<&Cell> = runs.iter().flat_map(|run| &run.cells).collect();
        cells.sort_by_key(|cell| place(cell));
        let rounds = cells.chunk_by(|one, other| place(one) == place(other));
        let gpus = first
            .collective
            .as_ref()
            .map(|run| run.gpus.as_slice().into());
        let mut traffic = |cell| match test {
            Some(test) => observer.traffic(test, cell).0,
            None => Traffic {
                path: Path::Group(0),
                medium: Medium::PciePeer,
                members: gpus.clone(),
                both_ways: false,
            },
        };
        let remote = topology
            .report
            .findings
            .iter()
            .filter(|it| it.is(Code::RemoteNuma));
        let remote = BTreeSet::from_iter(remote.flat_map(|it| &it.gpus).map(|&it| Path::Host(it)));
        let is_loaded = pattern.is_none() && may_be_loaded(topology, &topology.report.findings);
        let points = rounds.filter_map(|cells| {
            let mut point = point(place(cells.first()?), traffic(cells.first()?), cells)?;
            point.busy |= is_loaded || remote.contains(&point.traffic.path);
            Some(point)
        });
        let failures = runs.iter().flat_map(|run| &run.failures);
        Some(Self {
            pattern,
            unit: first.unit,
            points: points.collect(),
            failures: Vec::from_iter(
                failures
                    .filter(|it| it.kind != FailureKind::Unmeasured)
                    .cloned(),
            ),
        })
    }

    fn of_network(network: &Network) -> Self {
        /// The size follows the rate, and always fills the NIC.
        const SIZE: Option<u64> = Some(GIB);
        let had_cpus = |it: &&NetworkPair| {
            let mut waits = it.cpu_wait.iter().flatten();
            it.rate.is_some() && waits.all(|&it| it < LIMITS.compare.change)
        };
        let had_cpus =
            BTreeSet::from_iter(network.pairs.iter().filter(had_cpus).flat_map(|it| it.gpus));
        let point = |endpoint: &Endpoint| {
            Some(Point {
                place: (
                    Position {
                        row: 0,
                        column: endpoint.gpu,
                    },
                    SIZE,
                ),
                traffic: Traffic {
                    path: Path::Nics(endpoint.gpu),
                    medium: Medium::PciePeer,
                    members: None,
                    both_ways: false,
                },
                value: endpoint.rate.filter(|it| (0.0..1e15).contains(it))?,
                noise: 0.0,
                // TCP follows the load on the CPUs.
                busy: endpoint.connection.is_socket()
                    || !had_cpus.contains(&endpoint.gpu)
                    || !matches!(endpoint.health, Some(Health::Healthy | Health::Low)),
            })
        };
        Self {
            pattern: None,
            unit: Unit::GigabytesPerSecond,
            points: network.endpoints.iter().filter_map(point).collect(),
            failures: Vec::new(),
        }
    }

    /// The points at one position, a size each.
    pub fn at(&self, position: Position) -> &[Point] {
        let start = self
            .points
            .partition_point(|point| point.place.0 < position);
        let end = self
            .points
            .partition_point(|point| point.place.0 <= position);
        self.points.get(start..end).unwrap_or_default()
    }

    /// Whether a cell uses only the GPUs that it names.
    pub fn is_direct(&self, point: &Point) -> bool {
        let is_crowd = matches!(
            self.pattern,
            Some(Pattern::Host(_, _, Crowd::All | Crowd::Batch))
        );
        !is_crowd && point.traffic.members.is_none() && self.pattern.is_some()
    }

    /// Whether values move between runs by more than the samples of one run show.
    pub fn wanders(&self) -> bool {
        use Pattern::Host;
        self.unit == Unit::Nanoseconds
            || matches!(
                self.pattern,
                None | Some(Host(_, Ways::Both, _) | Host(_, _, Crowd::All | Crowd::Batch))
            )
    }
}

/// One point for a cell, or for all the rounds of a long check.
fn point(place: Place, traffic: Traffic, cells: &[&Cell]) -> Option<Point> {
    // One stall can spoil half of a collective's row. With one rank, its bus bandwidth is zero.
    let value = |cell: &Cell| match &cell.collective {
        Some(timed) if cell.value > 0.0 => timed.halves().map(|it| it.busbw).fold(0.0, f64::max),
        _ if cell.value > 0.0 => cell.value,
        _ => cell.algbw.unwrap_or(0.0),
    };
    let (value, spread, samples) = match cells {
        [cell] => (value(cell), cell.spread, cell.samples.len()),
        rounds => {
            let values: Vec<f64> = rounds.iter().map(|cell| value(cell)).collect();
            (
                stats::median(&values)?,
                stats::spread(&values),
                values.len(),
            )
        }
    };
    (0.0..1e15).contains(&value).then(|| Point {
        place,
        traffic,
        value,
        // Samples in a row are not independent, so many of them help only so far.
        noise: spread.unwrap_or(0.0) / (samples.clamp(1, 4) as f64).sqrt(),
        busy: cells
            .iter()
            .any(|cell| cell.health == Some(Health::Inconclusive)),
    })
}
