//! Words what the search found.

use std::collections::BTreeSet;

use super::grade::{Class, Graded, Outcome};
use super::search::{Search, is_between};
use super::sensors::growth;
use crate::data::LIMITS;
use crate::judge::diagnosis::{Diagnosis, Subject};
use crate::judge::locate::Culprit;
use crate::report::words::{count, extent, group, percent, rounded};
use crate::report::{Code, Confidence, Severity};
use crate::stats::median;
use crate::topology::Part;

/// Lines of evidence that each name a pair.
const MOST_PAIRS: usize = 4;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// By the culprit's place, since each has a finding of its own.
    WrongData(usize),
    Nics(usize),
    Rail(usize),
    Leaf,
    Paths,
    Unconfirmed,
}

pub(super) fn report(diagnosis: &mut Diagnosis, search: &Search) {
    let works = search.has_traffic();
    let culprits = search.blame.culprits.iter().enumerate().filter(|_| works);
    for (kind, culprits) in group(culprits.map(|(index, it)| (kind(search, index, it), it))) {
        let lows = Vec::from_iter(
            culprits
                .iter()
                .flat_map(|it| &it.own)
                .map(|&it| &search.pairs[it]),
        );
        let ends = BTreeSet::from_iter(culprits.iter().flat_map(|it| search.ends_of(it)));
        let found = Found {
            search,
            lows,
            ends,
            parts: &culprits[0].parts,
        };
        match kind {
            Kind::WrongData(_) => found.wrong_data(diagnosis),
            Kind::Nics(_) => found.nics(diagnosis),
            Kind::Rail(rail) => found.rail(diagnosis, rail),
            Kind::Leaf => found.leaf(diagnosis),
            Kind::Paths => found.paths(diagnosis, &culprits),
            Kind::Unconfirmed => found.unconfirmed(diagnosis),
        }
    }
    congestion(diagnosis, search);
    for class in search.classes.iter().filter(|it| it.is_low()) {
        all_slow(diagnosis, search, class);
    }
}

fn kind(search: &Search, index: usize, culprit: &Culprit) -> Kind {
    let own = || culprit.own.iter().map(|&it| &search.pairs[it]);
    let is_silent = own().all(|it| it.outcome == Outcome::NoTraffic);
    let is_confirmed = search.is_confirmed(culprit);
    let is_far_below = own().all(|it| it.rate < it.mark * LIMITS.network.far_below);
    let ends = search.ends_of(culprit);
    let is_loaded = |&end: &usize| has_other_traffic(search, end);
    let has_trusted_partner = own().any(|it| {
        it.ends
            .iter()
            .any(|end| !ends.contains(end) && search.has_passed(*end))
    });
    match culprit.parts[..] {
        _ if own().any(|it| it.outcome == Outcome::WrongData) => Kind::WrongData(index),
        _ if !is_confirmed || (!is_silent && ends.iter().any(is_loaded)) => Kind::Unconfirmed,
        // Networks can be cut into parts by design.
        [
            Part::Rail(_) | Part::LeafUplink(_) | Part::Spine | Part::NetworkPath(..),
            ..,
        ] if is_silent => Kind::Unconfirmed,
        [Part::Rail(rail)] => Kind::Rail(rail),
        [Part::LeafUplink(_)] => Kind::Leaf,
        [Part::Spine] if is_far_below => Kind::Leaf,
        [Part::NetworkPath(..)] if is_far_below => Kind::Paths,
        [first, ..] if is_between(first) => Kind::Unconfirmed,
        _ if ends
            .iter()
            .any(|&end| !search.deciding_partners(end).is_empty()) =>
        {
            Kind::Unconfirmed
        }
        [_] if has_trusted_partner => Kind::Nics(index),
        [_, _] if !is_silent && ends.len() == 2 => Kind::Nics(index),
        _ => Kind::Unconfirmed,
    }
}

/// Whether an endpoint's NICs counted far more than we sent. Packets that are sent again count too.
fn has_other_traffic(search: &Search, end: usize) -> bool {
    let endpoint = search.endpoint(end);
    let most = endpoint.sent_bytes as f64 * LIMITS.network.other_traffic;
    let mut ports = search.topology.ports_used(endpoint).into_iter();
    endpoint.counted_bytes.is_some_and(|it| it as f64 > most)
        && ports.all(|it| growth(search.topology, it.1).is_empty())
}

/// The low pairs that have one explanation, and the endpoints that it concerns.
struct Found<'a> {
    search: &'a Search<'a>,
    lows: Vec<&'a Graded<'a>>,
    ends: BTreeSet<usize>,
    /// Those of the first culprit.
    parts: &'a [Part],
}

impl Found<'_> {
    fn hosts(&self) -> BTreeSet<usize> {
        self.ends.iter().map(|&end| self.search.host(end)).collect()
    }

    fn nics_of_ends(&self) -> Vec<Part> {
        self.ends
            .iter()
            .map(|&end| Part::Nics(self.search.endpoint(end).gpu))
            .collect()
    }

    fn name(&self, end: usize) -> String {
        self.search
            .topology
            .nics_in_words(&[Part::Nics(self.search.endpoint(end).gpu)])
    }

    /// `39 of 48 GB/s`, unless no pair got a rate.
    fn rates(&self) -> Option<String> {
        let slow = || self.lows.iter().filter(|it| it.outcome == Outcome::Slow);
        let rates = extent(slow().map(|it| it.rate), |it| {
            format!("{it:.*}", decimals(it))
        })?;
        let mark = median(&Vec::from_iter(slow().map(|it| it.mark)))?;
        Some(format!("{rates} of {mark:.*} GB/s", decimals(mark)))
    }

    fn pair_lines(&self) -> Vec<String> {
        let line = |it: &&Graded| {
            let what = match &it.pair.failure {
                Some(failure) => failure.message.clone(),
                None => format!(
                    "{} GB/s{}",
                    rounded(it.rate),
                    if it.pair.alone { ", alone" } else { "" }
                ),
            };
            let first = it.ends[usize::from(!self.ends.contains(&it.ends[0]))];
            match self.ends.len() {
                1 => format!("With {}: {what}.", self.name(it.other(first))),
                _ => format!(
                    "{} with {}: {what}.",
                    self.name(first),
                    self.name(it.other(first))
                ),
            }
        };
        let mut lines = Vec::from_iter(self.lows.iter().take(MOST_PAIRS).map(line));
        let more = self.lows.len().saturating_sub(MOST_PAIRS);
        lines.extend((more > 0).then(|| format!("The JSON has {}.", count(more, "more low pair"))));
        lines
    }

    fn subject(&self) -> Subject {
        let mut subject = Subject::all_of(self.parts.to_vec(), self.search.topology);
        subject.alternatives = self.parts.len() > 1;
        subject
    }

    fn wrong_data(&self, diagnosis: &mut Diagnosis) {
        let subject = match self.parts {
            [Part::Nics(_) | Part::Network(_)] => self.subject(),
            _ => Subject {
                alternatives: true,
                ..Subject::all_of(self.nics_of_ends(), diagnosis.topology)
            },
        };
        // A GPU that corrupts its own copies needs no second finding.
        if !subject
            .gpus
            .iter()
            .any(|&gpu| diagnosis.has(Code::Corrupt, gpu))
        {
            let summary = format!(
                "{}: data arrived wrong over the network.",
                diagnosis.topology.nics_in_words(&subject.parts)
            );
            let next = "Take the host out of service. Have its NIC, its GPU and the PCIe switch between them checked.";
            diagnosis.add(
                (Code::Corrupt, Severity::Fault, Confidence::Suspected),
                subject,
                summary,
                self.pair_lines(),
                next,
            );
        }
    }

    fn nics(&self, diagnosis: &mut Diagnosis) {
        let (search, topology) = (self.search, diagnosis.topology);
        let partners = self
            .lows
            .iter()
            .flat_map(|it| it.ends)
            .filter(|end| !self.ends.contains(end));
        let partners = match BTreeSet::from_iter(partners).len() {
            0 => "with each other, and no other partner could tell which it is".into(),
            1 => "with a partner that is sound".into(),
            many => format!("with {many} different partners"),
        };
        let ports = Vec::from_iter(
            self.ends
                .iter()
                .flat_map(|&end| topology.ports_used(search.endpoint(end))),
        );
        let link = extent(ports.iter().filter_map(|it| it.1.nic.rate_gbit), |it| {
            it.to_string()
        });
        let errors = Vec::from_iter(ports.iter().flat_map(|it| growth(topology, it.1)));
        let mut facts = vec![format!(
            "{} {partners}",
            self.rates().unwrap_or("no traffic".into())
        )];
        facts.extend(link.map(|it| format!("link at {it} Gb/s")));
        facts.extend((!errors.is_empty()).then(|| "error counters grow".into()));
        let is_confirmed = errors.iter().any(|it| it.1 == Severity::Fault);
        let mut lines = self.pair_lines();
        lines.extend(errors.into_iter().map(|it| it.0).take(MOST_PAIRS));
        let (who, next) = match self.parts {
            [Part::Network(_)] => (
                format!(
                    "{}, all {} NICs",
                    diagnosis.hosts_in_words(&self.hosts()),
                    self.ends.len()
                ),
                "Compare the host's settings with another's: ACS and the IOMMU, the NICs' firmware, \
                 their MTU, and for RoCE their flow control. If no other host of the job shares its \
                 leaf switch, check that switch too.",
            ),
            parts
                if self
                    .ends
                    .iter()
                    .any(|&end| search.endpoint(end).connection.is_socket()) =>
            {
                (
                    topology.nics_in_words(parts),
                    "See ethtool and ethtool -S for the interface, and check its cable and the switch's port.",
                )
            }
            parts => (
                topology.nics_in_words(parts),
                "See mlxlink. Swap the cable with that of another NIC: if the problem moves, it is \
                 the cable or the switch's port, and otherwise the NIC or its slot.",
            ),
        };
        let code = if self.rates().is_some() {
            Code::SlowNic
        } else {
            Code::NicSilent
        };
        let confidence = if is_confirmed {
            Confidence::Confirmed
        } else {
            Confidence::Unknown
        };
        let summary = format!("{who}: {}.", facts.join("; "));
        diagnosis.add(
            (code, Severity::Fault, confidence),
            self.subject(),
            summary,
            lines,
            next,
        );
    }

    fn add_switch(
        &self,
        diagnosis: &mut Diagnosis,
        (code, parts): (Code, Vec<Part>),
        summary: String,
        next: &str,
    ) {
        let subject = Subject {
            parts,
            ..Subject::default()
        };
        diagnosis.add(
            (code, Severity::Fault, Confidence::Suspected),
            subject,
            summary,
            self.pair_lines(),
            next,
        );
    }

    fn rail(&self, diagnosis: &mut Diagnosis, rail: usize) {
        let summary = format!(
            "Rail {rail} is slow on {}: {}.",
            diagnosis.hosts_in_words(&self.hosts()),
            self.rates().unwrap_or_default()
        );
        let next = "Check that rail's switch. If it is in order, check this NIC in each host.";
        self.add_switch(
            diagnosis,
            (Code::SlowSwitch, vec![Part::Rail(rail)]),
            summary,
            next,
        );
    }

    fn leaf(&self, diagnosis: &mut Diagnosis) {
        let rates = self.rates().unwrap_or_default();
        let summary = match self.parts {
            [Part::Spine] => {
                format!("Near hosts reach their rate with each other, but far ones {rates}.")
            }
            _ => format!(
                "{}: the NICs are sound, but reach only {rates} with most other hosts.",
                diagnosis.hosts_in_words(&self.hosts())
            ),
        };
        let next = "The NICs are in order, so leave the hosts in service. Check the uplinks of their leaf switches.";
        self.add_switch(
            diagnosis,
            (Code::SlowSwitch, vec![self.parts[0]]),
            summary,
            next,
        );
    }

    fn paths(&self, diagnosis: &mut Diagnosis, culprits: &[&Culprit]) {
        let summary = format!(
            "{} of NICs: {}, although each NIC is sound with other partners.",
            count(culprits.len(), "pair"),
            self.rates().unwrap_or_default()
        );
        let parts = culprits
            .iter()
            .flat_map(|it| it.parts.iter().copied())
            .collect();
        let next = "Leave the hosts in service. Trace the route with ibtracert, and check the links between its switches.";
        self.add_switch(diagnosis, (Code::SlowRoute, parts), summary, next);
    }

    fn unconfirmed(&self, diagnosis: &mut Diagnosis) {
        let search = self.search;
        // With every NIC cleared, the load that the check itself makes explains the rest.
        if search.is_congested
            && self.ends.iter().all(|&end| search.has_passed(end))
            && self
                .lows
                .iter()
                .all(|it| !it.pair.alone && it.outcome == Outcome::Slow)
        {
            return;
        }
        let mut lines = self.pair_lines();
        let loaded = self
            .ends
            .iter()
            .filter(|&&end| has_other_traffic(search, end));
        lines.extend(
            loaded
                .take(MOST_PAIRS)
                .map(|&end| format!("{} also carried other traffic.", self.name(end))),
        );
        let summary = format!(
            "{} on {}: {}, and the search could not tell why.",
            count(self.lows.len(), "pair"),
            diagnosis.hosts_in_words(&self.hosts()),
            self.rates().unwrap_or("no traffic".into()),
        );
        let gpus = Vec::from_iter(self.ends.iter().map(|&end| search.endpoint(end).gpu));
        let next = "Run the check again while the network is quiet, with follow-ups and with other hosts among them.";
        diagnosis.add(
            (Code::NetworkUnclear, Severity::Warning, Confidence::Unknown),
            Subject::about(&gpus),
            summary,
            lines,
            next,
        );
    }
}

/// Three digits, which is all that a network repeats.
fn decimals(rate: f64) -> usize {
    (2.0 - (rate * 1.001).log10().floor()).clamp(0.0, 4.0) as usize
}

/// Pairs that are slow only while all others send too.
fn congestion(diagnosis: &mut Diagnosis, search: &Search) {
    let lows = Vec::from_iter(search.blame.recovered.iter().map(|&it| &search.pairs[it]));
    let ends = lows.iter().flat_map(|it| it.ends).collect();
    let found = Found {
        search,
        lows,
        ends,
        parts: &[],
    };
    if found.lows.is_empty() {
        return;
    }
    let summary = format!(
        "{} had {} while all hosts were sending, and passed when tried again with less load.",
        count(found.lows.len(), "pair"),
        found.rates().unwrap_or("no traffic".into())
    );
    let next = "The NICs are in order. Switches that are oversubscribed by design cause this, and so \
                do other jobs, routes that collide and uplinks that are down.";
    diagnosis.add(
        (
            Code::NetworkCongested,
            Severity::Warning,
            Confidence::Suspected,
        ),
        Subject::default(),
        summary,
        found.pair_lines(),
        next,
    );
}

/// No pair stands out, but none reaches what its NICs can.
fn all_slow(diagnosis: &mut Diagnosis, search: &Search, class: &Class) -> Option<()> {
    let ceiling = class.ceiling?;
    let typical = || search.typical_pairs(class);
    let ends = BTreeSet::from_iter(typical().flat_map(|it| it.ends));
    let is_sure = class.share()? < LIMITS.network.all_slow
        && typical().any(|it| it.pair.alone)
        && search.hosts > 1
        && !ends.iter().any(|&end| has_other_traffic(search, end));
    let summary = format!(
        "All comparable NICs ({}) reach only {} GB/s, {} of the {} that they can carry.",
        ends.len(),
        rounded(class.mark),
        percent(class.mark / ceiling),
        rounded(ceiling)
    );
    let alone = extent(
        typical().filter(|it| it.pair.alone).map(|it| it.rate),
        rounded,
    );
    let mut lines = Vec::from_iter(
        alone.map(|it| format!("With no other host sending, pairs reach {it} GB/s.")),
    );
    lines.extend((!class.gpudirect).then(|| "NCCL does not use GPUDirect here.".into()));
    let subject = Subject {
        parts: vec![Part::Spine],
        ..Subject::default()
    };
    let severity = if is_sure {
        Severity::Fault
    } else {
        Severity::Warning
    };
    let next = "Look at what all hosts share: ACS and the IOMMU, the MTU, flow control for RoCE, NCCL's settings, and the switches.";
    diagnosis.add(
        (Code::SlowNetwork, severity, Confidence::Unknown),
        subject,
        summary,
        lines,
        next,
    );
    Some(())
}
