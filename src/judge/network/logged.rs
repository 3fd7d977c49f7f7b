//! What a log shows of the network, which has no pairs to search in.

use std::collections::BTreeSet;

use super::transport::{self, Lack, Sender};
use crate::data::{Form, LIMITS};
use crate::judge::diagnosis::{Diagnosis, Subject};
use crate::judge::observe::Observation;
use crate::judge::observe::across::domains;
use crate::judge::observe::logged::is_rack;
use crate::report::words::{count, group, keyword};
use crate::report::{Code, Confidence, Connection, Nic, Severity};
use crate::topology::unwired::Roles;

/// The deciding results of the collectives that went through the network.
fn across<'a>(diagnosis: &Diagnosis<'a>) -> Vec<&'a Observation<'a>> {
    let crosses = |it: &&Observation| {
        let gpus = it.traffic.members();
        domains(diagnosis.topology, gpus).len() > 1 && !is_rack(diagnosis.topology, gpus, it.value)
    };
    let deciding = diagnosis
        .main()
        .filter(|it| it.is_collective() && it.counts);
    deciding.filter(crosses).collect()
}

/// A log may have been cut, and seldom shows the hardware. So a lack is a fault only where the
/// hardware is known to do better, and no result says otherwise.
pub(super) fn transports(diagnosis: &mut Diagnosis) {
    let (topology, hosts) = (diagnosis.topology, &diagnosis.report.inventory.hosts);
    let senders = hosts.iter().enumerate().filter_map(|(host, it)| {
        Some(Sender {
            host,
            gpu: topology.hosts.get(&host).and_then(|it| it.first().copied()),
            rail: 0,
            connection: it.connection.as_ref()?,
        })
    });
    let senders = Vec::from_iter(senders);
    if senders.is_empty() {
        return;
    }
    let results = across(diagnosis);
    let is_connected = senders.iter().any(|it| it.connection.gpudirect.is_some());
    let is_used = is_connected || !results.is_empty();
    if !is_used && (diagnosis.main().next().is_some() || topology.hosts.len() == 1) {
        return;
    }
    let is_low = results.iter().any(|it| it.is_low());
    let is_fine = !is_low && results.iter().any(|it| it.link.is_some());
    let mut known = transport::lacking_among(topology, &senders);
    let lack = |(index, sender): (usize, &Sender)| {
        let is_module = || {
            topology
                .gpus
                .get(sender.gpu?)?
                .form()
                .map(|it| it == Form::Module)
        };
        let (code, is_meant) = match sender.connection {
            it if it.is_socket() => (Code::TcpFallback, is_on_infiniband(it)),
            it if it.gpudirect == Some(false) => (Code::NoGpudirect, is_module() == Some(true)),
            _ => return None,
        };
        let found = known.remove(&index);
        let is_sure = found.is_some() || (is_meant && code == Code::TcpFallback);
        let most = match code {
            Code::TcpFallback if is_sure && is_used && !is_fine => Severity::Fault,
            Code::NoGpudirect if is_sure && is_low => Severity::Fault,
            _ if is_sure || is_meant => Severity::Warning,
            Code::TcpFallback => Severity::Info,
            _ => return None,
        };
        let lack = found.unwrap_or_else(|| Lack::new(code, false, &hosts[sender.host]));
        Some(((lack, most), &senders[index]))
    };
    for ((lack, most), senders) in group(senders.iter().enumerate().filter_map(lack)) {
        let either_way = match most {
            Severity::Info => Some(
                "That is normal on plain Ethernet. If the hosts have RDMA NICs, it is a fault: paste ibstat too.",
            ),
            _ if !is_used => {
                Some("That does no harm within one host. Across hosts, it is a fault.")
            }
            _ => None,
        };
        let lines = Vec::from_iter(either_way.map(String::from));
        transport::add(diagnosis, &lack, most, &senders, lines);
    }
}

/// Linux names an interface so that carries IP over InfiniBand.
fn is_on_infiniband(connection: &Connection) -> bool {
    connection.nics.iter().any(|name| name.starts_with("ib"))
}

/// Ports that are down or slow, where nothing tells whether they are meant to have a cable.
pub(super) fn doubtful_ports(diagnosis: &mut Diagnosis) {
    const MOST_LINES: usize = 8;
    let (topology, report) = (diagnosis.topology, diagnosis.report);
    if report.settings.expected.nics.is_some() {
        return;
    }
    for (index, host) in report.inventory.hosts.iter().enumerate() {
        let used = Vec::from_iter(topology.ports_on(index).map(|it| it.1.nic.id()));
        let gpus = topology.hosts.get(&index).map(Vec::len);
        let mut open = Roles::of(host).doubtful;
        open.retain(|nic| !used.contains(&nic.id()));
        let is_wired = (topology.hosts.get(&index).into_iter().flatten()).any(|&gpu| {
            topology
                .gpus
                .get(gpu)
                .is_some_and(|it| it.gpu.nics.iter().any(|it| it.distance.is_some()))
        });
        let has_enough = used.len() >= gpus.unwrap_or(LIMITS.product.whole_board);
        if open.is_empty() || has_enough || (is_wired && !used.is_empty()) {
            continue;
        }
        let who = diagnosis.hosts_in_words(&BTreeSet::from([index]));
        diagnosis.add(
            (Code::LinkUnknown, Severity::Warning, Confidence::Unknown),
            Subject::default(),
            format!(
                "{who}: {} down or slow, and {} at the full rate. That is normal for ports without a cable or for other traffic, and a fault for those of the GPUs.",
                count(open.len(), "port"),
                used.len()
            ),
            open.iter().take(MOST_LINES).map(|nic| state_in_words(nic)).collect(),
            "Give the number of NICs for GPU traffic with --expect-nics, or paste nvidia-smi topo -m too.",
        );
    }
}

fn state_in_words(nic: &Nic) -> String {
    let state = match nic.rate_gbit.filter(|_| nic.is_active()) {
        Some(rate) => format!("runs at {rate} Gb/s"),
        None => format!("is {}", nic.state.map_or_default(|it| keyword(&it))),
    };
    let physical = nic.physical_state.as_ref().map(|it| format!(" ({it})"));
    format!("{} {state}{}.", nic.id(), physical.unwrap_or_default())
}
