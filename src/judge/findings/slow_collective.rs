//! Why a collective is slow, if its links are not.

use std::collections::BTreeSet;

use super::collective::Sweep;
use crate::judge::diagnosis::{Diagnosis, Observations, Subject, Suspect, gpus_of, sorted};
use crate::judge::evidence::{collective, tests};
use crate::judge::network;
use crate::judge::observe::{Grade, Level, Observation};
use crate::report::words::{extent, rounded as number};
use crate::report::{Code, Confidence, Finding, Outcome, Severity};
use crate::topology::Part;

/// Settings that can hold NCCL back, whatever their value.
const LIMITING: [&str; 9] = [
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MAX_CTAS",
    "NCCL_NTHREADS",
    "NCCL_BUFFSIZE",
    "NCCL_HOSTID",
    "NCCL_TOPO_FILE",
    "NCCL_GRAPH_FILE",
];

/// A slow collective that no slow copy explains.
pub(super) fn report<'a>(
    diagnosis: &mut Diagnosis<'a>,
    suspect: &Suspect<'a>,
    lead: &'a Observation<'a>,
) {
    let Some(sweep) = Sweep::of(diagnosis, lead).filter(|_| lead.level() == Some(Level::Faulty))
    else {
        return;
    };
    if lead.link.is_some_and(|it| it.is_network()) {
        return slow_across_network(diagnosis, &sweep);
    }
    let mut subject = suspect.subject(diagnosis.topology);
    let mut lines = sweep.evidence();
    lines.extend(tests(&Observations::from_iter(
        suspect
            .own
            .iter()
            .copied()
            .filter(|it| it.name != lead.name),
    )));
    let copies = diagnosis.observations.iter().filter(|it| {
        let is_within = it
            .path()
            .ends()
            .iter()
            .all(|&gpu| lead.traffic.involves(gpu));
        it.is_plain()
            && it.area() == lead.area()
            && it.grade == Grade::Healthy
            && it.counts
            && is_within
    });
    let copies = Observations::from_iter(copies);
    let fine = extent(copies.iter().map(|it| it.value), number)
        .filter(|_| gpus_of(&copies) == sorted(lead.traffic.gpus()));
    lines.extend(fine.iter().map(|rates| {
        format!(
            "Without NCCL, peer copies reach {rates} GB/s, so the links themselves are in order."
        )
    }));
    lines.extend(
        diagnosis
            .report
            .experiments
            .iter()
            .find_map(|it| match &it.outcome {
                Some(Outcome::Skipped { reason }) => Some(format!(
                    "Not every copy without NCCL could be tried: {reason}"
                )),
                _ => None,
            }),
    );
    let (settings, turn_nvlink_off) = limiting_settings(
        diagnosis,
        &["NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_MNNVL_ENABLE"],
    );
    if fine.is_some() || !settings.is_empty() {
        (subject.parts, subject.alternatives) = (vec![Part::Nccl], false);
    }
    let (code, confidence, next) = match (settings.is_empty(), fine) {
        (true, Some(_)) => (
            Code::CollectiveSlow,
            Confidence::Unknown,
            "Run with NCCL_DEBUG=INFO, and look at the transport that NCCL picks.".into(),
        ),
        (true, None) => (
            Code::CollectiveSlow,
            Confidence::Unknown,
            diagnosis.then_run(
                "",
                "See whether plain copies are slow too.",
                "check --collectives",
            ),
        ),
        (false, fine) => {
            lines.push(format!("NCCL runs with {settings}."));
            (
                Code::CollectiveConfig,
                if turn_nvlink_off && fine.is_some() {
                    Confidence::Confirmed
                } else {
                    Confidence::Suspected
                },
                format!(
                    "Remove {settings} from the environment, /etc/nccl.conf or ~/.nccl.conf, and run again."
                ),
            )
        }
    };
    let summary = format!("{} is slow.", collective(lead));
    diagnosis.add(
        (code, Severity::Fault, confidence),
        subject,
        summary,
        lines,
        next,
    );
}

/// A fault that the search of the network found explains it, and so does a lack of CPU time.
fn slow_across_network(diagnosis: &mut Diagnosis, sweep: &Sweep) {
    let (summary, mut lines) = (
        format!("{} is slow.", collective(sweep.seen)),
        sweep.evidence(),
    );
    let is_loaded = network::may_be_loaded(diagnosis.topology, &diagnosis.findings);
    let is_networks = |it: &&mut Finding| {
        Code::of(it).is_some_and(Code::is_of_network) && it.severity > Severity::Info
    };
    let mut found = Vec::from_iter(diagnosis.findings.iter_mut().filter(is_networks));
    let is_clear = found.is_empty() && diagnosis.report.network.is_some();
    found.retain(|it| it.severity == Severity::Fault || it.is(Code::CpuWait));
    found.sort_by_key(|it| it.is(Code::CpuWait));
    if let Some(cause) = found.first_mut() {
        return cause
            .evidence
            .extend([summary].into_iter().chain(lines.into_iter().take(2)));
    }
    lines.extend(is_clear.then(|| "In pairs, every NIC reaches its rate.".into()));
    let (settings, _) = limiting_settings(diagnosis, &[]);
    let (code, part, next) = match is_clear {
        true if !settings.is_empty() => (Code::CollectiveConfig, Part::Nccl, format!("Remove {settings}, and run again.")),
        true => (Code::CollectiveSlow, Part::Nccl, "Run with NCCL_DEBUG=INFO, and look at the algorithm and the NICs that NCCL picks.".into()),
        false if is_loaded => (Code::NetworkUnclear, Part::Spine, "Run again while the hosts and the network are quiet.".into()),
        false => (Code::CollectiveSlow, Part::Spine, diagnosis.then_run("", "To find the NIC or the host, start the check on all hosts at once, with srun or mpirun.", "check")),
    };
    let subject = Subject {
        parts: vec![part],
        ..Subject::default()
    };
    let severity = if is_loaded {
        Severity::Warning
    } else {
        Severity::Fault
    };
    diagnosis.add(
        (code, severity, Confidence::Unknown),
        subject,
        summary,
        lines,
        next,
    );
}

/// The settings to blame, and whether they turn NVLink off.
fn limiting_settings(diagnosis: &Diagnosis, switches: &[&str]) -> (String, bool) {
    let environments = diagnosis
        .report
        .inventory
        .hosts
        .iter()
        .flat_map(|host| &host.environment);
    let settings = BTreeSet::from_iter(environments.map(|(name, value)| (&name[..], &value[..])));
    let (off, mut others): (Vec<_>, Vec<_>) =
        settings.into_iter().partition(|&(name, value)| match name {
            _ if !switches.contains(&name) => false,
            "NCCL_P2P_DISABLE" => value != "0",
            "NCCL_P2P_LEVEL" => value == "0" || value.eq_ignore_ascii_case("LOC"),
            "NCCL_MNNVL_ENABLE" => value == "0",
            _ => false,
        });
    others.retain(|(name, _)| off.is_empty() && LIMITING.contains(name));
    let blamed = off
        .iter()
        .chain(&others)
        .map(|(name, value)| format!("{name}={value}"));
    (Vec::from_iter(blamed).join(", "), !off.is_empty())
}
