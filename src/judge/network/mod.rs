//! Judges the NICs and the network between them. `docs/network.md` has the method.

mod blame;
mod coverage;
mod cpu_wait;
mod findings;
mod grade;
mod logged;
mod rounds;
mod search;
mod sensors;
mod transfers;
mod transport;

pub use rounds::endpoints;

use std::collections::BTreeSet;

use super::diagnosis::{Diagnosis, Standing};
use super::grade::host::other_threads;
use crate::plan::network::Round;
use crate::report::words::{extent, rounded};
use crate::report::{Code, Command, ComponentKind, Finding, Health, Network, Severity};
use crate::topology::Topology;
use grade::Class;
use search::Search;

/// The next round, if any would tell more. The topology's report is judged as of before the first.
pub fn next_round(topology: &Topology, network: &Network, follow_up: bool) -> Option<Round> {
    let search = Search::new(
        topology,
        network,
        explained(topology, network, &topology.report.findings),
    );
    let last = network.pairs.last();
    let first = last
        .is_none_or(|it| !it.follow_up)
        .then(|| last.map_or(0, |it| it.round));
    // If nothing gets through between any two, another round would fare no better.
    let is_hopeless = last.is_some()
        && search.explained.is_empty()
        && network.pairs.iter().all(|it| it.failure.is_some())
        && network.pairs.len() > 2;
    let round = first
        .filter(|_| !is_hopeless)
        .and_then(|done| rounds::first_round(&search, done));
    round.or_else(|| follow_up.then(|| rounds::follow_up(&search)).flatten())
}

/// Adds the findings, and returns how each endpoint stands.
pub(super) fn judge(diagnosis: &mut Diagnosis) -> Vec<Standing> {
    let (report, topology) = (diagnosis.report, diagnosis.topology);
    let uses_nics = report.network.is_some()
        || diagnosis
            .main()
            .any(|it| it.link.is_some_and(|it| it.is_network()));
    let is_declared =
        report.settings.expected.nics.is_some() || report.settings.expected.nic_gbit.is_some();
    if uses_nics || is_declared || matches!(report.command, Command::Check | Command::Doctor) {
        sensors::ports(diagnosis);
        if report.is_log() {
            logged::doubtful_ports(diagnosis);
        }
    }
    let Some(network) = &report.network else {
        sensors::counters(diagnosis);
        logged::transports(diagnosis);
        return transfers::judge(diagnosis);
    };
    transport::report(diagnosis, network);
    let search = Search::new(
        topology,
        network,
        explained(topology, network, &diagnosis.findings),
    );
    findings::report(diagnosis, &search);
    cpu_wait::report(diagnosis, &search);
    sensors::counters(diagnosis);
    coverage::report(diagnosis, &search);
    standings(&search, &diagnosis.findings)
}

/// Whether other work may have slowed a collective across the network.
pub fn may_be_loaded(topology: &Topology, findings: &[Finding]) -> bool {
    let signs = [Code::CpuWait, Code::NetworkCongested, Code::NetworkUnclear];
    let is_busy = |gpus: &Vec<usize>| {
        gpus.first()
            .and_then(|&gpu| other_threads(topology, gpu))
            .is_some()
    };
    match topology.report.network {
        Some(_) => (findings.iter()).any(|it| signs.iter().any(|&code| it.is(code))),
        None => topology.hosts.len() > 1 && topology.hosts.values().any(is_busy),
    }
}

/// A line of evidence on the pairs that have one of these GPUs.
fn pair_rates_in_words(network: &Network, is_own: impl Fn(&usize) -> bool) -> Option<String> {
    let own = (network.pairs.iter()).filter(|it| it.gpus.iter().any(&is_own));
    let rates = extent(own.filter_map(|it| it.rate), rounded)?;
    Some(format!("Its pairs reach {rates} GB/s."))
}

/// The endpoints whose rate says nothing more, because its cause is known.
fn explained(topology: &Topology, network: &Network, findings: &[Finding]) -> BTreeSet<usize> {
    use ComponentKind::*;
    let mut gpus = BTreeSet::new();
    for finding in findings
        .iter()
        .filter(|it| !it.is(Code::CollectiveSlow) || !it.alternatives)
    {
        let faulty = finding.components.iter().filter(|it| {
            finding.severity == Severity::Fault
                && matches!(it.kind, Gpu | Memory | PcieLink | PcieUplink | C2c)
        });
        gpus.extend(faulty.filter_map(|it| it.gpu));
        gpus.extend(finding.gpus.iter().filter(|_| finding.is(Code::Busy)));
    }
    let transports = transport::lacking(topology, network);
    let is_explained = |&end: &usize| {
        let endpoint = &network.endpoints[end];
        let mut ports = topology
            .ports_used(endpoint)
            .into_iter()
            .chain(topology.ports_of(endpoint.gpu));
        endpoint.error.is_some()
            || gpus.contains(&endpoint.gpu)
            || transports.get(&end).is_some_and(|it| {
                it.stands_out || (it.code == Code::TcpFallback && it.setting.is_none())
            })
            || ports.any(|it| it.1.is_degraded())
    };
    (0..network.endpoints.len()).filter(is_explained).collect()
}

fn standings(search: &Search, findings: &[Finding]) -> Vec<Standing> {
    let mut best = vec![None; search.ends().len()];
    for pair in &search.network.pairs {
        for end in pair
            .gpus
            .into_iter()
            .filter_map(|gpu| search.network.index_of(gpu))
        {
            best[end] = [best[end], pair.rate]
                .into_iter()
                .flatten()
                .reduce(f64::max);
        }
    }
    let names_nics = |it: &&Finding| {
        it.components
            .iter()
            .any(|it| matches!(it.kind, ComponentKind::Nic | ComponentKind::Network))
    };
    let named = findings
        .iter()
        .filter(names_nics)
        .filter(|it| it.severity == Severity::Fault);
    let faulty = BTreeSet::from_iter(named.flat_map(|it| &it.gpus));
    let ends_of = |is_it: fn(&Class) -> bool| {
        let classes = search.classes.iter().filter(|it| is_it(it));
        let typical = classes.flat_map(|it| search.typical_pairs(it));
        BTreeSet::from_iter(typical.flat_map(|it| it.ends))
    };
    let (all_low, all_short) = (ends_of(Class::is_low), ends_of(|it| it.is_short_of_cpu));
    let standing = |(end, rate)| {
        let endpoint = search.endpoint(end);
        let health = match search.has_passed(end) && !all_short.contains(&end) {
            _ if faulty.contains(&endpoint.gpu) || all_low.contains(&end) => Health::Low,
            true => Health::Healthy,
            false => Health::Unknown,
        };
        (rate, search.topology.endpoint_ceiling(endpoint), health)
    };
    search.ends().zip(best).map(standing).collect()
}
