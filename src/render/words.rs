//! Phrases and numbers that read the same in every format.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use crate::catalog;
pub use crate::compare::some_of;
use crate::import::is_plain;
pub use crate::report::words::*;
use crate::report::{
    Cell, Component, ComponentKind, Finding, Host, Inventory, Origin, Report, Severity, Status,
    TestResult, size_in_words,
};

pub const INTERRUPTED: &str = "INTERRUPTED: the run was cut short, so results may be missing";

/// Escapes the characters that would steer a terminal, end a line or reorder it.
pub fn printable(text: &str) -> String {
    if is_plain(text) {
        return text.to_owned();
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

pub fn spread(fraction: f64) -> String {
    format!("±{:.1}%", fraction * 100.0)
}

/// The size of a cell's buffer, or nothing.
pub fn size(cell: &Cell) -> String {
    cell.size.map_or_default(size_in_words)
}

/// A cell's share of its ceiling, or nothing.
pub fn share(cell: &Cell) -> String {
    cell.share().map_or_default(percent)
}

/// The GPUs under each key, in the order of their first GPU.
pub fn in_order<K: Ord>(pairs: impl IntoIterator<Item = (K, usize)>) -> Vec<(K, Vec<usize>)> {
    let mut groups: Vec<_> = group(pairs).into_iter().collect();
    groups.sort_by(|a, b| a.1.cmp(&b.1));
    groups
}

/// Splits off the command with which a piece of advice ends, if it does.
pub fn closing_command(text: &str) -> (&str, &str) {
    let start = text.rfind("run: linkgauge").map(|at| at + "run: ".len());
    text.split_at(start.unwrap_or(text.len()))
}

/// The [`label`], or else `measured` or `log`.
pub fn origin(report: &Report) -> String {
    label(report).map_or_else(|| keyword(&report.origin), String::from)
}

/// The warning that goes with a [`label`].
pub fn caveat(report: &Report) -> Option<String> {
    let detail = match &report.origin {
        Origin::StandIn => "one GPU poses as several, so the rates describe no link".into(),
        Origin::Simulated { machine } => format!("{machine}; no result comes from hardware"),
        _ => "no result comes from hardware".into(),
    };
    Some(format!("{}: {detail}", label(report)?.to_uppercase()))
}

/// Seconds since 1970 as a date and time.
pub fn timestamp(seconds: u64) -> Option<String> {
    let time = || std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
    // The formatter refuses the years after 9999.
    (seconds < 253_402_300_800).then(|| humantime::format_rfc3339_seconds(time()).to_string())
}

/// What made the report, and when.
pub fn provenance(report: &Report) -> String {
    if let Origin::Log {
        program,
        version,
        file,
    } = &report.origin
    {
        let version = version.as_ref().map(|version| format!(" {version}"));
        return format!("{file}: a log of {program}{}", version.unwrap_or_default());
    }
    let started = report.started.and_then(timestamp);
    let started = started.map(|time| format!(", {time}"));
    let (version, command) = (&report.version, keyword(&report.command));
    format!(
        "linkgauge {version} {command}{}",
        started.unwrap_or_default()
    )
}

/// The numbers of the GPUs on each host that has any.
pub fn gpus_by_host(inventory: &Inventory) -> Vec<(Option<&Host>, Vec<usize>)> {
    let gpus = inventory.gpus.iter().enumerate();
    let hosts = group(gpus.map(|(index, gpu)| (gpu.host, index))).into_iter();
    hosts
        .map(|(host, gpus)| (inventory.hosts.get(host), gpus))
        .collect()
}

/// Beyond this many hosts, a page shows the worst ones and sums up the others.
pub const MOST_HOSTS: usize = 4;

/// The hosts of the GPUs that a fault or a warning names.
pub fn faulty_hosts(report: &Report) -> BTreeSet<usize> {
    let findings = report
        .findings
        .iter()
        .filter(|it| it.severity > Severity::Info);
    let gpus = findings
        .flat_map(|it| &it.gpus)
        .filter_map(|&gpu| report.inventory.gpus.get(gpu));
    gpus.map(|it| it.host).collect()
}

/// [`machines`], or for many a line for those that are alike.
pub fn kinds_of_machines(inventory: &Inventory) -> Vec<String> {
    let hosts = gpus_by_host(inventory);
    if hosts.len() <= MOST_HOSTS {
        return machines(inventory);
    }
    let kind = |(index, (host, gpus)): (usize, &(Option<&Host>, Vec<usize>))| {
        let models = group(
            gpus.iter()
                .filter_map(|&gpu| Some((&inventory.gpus.get(gpu)?.name, ()))),
        );
        let mut parts = Vec::from_iter(
            models
                .iter()
                .map(|(name, gpus)| format!("{} ({name})", count(gpus.len(), "GPU"))),
        );
        parts.extend(host.iter().flat_map(|it| software(it)));
        (parts.join(", "), index)
    };
    let line = |(kind, members): (String, Vec<usize>)| {
        let names = Vec::from_iter(
            members
                .iter()
                .filter_map(|&it| Some(&hosts[it].0?.name[..])),
        );
        match names[..] {
            [first, _, _, _, .., last] => format!(
                "{} ({first}, ..., {last}), each: {kind}",
                count(names.len(), "host")
            ),
            _ => format!("{}: {kind}", names.join(", ")),
        }
    };
    in_order(hosts.iter().enumerate().map(kind))
        .into_iter()
        .map(line)
        .collect()
}

fn software(host: &Host) -> impl Iterator<Item = String> {
    let driver = host.driver_version.iter().map(|it| format!("driver {it}"));
    driver.chain(
        host.cuda_version
            .map(|it| format!("CUDA {}", cuda_version(it))),
    )
}

/// A line for each host: its name, GPUs, ranks and driver.
pub fn machines(inventory: &Inventory) -> Vec<String> {
    let describe = |(host, indices): (Option<&Host>, Vec<usize>)| {
        let gpus = || (indices.iter()).filter_map(|&i| Some((i, inventory.gpus.get(i)?)));
        let models = in_order(gpus().map(|(index, gpu)| (gpu.name.as_str(), index)));
        let model = |(name, gpus): &(&str, Vec<usize>)| match *name {
            "" => numbered("GPU", gpus),
            _ => format!("{} ({name})", numbered("GPU", gpus)),
        };
        let mut parts: Vec<String> = models.iter().map(model).collect();
        let ranks: Vec<usize> = gpus().filter_map(|(_, gpu)| gpu.rank).collect();
        parts.extend((!ranks.is_empty()).then(|| numbered("rank", &ranks)));
        let Some(host) = host else {
            return parts.join(", ");
        };
        parts.extend(software(host));
        let colon = if host.name.is_empty() { "" } else { ": " };
        format!("{}{colon}{}", host.name, parts.join(", "))
    };
    gpus_by_host(inventory).into_iter().map(describe).collect()
}

/// Who copies to whom, in plain words.
pub fn description(test: &TestResult) -> String {
    // A fleet asks for each of these thousands of times.
    static KNOWN: LazyLock<Vec<String>> = LazyLock::new(|| {
        catalog::TESTS
            .iter()
            .map(catalog::Test::description)
            .collect()
    });
    match (&test.collective, catalog::by_name(&test.name)) {
        (Some(run), _) => {
            let mut parts = vec!["Bus bandwidth of an NCCL collective".to_owned()];
            parts.extend(run.ranks.map(|ranks| count(ranks, "rank")));
            parts.extend([run.datatype.clone(), run.operation.clone()]);
            parts.extend(run.root.map(|root| format!("root {root}")));
            parts.retain(|part| !part.is_empty() && part != "none");
            parts.join(", ")
        }
        (None, Some(known)) => KNOWN[known.index].clone(),
        (None, None) if test.transfer.is_some() => "Between this NIC and another, by RDMA".into(),
        (None, None) => "A test that linkgauge does not know".into(),
    }
}

/// The names of the waived tests, by reason.
pub fn waivers(report: &Report) -> BTreeMap<&str, Vec<&str>> {
    let waived = report.tests.iter().filter(|t| t.status == Status::Waived);
    group(waived.map(|test| {
        let reason = test.reason.as_deref().filter(|reason| !reason.is_empty());
        (reason.unwrap_or("no reason given"), test.name.as_str())
    }))
}

/// What stands behind the verdict: `1 fault, 22 tests in 1.6 s, simulated`.
pub fn tally(report: &Report) -> String {
    let mut parts = Vec::new();
    for severity in [Severity::Fault, Severity::Warning] {
        let found = report.findings.iter().filter(|f| f.severity == severity);
        let found = found.count();
        parts.extend((found > 0).then(|| count(found, &keyword(&severity))));
    }
    let ran = report.tests.iter().filter(|t| t.status != Status::Waived);
    let has_network = report
        .network
        .as_ref()
        .is_some_and(|it| it.pairs.iter().any(|it| it.rate.is_some()));
    let tests = match (ran.count(), has_network) {
        (0, true) => "the network".into(),
        (tests, true) => count(tests, "test") + " and the network",
        (tests, false) => count(tests, "test"),
    };
    parts.extend(match report.origin {
        _ if report.tests.is_empty() && !has_network => Some("nothing measured".into()),
        Origin::Log { .. } => Some(format!("{tests} from a log")),
        // A log of stand-ins shows no time.
        Origin::StandIn if report.started.is_none() => Some(tests),
        _ => Some(format!("{tests} in {:.1} s", report.elapsed_seconds)),
    });
    if !report.is_log() {
        parts.extend(coverage(&report.inventory));
    }
    parts.extend((report.settings.skip_verification).then(|| "data not verified".into()));
    parts.extend(label(report).map(String::from));
    parts.extend(report.interrupted.then(|| "interrupted".into()));
    parts.join(", ")
}

/// A line for each part that a finding names, with its identity.
pub fn parts(finding: &Finding) -> Vec<String> {
    /// The GPUs of one board.
    const MOST: usize = 8;
    // A part that serves several GPUs has an entry for each. NICs of two hosts may share a name.
    let is_same = |one: &Component, other: &Component| {
        one.name == other.name && (one.host == other.host || one.kind == ComponentKind::PeerLink)
    };
    let mut last = None;
    let line = |part| match last.replace(part).filter(|_| finding.alternatives) {
        None => format!("Part: {part}"),
        Some(last) if is_same(last, part) => format!("And: {part}"),
        Some(_) => format!("Or: {part}"),
    };
    let mut lines = Vec::from_iter(finding.components.iter().take(MOST).map(line));
    let more = finding.components.len().saturating_sub(MOST);
    lines.extend((more > 0).then(|| format!("The JSON lists {}.", count(more, "more part"))));
    lines
}

/// `2 of 8 GPUs`, if the hosts have GPUs that took no part.
fn coverage(inventory: &Inventory) -> Option<String> {
    let taking_part = inventory
        .gpus
        .iter()
        .filter(|gpu| !gpu.readings.is_empty())
        .count();
    let on_buses: usize = inventory
        .hosts
        .iter()
        .filter_map(Host::gpus_with_driver)
        .sum();
    let all = on_buses.max(inventory.gpus.len());
    (1..all)
        .contains(&taking_part)
        .then(|| format!("{taking_part} of {all} GPUs"))
}

/// The gravest first.
pub fn findings(report: &Report) -> Vec<&Finding> {
    let mut findings: Vec<&Finding> = report.findings.iter().collect();
    findings.sort_by_key(|finding| Reverse(finding.severity));
    findings
}
