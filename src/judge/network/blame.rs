//! Blames the low pairs on NICs, on hosts, or on the way between them.
//!
//! The switches are not in the inventory. Each endpoint is taken to have an uplink, which its
//! traffic needs in order to reach the endpoints that nothing accuses.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::grade::{Graded, Outcome};
use super::search::Search;
use crate::data::LIMITS;
use crate::judge::locate::{Accusation, Cleared, Culprit, locate};
use crate::report::Endpoint;
use crate::report::words::group;
use crate::topology::{Part, Route};

/// All its numbers are places among the search's pairs.
#[derive(Default)]
pub(super) struct Blame {
    /// Their `own` are pairs.
    pub culprits: Vec<Culprit>,
    /// The low pairs whose NICs are not to blame.
    pub between: Vec<usize>,
    /// Pairs that were low beside others, and later passed.
    pub recovered: Vec<usize>,
}

impl Blame {
    pub fn of(search: &Search) -> Self {
        let has_rails = search.hosts > 1 && search.network.endpoints.iter().any(|it| it.rail > 0);
        let crossing_counts = search.hosts > 1 && !search.rails_are_separate();
        let passes = Passes::new(search);
        let slow_ways = SlowWays::new(search, &passes);
        let (mut blame, mut of_nics) = (Self::default(), Vec::new());
        for (index, pair) in search.pairs.iter().enumerate().filter(|it| it.1.is_low()) {
            let is_wrong = pair.outcome == Outcome::WrongData;
            let crosses = search.crosses_rails(pair);
            if passes.has_recovered(index, pair) && !is_wrong {
                blame.recovered.push(index);
            } else if pair.outcome == Outcome::NoTraffic && crosses && !crossing_counts {
                // Rails may be unable to reach each other by design.
            } else if passes
                .suspect(pair)
                .is_some_and(|it| !slow_ways.explain(pair, it))
            {
                of_nics.push(index);
            } else if is_wrong || !crosses {
                blame.between.push(index);
            }
        }
        blame.culprits = culprits(search, &of_nics, |pair| nics(search, pair, has_rails));
        (blame.culprits).extend(culprits(search, &blame.between, |pair| way(search, pair)));
        blame
    }
}

/// The fewest parts that explain the low pairs, among those that no other pair clears.
fn culprits(search: &Search, lows: &[usize], route: impl Fn(&Graded) -> Route) -> Vec<Culprit> {
    let mut cleared = Cleared::default();
    for pair in search.pairs.iter().filter(|it| !it.is_low()) {
        cleared.add(0, &route(pair), clears_below(pair));
    }
    let accusation = |&index: &usize| Accusation {
        route: route(&search.pairs[index]),
        merit: search.pairs[index].rate,
        ..Accusation::of([])
    };
    let mut culprits = locate(&Vec::from_iter(lows.iter().map(accusation)), &cleared);
    let own = culprits.iter_mut().flat_map(|it| &mut it.own);
    own.for_each(|it| *it = lows[*it]);
    culprits
}

/// Noise puts some results of a marginal NIC just inside its range, so a pass clears a little less.
fn clears_below(passed: &Graded) -> f64 {
    passed.rate * LIMITS.network.like.midpoint(1.0)
}

/// A pair's NICs, and what they have in common with others.
fn nics(search: &Search, pair: &Graded, has_rails: bool) -> Route {
    let parts = pair.ends.into_iter().flat_map(|end| {
        let Endpoint { gpu, rail, .. } = *search.endpoint(end);
        [
            Some(Part::Nics(gpu)),
            Some(Part::Network(search.host(end))),
            has_rails.then_some(Part::Rail(rail)),
        ]
    });
    Route::through(parts.flatten())
}

/// What lies between them.
fn way(search: &Search, pair: &Graded) -> Route {
    let (one, other) = unordered(pair.pair.gpus);
    let mut parts = vec![Part::NetworkPath(one, other)];
    // A pair that passes may never have left its leaf.
    let has_left = |&end: &usize| pair.is_low() || search.is_sound(pair.other(end));
    for end in pair.ends.into_iter().filter(has_left) {
        parts.extend([Part::LeafUplink(search.endpoint(end).gpu), Part::Spine]);
    }
    Route::through(parts)
}

fn unordered([one, other]: [usize; 2]) -> (usize, usize) {
    (one.min(other), one.max(other))
}

fn hosts(search: &Search, pair: &Graded) -> (usize, usize) {
    unordered(pair.ends.map(|end| search.host(end)))
}

/// What the pairs that passed show.
struct Passes {
    /// For each endpoint, the rate below which it is not the cause.
    cleared_below: Vec<f64>,
    /// For two endpoints, the place of their latest pass.
    latest: HashMap<(usize, usize), usize>,
}

impl Passes {
    fn new(search: &Search) -> Self {
        let (mut cleared_below, mut latest) = (vec![0.0; search.ends().len()], HashMap::new());
        for (index, pair) in search.pairs.iter().enumerate().filter(|it| !it.1.is_low()) {
            for end in pair.ends {
                cleared_below[end] = clears_below(pair).max(cleared_below[end]);
            }
            latest.extend(pair.has_passed().then(|| (unordered(pair.ends), index)));
        }
        Self {
            cleared_below,
            latest,
        }
    }

    /// An end of a low pair that has never done better.
    fn suspect(&self, pair: &Graded) -> Option<usize> {
        (pair.ends.into_iter()).find(|&end| pair.rate >= self.cleared_below[end])
    }

    fn has_recovered(&self, index: usize, pair: &Graded) -> bool {
        self.latest.get(&unordered(pair.ends)) > Some(&index)
    }
}

/// The pairs of sound NICs on one rail that stayed slow.
struct SlowWays<'a> {
    search: &'a Search<'a>,
    by_hosts: BTreeMap<(usize, usize), Vec<&'a Graded<'a>>>,
    by_host: BTreeMap<usize, Vec<&'a Graded<'a>>>,
    /// Hosts that have passed with each other.
    cleared: HashSet<(usize, usize)>,
    has_congestion: bool,
}

impl<'a> SlowWays<'a> {
    fn new(search: &'a Search<'a>, passes: &Passes) -> Self {
        let has_sound_nics = |pair: &Graded| {
            pair.has_passed() || (pair.outcome == Outcome::Slow && passes.suspect(pair).is_none())
        };
        let (cleared, slow): (Vec<_>, Vec<_>) = (search.pairs.iter().enumerate())
            .filter(|it| !search.crosses_rails(it.1) && has_sound_nics(it.1))
            .partition(|&(index, pair)| pair.has_passed() || passes.has_recovered(index, pair));
        let slow = || slow.iter().map(|it| it.1);
        Self {
            search,
            by_hosts: group(slow().map(|it| (hosts(search, it), it))),
            by_host: group(slow().flat_map(|it| it.ends.map(|end| (search.host(end), it)))),
            has_congestion: cleared.iter().any(|it| it.1.is_low()),
            cleared: cleared.iter().map(|it| hosts(search, it.1)).collect(),
        }
    }

    /// Whether sound NICs of the same two hosts are as slow with each other. If those two have not
    /// met on another rail, the suspect's host stands for them.
    fn explain(&self, pair: &Graded, suspect: usize) -> bool {
        let hosts = hosts(self.search, pair);
        let of_host = self.by_host.get(&self.search.host(suspect));
        let others =
            (self.by_hosts.get(&hosts)).or(of_host.filter(|_| !self.cleared.contains(&hosts)));
        // Congestion explains no result that was taken alone.
        let counts = |it: &Graded| it.pair.alone || !pair.pair.alone || !self.has_congestion;
        (others.into_iter().flatten()).any(|it| counts(it) && it.is_about(pair.rate))
    }
}
