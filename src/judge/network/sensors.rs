//! What the NICs say of themselves: their state, their rate, and their error counters.

use std::collections::BTreeSet;

use crate::data::LIMITS;
use crate::judge::diagnosis::{Diagnosis, Subject};
use crate::report::words::{count, group, keyword};
use crate::report::{Code, Confidence, Nic, NicKind, NicReading, PortState, Severity};
use crate::topology::unwired::Roles;
use crate::topology::{Basis, Part, Port, Topology, has_all_gpus, is_regular, is_whole_board};

/// The ports of the GPUs that took part.
fn in_use<'a>(topology: &'a Topology) -> impl Iterator<Item = (usize, &'a Port<'a>)> {
    let takes_part = |&gpu: &usize| topology.gpus.get(gpu).is_some_and(|it| it.takes_part);
    (topology.ports.iter().enumerate())
        .filter(move |(_, port)| port.gpus.is_empty() || port.gpus.iter().any(takes_part))
}

/// The NICs of a host that can carry GPU traffic, also those of GPUs outside the job.
fn working(topology: &Topology, host: usize) -> Option<usize> {
    let nics = topology.report.inventory.hosts.get(host)?.nics.as_ref()?;
    let ports = Vec::from_iter(topology.ports_on(host).map(|it| it.1));
    let has_rdma = nics.iter().any(|it| it.kind != NicKind::Ethernet);
    let is_like_a_port = |nic: &Nic| {
        let is_like = |port: &&Port| {
            (&port.nic.model, port.nic.kind) == (&nic.model, nic.kind)
                && nic.rate_gbit >= port.nic.rate_gbit.or(port.should)
        };
        ports.iter().any(is_like) || (!has_rdma && topology.ports.is_empty())
    };
    let counts =
        |it: &&Nic| it.is_active() && it.virtual_function != Some(true) && is_like_a_port(it);
    let active = ports.iter().filter(|it| it.nic.is_active()).count();
    let gpus = topology.hosts.get(&host).map_or(&[][..], Vec::as_slice);
    // Adapters for storage can be of the same model.
    Some(
        if has_all_gpus(topology.report, host, gpus) && !ports.is_empty() {
            active
        } else {
            nics.iter().filter(counts).count().max(active)
        },
    )
}

pub(super) fn ports(diagnosis: &mut Diagnosis) {
    let topology = diagnosis.topology;
    let declared = diagnosis
        .report
        .settings
        .expected
        .nics
        .map(|it| it as usize);
    let fault = |(index, port): (usize, &Port)| {
        let (code, what, line) = if !port.nic.is_active() {
            let state = port
                .nic
                .state
                .filter(|_| declared.is_none() || working(topology, port.host) < declared)?;
            let physical = port
                .nic
                .physical_state
                .as_ref()
                .map(|it| format!(" ({it})"));
            let what = match state {
                PortState::Down => "the port is down",
                _ => "the port has a link, but no subnet manager has set it up",
            };
            let line = format!(
                "Its state is {}{}. Comparable ports are active.",
                keyword(&state),
                physical.unwrap_or_default()
            );
            (Code::NicDown, what.into(), line)
        } else if let Some(slow) = port.slow {
            let basis = match slow.basis {
                Basis::Declared => "The declaration is",
                _ => "Comparable ports run at",
            };
            let what = format!("the link trained at {} Gb/s, not {}", slow.has, slow.should);
            (
                Code::NicRate,
                what,
                format!("{basis} {} Gb/s.", slow.should),
            )
        } else {
            let (runs, could) = port.narrow_link()?;
            let what = format!("the NIC's PCIe link runs at {runs}, not {could}");
            (
                Code::NicPcie,
                what,
                "That is too little for the port's rate.".into(),
            )
        };
        Some((port.rail, (code, what, line), index))
    };
    let faults = Vec::from_iter(in_use(topology).filter_map(fault));
    let (of_rails, rails) = (
        group(faults.iter().map(|it| ((it.0, &it.1), ()))),
        group(in_use(topology).map(|it| (it.1.rail, ()))),
    );
    // One rail of most hosts points to its switch.
    let rail = |rail: usize, fault: &(Code, String, String)| {
        let hosts = of_rails.get(&(rail, fault))?.len();
        (fault.0 == Code::NicDown && hosts > 2 && 2 * hosts > rails.get(&rail)?.len())
            .then_some(rail)
    };
    let faults = faults
        .iter()
        .map(|it| ((it.1.clone(), rail(it.0, &it.1)), it.2));
    for (((code, what, line), rail), ports) in group(faults) {
        let next = match code {
            _ if rail.is_some() => {
                "The same port fails on most hosts, so check that rail's switch."
            }
            Code::NicPcie => {
                "Power off, and reseat the NIC. If it stays, have the NIC or its slot replaced."
            }
            _ => {
                "See ibstat and mlxlink. Reseat or replace the cable and its transceivers, and check the port at the switch."
            }
        };
        let subject = Subject::all_of(ports.iter().copied().map(Part::Port).collect(), topology);
        let is_own = |gpu: &usize| subject.gpus.binary_search(gpu).is_ok();
        let network = diagnosis.report.network.as_ref();
        let rates = network.and_then(|it| super::pair_rates_in_words(it, is_own));
        let summary = format!("{}: {what}.", topology.nics_in_words(&subject.parts));
        let lines = [line].into_iter().chain(rates).collect();
        let subject = rail.map_or(subject, |rail| {
            Subject::all_of(vec![Part::Rail(rail)], topology)
        });
        diagnosis.add(
            (code, Severity::Fault, Confidence::Confirmed),
            subject,
            summary,
            lines,
            next,
        );
    }
    missing(diagnosis, declared);
}

/// Hosts that have fewer NICs than declared, or than most others of their kind.
fn missing(diagnosis: &mut Diagnosis, declared: Option<usize>) {
    let (topology, all) = (diagnosis.topology, &diagnosis.report.inventory.hosts);
    // A log shows the NICs of only some hosts, and may show no GPU.
    let hosts = match diagnosis.is_log() {
        true => (0..all.len())
            .filter(|&it| all[it].nics.is_some())
            .collect(),
        false => topology.hosts_taking_part(),
    };
    let kind = |host: usize| {
        let gpus = topology.hosts.get(&host)?;
        Some((gpus.len(), topology.gpus.get(*gpus.first()?)?.model))
    };
    let mut counts = group(
        hosts
            .iter()
            .map(|&host| (kind(host), topology.ports_on(host).count())),
    );
    counts.values_mut().for_each(|it| it.sort_unstable());
    let lack = |&host: &usize| {
        let down = topology
            .ports_on(host)
            .filter(|it| !it.1.nic.is_active())
            .count();
        let alike = counts.get(&kind(host))?;
        let (has, should) = match declared {
            Some(declared) => (working(topology, host)? + down, declared),
            // A host without any has a finding on its transport.
            None => (
                Some(topology.ports_on(host).count()).filter(|&it| it > 0)?,
                *alike.get(alike.len() / 2)?,
            ),
        };
        let gpus = topology.hosts.get(&host).map_or(&[][..], Vec::as_slice);
        if has >= should
            && declared.is_none()
            && !diagnosis.is_log()
            && is_whole_board(topology.report, host, gpus)
        {
            let regular = (has..).find(|&it| is_regular(it, gpus.len()))?;
            return (has < regular).then_some(((has, regular, Severity::Warning), host));
        }
        // Two hosts may differ by design.
        let is_sure = match declared {
            _ if diagnosis.is_log() && !is_whole_list(topology, host, should) => false,
            Some(_) => true,
            None => alike.len() > 2,
        };
        let severity = if is_sure {
            Severity::Fault
        } else {
            Severity::Warning
        };
        (has < should).then_some(((has, should, severity), host))
    };
    for ((has, should, severity), hosts) in group(hosts.iter().filter_map(lack)) {
        let basis = declared.map_or("Such hosts usually have", |_| "The declaration is");
        let subject = Subject::all_of(hosts.iter().copied().map(Part::Network).collect(), topology);
        let who = diagnosis.hosts_in_words(&BTreeSet::from_iter(hosts));
        diagnosis.add(
            (Code::NicsMissing, severity, Confidence::Confirmed),
            subject,
            format!(
                "{who}: {} for GPU traffic, not {should}.",
                count(has, "NIC")
            ),
            vec![format!("{basis} {should}.")],
            diagnosis.then_run(
                "Look for the NIC in lspci, ibstat and the kernel log.",
                "See the NICs that were found.",
                "doctor",
            ),
        );
    }
}

/// Whether a log shows enough ports to rule out that its list of them was cut.
fn is_whole_list(topology: &Topology, host: usize, due: usize) -> bool {
    let is_wired = |gpu: &usize| {
        topology
            .gpus
            .get(*gpu)
            .is_some_and(|it| !it.gpu.nics.is_empty())
    };
    let gpus = topology.hosts.get(&host).into_iter().flatten();
    topology
        .report
        .inventory
        .hosts
        .get(host)
        .is_some_and(|host| {
            let Roles { fastest, doubtful } = Roles::of(host);
            let is_listed_by_nccl =
                host.connection.is_some() && fastest.iter().all(|it| it.port.is_none());
            is_listed_by_nccl || gpus.clone().any(is_wired) || fastest.len() + doubtful.len() >= due
        })
}

/// How a port's counters grew during the run: each with how grave that is.
pub(super) fn growth(topology: &Topology, port: &Port) -> Vec<(String, Severity)> {
    let id = port.nic.id();
    let readings = port
        .gpus
        .first()
        .and_then(|&it| topology.gpus.get(it))
        .into_iter();
    let mut readings = readings
        .flat_map(|it| &it.gpu.readings)
        .filter_map(|reading| {
            Some((
                reading.nics.iter().find(|it| it.nic == id)?,
                reading.at_seconds,
            ))
        });
    let Some(((first, began), (last, ended))) = readings.next().zip(readings.next_back()) else {
        return Vec::new();
    };
    let limits = &LIMITS.network;
    let grown = |(name, &before): (&String, &u64)| {
        let (fault, warning) = (
            limits.fault_counters.get(name),
            limits.warning_counters.get(name),
        );
        let (grown, words) = match last.errors.get(name) {
            Some(after) => after
                .checked_sub(before)
                .map(|it| (it, format!("by {it}")))?,
            None => last
                .saturated
                .contains(name)
                .then(|| (u64::from(u32::MAX), "to its largest value".into()))?,
        };
        let reached = [(fault, Severity::Fault), (warning, Severity::Warning)];
        let mut reached = reached
            .into_iter()
            .filter(|it| it.0.is_some_and(|it| it.is_reached(grown, ended - began)));
        Some((
            format!("{name} grew {words} in {:.0} s.", ended - began),
            reached.next()?.1,
        ))
    };
    let is_up = |it: &NicReading| it.state.map(|it| it == PortState::Active);
    let fell = (is_up(first), is_up(last)) == (Some(true), Some(false));
    let fell = fell.then(|| ("The port went down during the run.".into(), Severity::Fault));
    first.errors.iter().filter_map(grown).chain(fell).collect()
}

/// A port that was found slow has its counters in that finding.
pub(super) fn counters(diagnosis: &mut Diagnosis) {
    let topology = diagnosis.topology;
    let slow = diagnosis.findings.iter().filter(|it| {
        it.severity == Severity::Fault && (it.is(Code::SlowNic) || it.is(Code::NicSilent))
    });
    let slow = BTreeSet::from_iter(slow.flat_map(|it| it.gpus.iter().copied()));
    let grown = |(index, port): (usize, &Port)| {
        let lines = growth(topology, port);
        let severity = lines.iter().map(|it| it.1).max()?;
        (!port.gpus.iter().any(|gpu| slow.contains(gpu))).then_some((severity, (index, lines)))
    };
    for (severity, ports) in group(in_use(topology).filter_map(grown)) {
        const MOST_LINES: usize = 6;
        let name = |index: usize| topology.nics_in_words(&[Part::Port(index)]);
        let lines = ports.iter().flat_map(|(index, lines)| {
            let lead = if ports.len() > 1 {
                name(*index) + ": "
            } else {
                String::new()
            };
            lines.iter().map(move |it| format!("{lead}{}", it.0))
        });
        let subject = Subject::all_of(ports.iter().map(|it| Part::Port(it.0)).collect(), topology);
        let next = match severity {
            Severity::Fault => {
                "The link's signal is poor. Clean, reseat or replace the cable and its transceivers."
            }
            _ => {
                "Packets were lost or sent again, which congestion causes too. Watch whether the counters keep growing."
            }
        };
        let summary = format!(
            "{}: the error counters grow under load.",
            topology.nics_in_words(&subject.parts)
        );
        let lines = lines.take(MOST_LINES).collect();
        diagnosis.add(
            (Code::NicErrors, severity, Confidence::Confirmed),
            subject,
            summary,
            lines,
            next,
        );
    }
}
