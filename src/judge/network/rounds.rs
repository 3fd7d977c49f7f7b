//! Chooses the pairs of each round. Their number does not grow with the hosts.

use std::collections::{BTreeMap, BTreeSet};

use super::grade::{Class, Outcome};
use super::search::{PARTNERS, Search, is_between};
use crate::judge::locate::Culprit;
use crate::plan::network::{Round, Wave};
use crate::report::words::group;
use crate::report::{Endpoint, Host, PairFailure, PairFailureKind};
use crate::topology::{Part, Topology};

/// Rounds after the first ones.
const MOST_FOLLOW_UPS: usize = 6;

/// In a follow-up, this many hosts get the network to themselves in turn.
const MOST_ALONE: usize = 16;

/// A GPU for each NIC that is up, or one for a host that has no RDMA.
pub fn endpoints(topology: &Topology, is_usable: impl Fn(usize) -> bool) -> Vec<Endpoint> {
    let mut endpoints = Vec::new();
    for gpus in topology.hosts.values() {
        let (mut taken, mut rails) = (BTreeSet::new(), Vec::new());
        for gpu in gpus.iter().copied().filter(|&gpu| is_usable(gpu)) {
            let ports = topology.ports_of(gpu);
            let first = ports.clone().map(|it| it.1.rail).min();
            let wants_tcp = topology
                .report
                .inventory
                .host_of(gpu)
                .and_then(Host::socket_setting)
                .is_some();
            if !wants_tcp && ports.clone().any(|it| it.1.nic.is_active()) {
                rails.extend(
                    first
                        .filter(|&rail| taken.insert(rail))
                        .map(|rail| (gpu, rail)),
                );
            }
        }
        if rails.is_empty() {
            rails.extend(
                gpus.iter()
                    .find(|&&gpu| is_usable(gpu))
                    .map(|&gpu| (gpu, 0)),
            );
        }
        endpoints.extend(rails.into_iter().map(|(gpu, rail)| Endpoint {
            gpu,
            rail,
            ..Endpoint::default()
        }));
    }
    endpoints.sort_by_key(|it| it.gpu);
    endpoints
}

/// Each endpoint meets a neighbour on its rail, and one half the job away. A few meet all others.
pub(super) fn first_round(search: &Search, done: usize) -> Option<Round> {
    // One host has no second NIC on any rail.
    let rail = |end| (search.hosts > 1).then(|| search.endpoint(end).rail);
    let usable = search.ends().filter(|end| {
        let endpoint = search.endpoint(*end);
        endpoint.error.is_none()
            && !(endpoint.connection.is_socket() && search.explained.contains(end))
    });
    let mut pairs = Vec::new();
    for ends in group(usable.map(|end| (rail(end), search.endpoint(end).gpu))).into_values() {
        let partner = |index: usize| match (ends.len(), done) {
            (..=4, ..=2) | (_, 0) => Some(index ^ (done + 1)),
            (count, 1) => Some(index + count.div_ceil(2)),
            // With an odd number, each of those rounds leaves one out.
            (count, 2) if count % 2 == 1 && index == count / 2 => Some(count - 1),
            _ => None,
        };
        let pair = |index| {
            Some([
                ends[index],
                *ends.get(partner(index).filter(|&it| it > index)?)?,
            ])
        };
        pairs.extend((0..ends.len()).filter_map(pair));
    }
    (!pairs.is_empty()).then(|| Round {
        follow_up: false,
        waves: vec![Wave {
            pairs,
            alone: false,
        }],
    })
}

/// Tries the suspects with partners that passed.
pub(super) fn follow_up(search: &Search) -> Option<Round> {
    let follow_ups = search.network.pairs.iter().filter(|it| it.follow_up);
    let done = BTreeSet::from_iter(follow_ups.map(|it| it.round)).len();
    let works = search.has_traffic();
    if done >= MOST_FOLLOW_UPS || (!works && search.explained.is_empty()) {
        return None;
    }
    let mut planner = Planner {
        search,
        rails: group(search.ends().map(|end| (search.endpoint(end).rail, end))),
        taken: &search.explained | &unable_to_join(search),
        may_cross: !search.rails_are_separate(),
        pairs: Vec::new(),
    };
    let (ways, nics): (Vec<_>, Vec<_>) =
        (search.blame.culprits.iter()).partition(|it| it.parts.iter().copied().any(is_between));
    // Each further round would only find more of the same.
    let is_endless = |culprits: &[&Culprit]| {
        let ends = culprits.iter().flat_map(|it| search.ends_of(it));
        search.is_congested
            && BTreeSet::from_iter(ends.map(|end| search.host(end))).len() > MOST_ALONE
    };
    if !is_endless(&nics) {
        planner.try_nics(&nics);
        planner.try_unmeasured();
    }
    if !is_endless(&ways) {
        ways.iter().for_each(|culprit| planner.try_way(culprit));
    }
    if done == 0 {
        (search.classes.iter().filter(|it| it.is_low())).for_each(|it| planner.try_class(it));
    }
    let gpus = |ends: [usize; 2]| ends.map(|end| search.endpoint(end).gpu);
    let mut by_host = group(
        planner
            .pairs
            .iter()
            .map(|&it| (search.host(it[0]), gpus(it))),
    )
    .into_values();
    let mut waves = Vec::from_iter(
        by_host
            .by_ref()
            .take(MOST_ALONE)
            .map(|pairs| Wave { pairs, alone: true }),
    );
    let pairs = Vec::from_iter(by_host.flatten());
    waves.extend((!pairs.is_empty()).then_some(Wave {
        pairs,
        alone: false,
    }));
    (!waves.is_empty()).then_some(Round {
        follow_up: true,
        waves,
    })
}

/// The endpoints that twice got no communicator with a partner that passed. Each further try would
/// cost a time limit.
fn unable_to_join(search: &Search) -> BTreeSet<usize> {
    let network = search.network;
    let is_setup = |it: &PairFailure| it.kind == PairFailureKind::Setup;
    let failed = (network.pairs.iter()).filter(|it| it.failure.as_ref().is_some_and(is_setup));
    let ends = failed.filter_map(|it| {
        network
            .index_of(it.gpus[0])
            .zip(network.index_of(it.gpus[1]))
    });
    let attempts = ends
        .flat_map(|(one, other)| [(one, other), (other, one)])
        .filter(|&(end, partner)| search.has_passed(partner) && !search.has_passed(end));
    let attempts = group(attempts).into_iter();
    attempts
        .filter(|it| it.1.len() >= 2)
        .map(|it| it.0)
        .collect()
}

struct Planner<'a> {
    search: &'a Search<'a>,
    /// The endpoints of each, in the order of their hosts.
    rails: BTreeMap<usize, Vec<usize>>,
    taken: BTreeSet<usize>,
    may_cross: bool,
    /// The suspect goes first.
    pairs: Vec<[usize; 2]>,
}

impl Planner<'_> {
    fn add(&mut self, ends: [usize; 2]) -> bool {
        let is_free = ends.iter().all(|end| !self.taken.contains(end));
        if is_free {
            self.taken.extend(ends);
            self.pairs.push(ends);
        }
        is_free
    }

    fn partners(&self, end: usize) -> BTreeSet<usize> {
        self.search.pairs_of(end).map(|it| it.other(end)).collect()
    }

    /// Pairs an endpoint with a new partner that `suits`: the nearest, since that is the likeliest
    /// to share its leaf. Another rail serves only if its own has none.
    fn add_with(&mut self, end: usize, suits: impl Fn(usize) -> bool) -> bool {
        let (search, tried) = (self.search, self.partners(end));
        let suits =
            |&other: &usize| other != end && !search.explained.contains(&other) && suits(other);
        let is_new = |other: &usize| !tried.contains(other) && !self.taken.contains(other);
        let distance = |&other: &usize| {
            (
                search.host(other).abs_diff(search.host(end)),
                other.abs_diff(end),
            )
        };
        let mut own = self
            .rails
            .get(&search.endpoint(end).rail)
            .into_iter()
            .flatten()
            .copied();
        let partner = match own
            .clone()
            .filter(is_new)
            .filter(suits)
            .min_by_key(distance)
        {
            None if self.may_cross && !own.any(|it| suits(&it)) => {
                let is_elsewhere =
                    |&other: &usize| search.hosts == 1 || search.host(other) != search.host(end);
                search
                    .ends()
                    .filter(is_new)
                    .filter(suits)
                    .min_by_key(|it| (!is_elsewhere(it), distance(it)))
            }
            found => found,
        };
        partner.is_some_and(|partner| self.add([end, partner]))
    }

    /// Runs the culprit's latest low pair again, unless it has run alone.
    fn repeat(&mut self, culprit: &Culprit, first: usize) -> bool {
        let own = culprit.own.iter().map(|&it| &self.search.pairs[it]);
        let mut own = own.filter(|it| it.ends.contains(&first));
        let is_done = own.clone().count() > 1
            && own
                .clone()
                .any(|it| it.pair.alone || it.outcome != Outcome::Slow);
        own.next_back()
            .is_some_and(|it| !is_done && self.add([first, it.other(first)]))
    }

    fn try_nics(&mut self, culprits: &[&Culprit]) {
        let search = self.search;
        let suspects = BTreeSet::from_iter(culprits.iter().flat_map(|it| search.ends_of(it)));
        let is_trusted = |end: usize| search.has_passed(end) && !suspects.contains(&end);
        let is_slow = |end: usize| {
            suspects.contains(&end) && search.pairs_of(end).any(|it| it.outcome == Outcome::Slow)
        };
        for culprit in culprits {
            for end in search.ends_of(culprit) {
                let partners = self.partners(end);
                let trusted = partners.iter().filter(|&&it| is_trusted(it)).count();
                // Each try of a dead NIC costs a time limit.
                let enough = if is_slow(end) { PARTNERS } else { 2 };
                // A host whose NICs pass with each other is only behind a slow switch.
                let is_mate = |other: usize| search.host(other) == search.host(end);
                let is_whole_host = matches!(culprit.parts[..], [Part::Network(_)])
                    && is_slow(end)
                    && search.hosts > 1;
                let is_added = (is_whole_host
                    && !partners.iter().any(|&it| is_mate(it))
                    && self.add_with(end, is_mate))
                    || (search.deciding_partners(end).into_iter()).any(|it| self.add([end, it]))
                    || (trusted < enough && self.add_with(end, is_trusted))
                    || (!search.is_confirmed(culprit) && self.repeat(culprit, end));
                // Hosts behind one slow leaf pass with each other, wherever they are in the job.
                let is_alike = |other: usize| {
                    is_slow(other) && search.endpoint(other).rail == search.endpoint(end).rail
                };
                if !is_added && is_slow(end) && !partners.iter().any(|&it| is_alike(it)) {
                    self.add_with(end, is_alike);
                }
            }
        }
    }

    /// Gives a partner to those that had none, or only ones that are to blame themselves.
    fn try_unmeasured(&mut self) {
        let search = self.search;
        let follow_ups = search.network.pairs.iter().filter(|it| it.follow_up);
        let attempts = group(follow_ups.flat_map(|it| it.gpus.map(|gpu| (gpu, ()))));
        let uncleared = search.uncleared();
        for &end in &uncleared {
            let is_due = attempts
                .get(&search.endpoint(end).gpu)
                .is_none_or(|it| it.len() < 2);
            if is_due && !self.add_with(end, |it| search.has_passed(it)) {
                self.add_with(end, |it| uncleared.contains(&it));
            }
        }
    }

    /// First the same pairs with less load around them, and then their ends with sound partners.
    fn try_way(&mut self, culprit: &Culprit) {
        let search = self.search;
        let is_repeated = culprit
            .own
            .iter()
            .any(|&it| search.pairs[it].pair.follow_up);
        for end in search.ends_of(culprit) {
            let has_uplink = culprit
                .parts
                .contains(&Part::LeafUplink(search.endpoint(end).gpu));
            let sound = self
                .partners(end)
                .into_iter()
                .filter(|&it| search.is_sound(it))
                .count();
            let rail = search.endpoint(end).rail;
            let suits = |it: usize| search.is_sound(it) && search.endpoint(it).rail == rail;
            let is_added = is_repeated && has_uplink && sound < 2 && self.add_with(end, suits);
            if !is_added && !search.is_confirmed(culprit) {
                self.repeat(culprit, end);
            }
        }
    }

    /// All are equally slow. With two hosts, a loop within each tells which it is. With more, a
    /// few pairs alone tell the NICs from the load on the switches.
    fn try_class(&mut self, class: &Class) {
        let search = self.search;
        for pair in search.typical_pairs(class) {
            for end in pair.ends.into_iter().filter(|_| search.hosts == 2) {
                self.add_with(end, |other| search.host(other) == search.host(end));
            }
            let hosts = BTreeSet::from_iter(self.pairs.iter().map(|it| search.host(it[0])));
            if hosts.len() < MOST_ALONE || hosts.contains(&search.host(pair.ends[0])) {
                self.add(pair.ends);
            }
        }
    }
}
