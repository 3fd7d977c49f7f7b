//! What the pairs so far tell about each endpoint.

use std::collections::BTreeSet;

use super::blame::Blame;
use super::grade::{Class, Graded, Outcome, grade};
use crate::data::LIMITS;
use crate::judge::locate::Culprit;
use crate::report::{Endpoint, Network};
use crate::topology::{Part, Topology};

pub(super) struct Search<'a> {
    pub topology: &'a Topology<'a>,
    pub network: &'a Network,
    pub pairs: Vec<Graded<'a>>,
    pub classes: Vec<Class>,
    /// The pairs of each endpoint.
    pairs_of: Vec<Vec<usize>>,
    /// Endpoints that have a finding of another kind, or that could not take part.
    pub explained: BTreeSet<usize>,
    pub blame: Blame,
    /// Most low pairs passed once they ran alone, so that only such a result can convict.
    pub is_congested: bool,
    pub hosts: usize,
}

impl<'a> Search<'a> {
    pub fn new(
        topology: &'a Topology<'a>,
        network: &'a Network,
        explained: BTreeSet<usize>,
    ) -> Self {
        let (pairs, classes) = grade(topology, network, &explained);
        let mut pairs_of = vec![Vec::new(); network.endpoints.len()];
        for (index, pair) in pairs.iter().enumerate() {
            pair.ends.iter().for_each(|&end| pairs_of[end].push(index));
        }
        let first = pairs
            .iter()
            .find(|it| it.pair.alone)
            .map(|it| it.pair.round);
        let alone = pairs
            .iter()
            .filter(|it| it.pair.alone && Some(it.pair.round) == first);
        let low = alone.clone().filter(|it| it.is_low()).count();
        let passed = alone.filter(|it| it.has_passed()).count();
        let mut search = Self {
            topology,
            network,
            is_congested: passed > LIMITS.network.congested * low,
            pairs,
            classes,
            pairs_of,
            explained,
            blame: Blame::default(),
            hosts: 0,
        };
        search.hosts = BTreeSet::from_iter(search.ends().map(|end| search.host(end))).len();
        search.blame = Blame::of(&search);
        search
    }

    pub fn ends(&self) -> std::ops::Range<usize> {
        0..self.network.endpoints.len()
    }

    pub fn endpoint(&self, end: usize) -> &'a Endpoint {
        &self.network.endpoints[end]
    }

    pub fn host(&self, end: usize) -> usize {
        let gpu = self.topology.gpus.get(self.endpoint(end).gpu);
        gpu.map_or(usize::MAX, |it| it.gpu.host)
    }

    pub fn pairs_of(&self, end: usize) -> impl Iterator<Item = &Graded<'a>> + Clone {
        self.pairs_of[end].iter().map(|&index| &self.pairs[index])
    }

    /// The pairs that set the mark of a class.
    pub fn typical_pairs(&self, class: &Class) -> impl Iterator<Item = &Graded<'a>> + Clone {
        class.typical.iter().map(|&index| &self.pairs[index])
    }

    /// Whether any pair got data through.
    pub fn has_traffic(&self) -> bool {
        self.pairs.iter().any(|it| it.outcome != Outcome::NoTraffic)
    }

    pub fn has_passed(&self, end: usize) -> bool {
        self.pairs_of(end).any(Graded::has_passed)
    }

    /// It passed with every partner of the first rounds, near and far.
    pub fn is_sound(&self, end: usize) -> bool {
        let mut first = self.pairs_of(end).filter(|it| !it.pair.follow_up);
        first.clone().count() >= 2 && first.all(Graded::has_passed)
    }

    pub fn crosses_rails(&self, pair: &Graded) -> bool {
        let [one, other] = pair.ends.map(|end| self.endpoint(end).rail);
        one != other
    }

    /// Whether traffic has failed between rails, and never got through.
    pub fn rails_are_separate(&self) -> bool {
        let mut crossing = self.pairs.iter().filter(|it| self.crosses_rails(it));
        crossing.clone().next().is_some() && crossing.all(|it| it.outcome == Outcome::NoTraffic)
    }

    /// The endpoints of a culprit's pairs that belong to its parts.
    pub fn ends_of(&self, culprit: &Culprit) -> BTreeSet<usize> {
        let is_part = |&end: &usize| {
            let (gpu, rail) = (self.endpoint(end).gpu, self.endpoint(end).rail);
            culprit.parts.iter().any(|&part| match part {
                Part::Nics(own) | Part::LeafUplink(own) => own == gpu,
                Part::Network(host) => host == self.host(end),
                Part::Rail(own) => own == rail,
                _ => true,
            })
        };
        culprit
            .own
            .iter()
            .flat_map(|&it| self.pairs[it].ends)
            .filter(is_part)
            .collect()
    }

    /// The endpoints that have neither passed nor been blamed.
    pub fn uncleared(&self) -> BTreeSet<usize> {
        let blamed =
            BTreeSet::from_iter(self.blame.culprits.iter().flat_map(|it| self.ends_of(it)));
        self.ends()
            .filter(|end| !self.has_passed(*end) && !blamed.contains(end))
            .collect()
    }

    /// The partners that a slow endpoint must still meet, if sound NICs of its rail are as slow
    /// with each other. It may then lie behind a slow leaf, and would pass with one of such a pair.
    pub fn deciding_partners(&self, end: usize) -> Vec<usize> {
        let best = self.pairs_of(end).map(|it| it.rate).fold(0.0, f64::max);
        let is_alike = |it: &&Graded| {
            it.outcome == Outcome::Slow
                && it.is_about(best)
                && (it.ends.iter()).all(|&other| {
                    self.has_passed(other) && self.endpoint(other).rail == self.endpoint(end).rail
                })
        };
        let untried = |pair: &Graded| {
            let is_new = |&other: &usize| self.pairs_of(end).all(|it| it.other(end) != other);
            Vec::from_iter(pair.ends.into_iter().filter(is_new))
        };
        let between = self.blame.between.iter().map(|&it| &self.pairs[it]);
        let choices = between.filter(is_alike).map(untried);
        choices.min_by_key(Vec::len).unwrap_or_default()
    }

    /// Whether the culprit's low results cannot come from chance, or from the load of other pairs.
    pub fn is_confirmed(&self, culprit: &Culprit) -> bool {
        let mut own = culprit.own.iter().map(|&it| &self.pairs[it]);
        let is_sure = |it: &Graded| it.pair.alone || it.outcome != Outcome::Slow;
        let follows_up = own.clone().any(|it| it.pair.follow_up);
        match culprit.own.len() {
            ..=1 => false,
            count => own.any(is_sure) || (count >= PARTNERS && follows_up && !self.is_congested),
        }
    }
}

/// A suspect is tried with this many.
pub(super) const PARTNERS: usize = 3;

/// Whether a part lies between the NICs.
pub(super) fn is_between(part: Part) -> bool {
    matches!(
        part,
        Part::LeafUplink(_) | Part::NetworkPath(..) | Part::Spine
    )
}
