//! Which of a host's ports are meant for GPU traffic.
//!
//! Most hosts also have ports for management and storage, and ports without a cable. Only the
//! wiring, the other hosts and the way in which boards are built tell them apart.

use std::collections::{BTreeMap, BTreeSet};

use crate::data::{Form, product};
use crate::report::words::group;
use crate::report::{NearNic, Nic, NicDistance, NicKind, Report};

/// GPUs of one host that have the same nearest NICs.
pub(super) struct Neighbours<'a> {
    pub gpus: Vec<usize>,
    pub nics: Vec<(&'a Nic, &'a NearNic)>,
}

pub(super) type Model<'a> = (Option<&'a str>, u8);

pub(super) fn model(nic: &Nic) -> Model<'_> {
    (nic.model.as_deref(), nic.kind as u8)
}

/// Whether the host's bus shows no more GPUs than these.
pub fn has_all_gpus(report: &Report, host: usize, gpus: &[usize]) -> bool {
    let host = report.inventory.hosts.get(host);
    host.and_then(|it| it.gpus_on_bus()) <= Some(gpus.len())
}

/// Whether the job has all GPUs of a board, whose NICs come in a regular number.
pub fn is_whole_board(report: &Report, host: usize, gpus: &[usize]) -> bool {
    let first = gpus
        .first()
        .and_then(|&gpu| product(&report.inventory.gpus.get(gpu)?.name));
    first.is_some_and(|it| it.form != Form::Card && it.boards.contains(&gpus.len()))
        && has_all_gpus(report, host, gpus)
}

/// Each GPU has the same number of NICs, or each NIC the same number of GPUs.
pub fn is_regular(nics: usize, gpus: usize) -> bool {
    nics.is_multiple_of(gpus) || gpus.is_multiple_of(nics)
}

/// The groups of a host, with only the NICs of the model and the place that carry most.
pub(super) fn neighbours<'a>(
    report: &'a Report,
    host: usize,
    gpus: &[usize],
) -> Vec<Neighbours<'a>> {
    let nearest = |&index: &usize| {
        let (gpu, host) = (
            report.inventory.gpus.get(index)?,
            report.inventory.hosts.get(host)?,
        );
        let nics = gpu
            .nics
            .iter()
            .filter_map(|it| Some((host.nic(&it.nic)?, it)));
        let nics = Vec::from_iter(nics.filter(|(nic, _)| nic.kind != NicKind::Ethernet));
        // A GPU whose own NIC is gone has those of several others as its nearest, so it goes last.
        let key = (nics.len(), Vec::from_iter(nics.iter().map(|it| &it.1.nic)));
        (!nics.is_empty()).then_some((key, (index, nics)))
    };
    let join = |members: Vec<(usize, Vec<_>)>| Neighbours {
        gpus: members.iter().map(|it| it.0).collect(),
        nics: members.into_iter().next().map_or_default(|it| it.1),
    };
    let mut groups = Vec::from_iter(
        group(gpus.iter().filter_map(nearest))
            .into_values()
            .map(join),
    );
    let kind = |&(nic, near): &(&'a Nic, &NearNic)| {
        (
            model(nic),
            near.distance
                .is_some_and(|it| it <= NicDistance::SeveralSwitches),
        )
    };
    let mut seen = BTreeSet::new();
    let once = groups
        .iter()
        .flat_map(|it| &it.nics)
        .filter(|it| seen.insert((&it.1.nic, kind(it).1)));
    let kinds = group(once.map(|it| (kind(it), it)));
    let merit = |nics: &[&(&Nic, &NearNic)]| {
        let used = nics.iter().filter(|it| it.1.preferred);
        (
            used.map(|it| it.0.rate_gbit.unwrap_or(1.0)).sum::<f64>() as u64,
            nics.len(),
        )
    };
    // A model's NICs beside the GPUs go before those of its NICs that are further away.
    let is_displaced =
        |&(model, is_beside): &(Model, bool)| !is_beside && kinds.contains_key(&(model, true));
    let candidates = kinds.iter().filter(|it| !is_displaced(it.0));
    let main = candidates
        .max_by_key(|it| (merit(it.1), it.0.1))
        .map(|it| *it.0);
    groups
        .iter_mut()
        .for_each(|it| it.nics.retain(|nic| Some(kind(nic)) == main));
    groups
}

/// What the job's hosts show as usual.
pub(super) struct Usual<'a> {
    /// The best rate of each model, among the ports that NCCL would take.
    pub rates: BTreeMap<Model<'a>, f64>,
    /// For each name, the hosts that have such a port, and those that use it at its full rate.
    names: BTreeMap<&'a str, (usize, usize)>,
}

/// A host's ports, each once, with the group that is nearest to it.
fn distinct<'a, 'b>(
    groups: &'b [Neighbours<'a>],
) -> impl Iterator<Item = (usize, &'b (&'a Nic, &'a NearNic))> {
    let mut seen = BTreeSet::new();
    let nics = groups
        .iter()
        .enumerate()
        .flat_map(|(index, it)| it.nics.iter().map(move |nic| (index, nic)));
    nics.filter(move |it| seen.insert(&it.1.1.nic))
}

impl<'a> Usual<'a> {
    pub fn new(hosts: &BTreeMap<usize, Vec<Neighbours<'a>>>) -> Self {
        let mut usual = Self {
            rates: BTreeMap::new(),
            names: BTreeMap::new(),
        };
        let all = || hosts.values().flat_map(|it| distinct(it)).map(|it| it.1);
        for (nic, rate) in all()
            .filter(|it| it.1.preferred)
            .filter_map(|it| Some((it.0, it.0.rate_gbit?)))
        {
            let best = usual.rates.entry(model(nic)).or_default();
            *best = best.max(rate);
        }
        for nic in all() {
            let is_whole = usual.is_whole(nic);
            let counts = usual.names.entry(&nic.1.nic).or_default();
            *counts = (counts.0 + 1, counts.1 + usize::from(is_whole));
        }
        usual
    }

    fn is_whole(&self, &(nic, near): &(&'a Nic, &NearNic)) -> bool {
        near.preferred
            && (nic.rate_gbit.is_none() || nic.rate_gbit >= self.rates.get(&model(nic)).copied())
    }

    /// Whether at least half of the hosts send through the port of this name.
    fn others_use(&self, near: &NearNic) -> bool {
        let (have, used) = self.names.get(&near.nic[..]).copied().unwrap_or_default();
        used > 0 && 2 * used >= have
    }

    /// The ports that are meant for each group. `board` has the GPUs of a whole board.
    pub fn meant(
        &self,
        groups: &[Neighbours<'a>],
        board: Option<usize>,
        declared: Option<usize>,
    ) -> Vec<Vec<&'a Nic>> {
        let (mut meant, mut others): (Vec<_>, Vec<_>) =
            distinct(groups).partition(|it| self.is_whole(it.1) || self.others_use(it.1.1));
        let slow = others.iter().filter(|it| it.1.0.is_active()).count();
        let with_slow = meant.len() + slow;
        let are_slow_ones_meant = match board {
            _ if meant.is_empty() => true,
            Some(gpus) => {
                is_regular(with_slow, gpus) && (with_slow <= gpus || !is_regular(meant.len(), gpus))
            }
            None => {
                slow < meant.len()
                    && others
                        .iter()
                        .all(|it| !it.1.0.is_active() || it.1.1.preferred)
            }
        };
        if are_slow_ones_meant && declared.is_none_or(|it| meant.len() < it) {
            let is_first = meant.is_empty();
            meant.extend(others.extract_if(.., |it| {
                it.1.0.is_active() && (!is_first || it.1.1.preferred)
            }));
        }
        let regular = board.and_then(|gpus| (meant.len()..).find(|&it| is_regular(it, gpus)));
        let lacking = declared
            .or(regular)
            .map_or(0, |it| it.saturating_sub(meant.len()));
        // The second port of an adapter often has no cable.
        let function = |nic: &Nic| {
            (
                nic.port,
                nic.pci_address.as_ref().and_then(|it| it.chars().last()),
            )
        };
        let likelihood = |&(group, &(nic, _)): &(usize, &(&Nic, &NearNic))| {
            let own =
                meant.iter().filter(|it| it.0 == group).count() * 1000 / groups[group].gpus.len();
            let is_same_port = meant.iter().any(|it| function(it.1.0) == function(nic));
            (
                own,
                !is_same_port,
                nic.physical_state.as_deref() == Some("Disabled"),
            )
        };
        others.sort_by_key(likelihood);
        // Those that are as likely as the last one needed are named too.
        let last = lacking.checked_sub(1).and_then(|it| {
            others
                .get(it)
                .or(others.last().filter(|_| declared.is_some()))
        });
        let last = last.map(likelihood);
        others.retain(|it| Some(likelihood(it)) <= last);
        let mut ports = vec![Vec::new(); groups.len()];
        for (group, nic) in distinct(groups).filter(|it| {
            meant
                .iter()
                .chain(&others)
                .any(|own| std::ptr::eq(own.1, it.1))
        }) {
            ports[group].push(nic.0);
        }
        ports
    }
}
