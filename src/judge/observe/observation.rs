//! One result, as every later stage sees it.

use crate::catalog::{Crowd, Direction, Engine, Pattern, Test, Ways};
use crate::data::{Contention, LIMITS, Medium, Range};
use crate::report::{Cell, Health, MIB, Unit};
use crate::topology::{Area, Link, Path, Traffic};

pub struct Observation<'a> {
    pub source: Source,
    pub name: &'a str,
    /// `None` for a collective.
    pub test: Option<&'static Test>,
    pub cell: &'a Cell,
    pub traffic: Traffic,
    pub contention: Contention,
    pub link: Option<Link>,
    /// The cell's value, or that of one group of a collective.
    pub value: f64,
    /// Counted as the value is. Where GPUs share an uplink, a fair share of it.
    pub ceiling: Option<f64>,
    pub range: Option<&'static Range>,
    pub expected: Option<Thresholds>,
    /// The share of a copy's time that its launch may take.
    pub launch_share: f64,
    /// False if it neither accuses nor clears a part, since another result speaks for it.
    pub counts: bool,

    // Grading sets the rest.
    /// The same for comparable results.
    pub class: usize,
    /// What comparable links reach.
    pub mark: Option<f64>,
    /// A result below this share of a comparable one differs from it.
    pub like: Option<f64>,
    /// It is clearly worse than they are.
    pub stands_out: bool,
    pub grade: Grade,
    pub symptom: Symptom,
    /// The observation that shows the path to be sound, by its index.
    pub excuse: Option<usize>,
}

/// Where a cell lies in the report. On one path, that is also the order in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    Test { test: usize, cell: usize },
    Experiment(usize),
}

/// The values below which a result has each level.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub usual: f64,
    pub doubt: f64,
    pub fault: f64,
    /// The operator set them.
    pub declared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grade {
    Healthy,
    Low(Level),
    Cache,
    /// Launch cost or latency hides the link.
    Small,
    AboveCeiling,
    Busy,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Worth a warning.
    Unusual,
    /// A fault and a harmless cause would look the same.
    Doubtful,
    Faulty,
}

/// What kind of problem a low result shows. All but the first leave the link itself unaccused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symptom {
    Slow,
    /// A collective gets far slower as its size grows.
    Collapse,
    /// It is far slower in place than out of place, or the other way round.
    UnequalHalves,
    /// It is far slower than like runs in the same log.
    BelowLike,
    RemoteNuma,
    HostMemory,
    /// Low beside other cells, and not yet measured alone.
    Unconfirmed,
    Drift,
    LargeBuffers,
    Bidirectional,
    Asymmetry,
    Latency,
}

impl<'a> Observation<'a> {
    pub(super) fn new(source: Source, name: &'a str, cell: &'a Cell, traffic: Traffic) -> Self {
        Self {
            source,
            name,
            test: None,
            cell,
            traffic,
            contention: Contention::Collective,
            link: None,
            value: cell.value,
            ceiling: None,
            range: None,
            expected: None,
            launch_share: 0.0,
            counts: true,
            class: 0,
            mark: None,
            like: None,
            stands_out: false,
            grade: Grade::Unknown,
            symptom: Symptom::Slow,
            excuse: None,
        }
    }

    pub fn path(&self) -> Path {
        self.traffic.path
    }

    pub fn area(&self) -> Area {
        self.path().area()
    }

    pub fn medium(&self) -> Medium {
        self.traffic.medium
    }

    /// What ran. With one GPU on a host, a test of all its GPUs is a copy alone.
    pub fn pattern(&self) -> Option<Pattern> {
        Some(match self.test?.pattern {
            Pattern::Host(direction, ways, _) if self.contention != Contention::Crowd => {
                Pattern::Host(direction, ways, Crowd::Alone)
            }
            pattern => pattern,
        })
    }

    /// NCCL moves data with kernels.
    pub fn engine(&self) -> Engine {
        self.test.map_or(Engine::Sm, |test| test.engine)
    }

    /// The way of a copy between host and GPU.
    pub fn direction(&self) -> Option<Direction> {
        match self.pattern()? {
            Pattern::Host(direction, ..) => Some(direction),
            _ => None,
        }
    }

    pub fn unit(&self) -> Unit {
        self.test.map_or(Unit::GigabytesPerSecond, Test::unit)
    }

    pub fn is_latency(&self) -> bool {
        self.unit() == Unit::Nanoseconds
    }

    pub fn is_collective(&self) -> bool {
        self.test.is_none()
    }

    /// A rate with the path to itself: the plainest view of a link.
    pub fn is_plain(&self) -> bool {
        self.contention == Contention::OneWay && !self.is_latency()
    }

    /// Its buffer is known to be large enough to fill a link.
    pub fn fills_link(&self) -> bool {
        self.cell.size >= Some(LIMITS.copy.filling_mib * MIB)
    }

    /// Whether programs rely on this engine for this path, so that no other makes up for it.
    pub fn is_by_main_engine(&self) -> bool {
        match self.area() {
            Area::Memory => self.engine() == Engine::Sm,
            Area::Host => self.engine() == Engine::Ce,
            Area::Peer => self.engine() != Engine::Tma,
        }
    }

    pub fn in_test(&self) -> bool {
        matches!(self.source, Source::Test { .. })
    }

    /// A later round of a long check.
    pub fn is_round(&self) -> bool {
        self.cell.at_seconds.is_some() && !self.is_collective()
    }

    /// Part of the run proper: neither an experiment nor a later round.
    pub fn is_main(&self) -> bool {
        self.in_test() && !self.is_round()
    }

    pub fn level(&self) -> Option<Level> {
        match self.grade {
            Grade::Low(level) => Some(level),
            _ => None,
        }
    }

    pub fn is_low(&self) -> bool {
        self.level().is_some()
    }

    pub fn is_faulty(&self) -> bool {
        self.level() == Some(Level::Faulty)
    }

    /// Makes a low result no graver than `level`.
    pub fn cap(&mut self, level: Level) {
        if let Grade::Low(own) = &mut self.grade {
            *own = level.min(*own);
        }
    }

    /// It speaks of its path, and not of a cache, of launch cost or of other work.
    pub fn is_judged(&self) -> bool {
        matches!(self.grade, Grade::Healthy | Grade::Low(_) | Grade::Unknown)
    }

    /// It is well below comparable links, which under a shared load need not be its own fault.
    pub fn lags(&self) -> bool {
        let least = self.mark.map(|it| it * LIMITS.comparable.clearly_below);
        !self.is_latency() && Some(self.value) < least
    }

    pub fn share(&self) -> Option<f64> {
        self.ceiling.map(|ceiling| self.value / ceiling)
    }

    /// The value, turned so that more is better.
    pub fn merit(&self) -> f64 {
        match self.is_latency() {
            true => self.value.recip(),
            false => self.value,
        }
    }

    /// The cell's value for each GB/s on the link.
    pub fn scale(&self) -> f64 {
        match self.pattern() {
            Some(Pattern::LocalCopy) => 0.5,
            Some(Pattern::Peer(_, Ways::Both)) => 2.0,
            _ => 1.0,
        }
    }

    pub fn health(&self) -> Health {
        use Symptom::*;
        match (self.grade, self.symptom) {
            (Grade::Healthy, _) => Health::Healthy,
            (Grade::Busy, _) | (Grade::Low(_), Unconfirmed | HostMemory) => Health::Inconclusive,
            (Grade::Low(Level::Doubtful), Slow) => Health::Unknown,
            (Grade::Low(_), _) => Health::Low,
            (Grade::Cache, _) => Health::Cache,
            (Grade::Small | Grade::AboveCeiling | Grade::Unknown, _) => Health::Unknown,
        }
    }
}

/// The result that shows a problem best: plain, grave, part of the run, and furthest below the mark.
pub fn worst<'a, 'b>(observations: &[&'b Observation<'a>]) -> Option<&'b Observation<'a>> {
    let rank = |it: &Observation| {
        let level = std::cmp::Reverse(it.level());
        (
            level,
            !it.is_plain(),
            !it.is_main(),
            it.is_latency(),
            !it.is_by_main_engine(),
        )
    };
    let standing = |it: &Observation| {
        let standing = it.value / it.ceiling.or(it.mark).unwrap_or(1.0);
        if it.is_latency() { -standing } else { standing }
    };
    let order = |a: &&Observation, b: &&Observation| {
        (rank(a).cmp(&rank(b))).then(standing(a).total_cmp(&standing(b)))
    };
    observations.iter().copied().min_by(order)
}

impl Source {
    /// The test's place in the report. `None` for an experiment.
    pub fn test(self) -> Option<usize> {
        match self {
            Self::Test { test, .. } => Some(test),
            Self::Experiment(_) => None,
        }
    }
}
