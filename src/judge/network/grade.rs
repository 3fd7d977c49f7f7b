//! How each pair of the network's check stands.

use std::collections::{BTreeMap, BTreeSet};

use crate::data::LIMITS;
use crate::report::words::group;
use crate::report::{Endpoint, Network, NetworkPair, PairFailureKind};
use crate::stats::median;
use crate::topology::Topology;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Outcome {
    WrongData,
    NoTraffic,
    Slow,
    /// Slow, but no more than its wait for a CPU explains. Its NICs can do at least its rate.
    ShortOfCpu,
    Passed,
}

/// A pair that says something about the network.
pub(super) struct Graded<'a> {
    pub pair: &'a NetworkPair,
    /// The places of its endpoints.
    pub ends: [usize; 2],
    pub outcome: Outcome,
    /// 0 for a failure.
    pub rate: f64,
    /// What comparable pairs reach.
    pub mark: f64,
}

impl Graded<'_> {
    pub fn is_low(&self) -> bool {
        self.outcome <= Outcome::Slow
    }

    pub fn has_passed(&self) -> bool {
        self.outcome == Outcome::Passed
    }

    /// The larger share of the time for which one of its ends waited for a CPU.
    pub fn longest_wait(&self) -> Option<f64> {
        self.pair.cpu_wait.map(|[one, other]| one.max(other))
    }

    /// Whether neither this pair nor one at `rate` would be slow beside the other.
    pub fn is_about(&self, rate: f64) -> bool {
        let like = LIMITS.network.like;
        (self.rate * like..self.rate / like).contains(&rate)
    }

    pub fn other(&self, end: usize) -> usize {
        self.ends[usize::from(self.ends[0] == end)]
    }
}

/// Pairs that should be equally fast.
pub(super) struct Class {
    pub mark: f64,
    pub ceiling: Option<f64>,
    pub gpudirect: bool,
    /// The pairs that reach the mark.
    pub typical: Vec<usize>,
    /// The mark is low, but no lower than their wait for a CPU explains.
    pub is_short_of_cpu: bool,
}

impl Class {
    /// The mark as a share of what healthy NICs give at best.
    pub fn share(&self) -> Option<f64> {
        Some(self.mark / due(self.ceiling?, self.gpudirect))
    }

    pub fn is_low(&self) -> bool {
        !self.is_short_of_cpu && self.share().is_some_and(|it| it < LIMITS.network.usual)
    }
}

/// Whether a wait for a CPU can leave only this share of the rate that a `harmless` wait allows.
fn wait_explains(wait: f64, harmless: f64, share: f64) -> bool {
    wait - harmless >= (1.0 - harmless) * (1.0 - share) * LIMITS.network.cpu_loss
}

fn due(ceiling: f64, gpudirect: bool) -> f64 {
    ceiling
        * if gpudirect {
            1.0
        } else {
            LIMITS.network.without_gpudirect
        }
}

/// The line rate of an endpoint's interface. Hosts may differ in it by design.
fn socket_gbit(topology: &Topology, endpoint: &Endpoint) -> Option<f64> {
    let nics = topology
        .report
        .inventory
        .host_of(endpoint.gpu)?
        .nics
        .as_ref()?;
    let used = nics.iter().filter(|it| {
        endpoint
            .connection
            .nics
            .iter()
            .any(|name| Some(name) == it.netdev.as_ref())
    });
    used.filter_map(|it| it.rate_gbit).reduce(f64::max)
}

/// Leaves out the pairs of endpoints that are `explained`, whose rate tells nothing of a partner.
pub(super) fn grade<'a>(
    topology: &Topology,
    network: &'a Network,
    explained: &BTreeSet<usize>,
) -> (Vec<Graded<'a>>, Vec<Class>) {
    let graded = |pair: &'a NetworkPair| {
        let ends = [
            network.index_of(pair.gpus[0])?,
            network.index_of(pair.gpus[1])?,
        ];
        let (outcome, rate) = match pair.failure.as_ref().map(|it| it.kind) {
            None => (Outcome::Passed, pair.rate.filter(|&it| it > 0.0)?),
            Some(PairFailureKind::NoTraffic) => (Outcome::NoTraffic, 0.0),
            Some(PairFailureKind::WrongData) => (Outcome::WrongData, 0.0),
            Some(PairFailureKind::Setup) => return None,
        };
        let counts =
            outcome == Outcome::WrongData || !ends.iter().any(|end| explained.contains(end));
        counts.then_some(Graded {
            pair,
            ends,
            outcome,
            rate,
            mark: 0.0,
        })
    };
    let mut pairs = Vec::from_iter(network.pairs.iter().filter_map(graded));
    let traits = |it: &Endpoint| {
        let gbit = socket_gbit(topology, it).filter(|_| it.connection.is_socket());
        (
            topology.endpoint_ceiling(it),
            gbit,
            it.connection.gpudirect == Some(true),
        )
    };
    let traits = Vec::from_iter(network.endpoints.iter().map(traits));
    let class = |it: &Graded| {
        let [one, other] = it.ends.map(|end| traits[end]);
        let least = |a: Option<f64>, b: Option<f64>| Some(a?.min(b?).to_bits());
        (
            least(one.0, other.0),
            least(one.1, other.1),
            one.2 && other.2,
        )
    };
    let timed = pairs.iter().enumerate().filter(|(_, it)| !it.is_low());
    let mut classes = Vec::new();
    for ((ceiling, _, gpudirect), mut members) in group(timed.map(|(index, it)| (class(it), index)))
    {
        let ceiling = ceiling.map(f64::from_bits);
        let rates = Vec::from_iter(members.iter().map(|&it| (pairs[it].ends, pairs[it].rate)));
        let mark = mark(
            &rates,
            ceiling.map(|it| due(it, gpudirect) * LIMITS.network.usual),
        );
        // A job with one CPU for each rank makes all pairs wait.
        let fastest = members
            .iter()
            .map(|&it| &pairs[it])
            .filter(|it| it.rate >= mark);
        let waits = Vec::from_iter(fastest.filter_map(Graded::longest_wait));
        let usual_wait = median(&waits).unwrap_or(0.0);
        for &index in &members {
            let pair = &mut pairs[index];
            pair.mark = mark;
            pair.outcome = match (pair.rate / mark, pair.longest_wait()) {
                (share, _) if share >= LIMITS.network.like => Outcome::Passed,
                (share, Some(wait)) if wait_explains(wait, usual_wait, share) => {
                    Outcome::ShortOfCpu
                }
                _ => Outcome::Slow,
            };
        }
        members.retain(|&it| pairs[it].has_passed());
        let mut class = Class {
            mark,
            ceiling,
            gpudirect,
            typical: members,
            is_short_of_cpu: false,
        };
        class.is_short_of_cpu = class.is_low()
            && class
                .share()
                .is_some_and(|it| wait_explains(usual_wait, 0.0, it));
        classes.push(class);
    }
    (pairs, classes)
}

/// What sound pairs reach. One slow NIC lowers several pairs, so most may be slow.
fn mark(rates: &[([usize; 2], f64)], usual: Option<f64>) -> f64 {
    let mut bests = BTreeMap::<usize, f64>::new();
    for &(ends, rate) in rates {
        for end in ends {
            let best = bests.entry(end).or_default();
            *best = best.max(rate);
        }
    }
    let mut bests = Vec::from_iter(bests.into_values());
    bests.sort_by(f64::total_cmp);
    let upper_quartile = bests.get(bests.len() * 3 / 4).copied().unwrap_or(0.0);
    let from = |least: f64| {
        median(&Vec::from_iter(
            rates.iter().map(|it| it.1).filter(|&it| it >= least),
        ))
    };
    let mark = from(upper_quartile * LIMITS.network.like).unwrap_or(upper_quartile);
    // A few pairs that reach the usual rate show what all could.
    usual.filter(|&it| mark < it).and_then(from).unwrap_or(mark)
}
