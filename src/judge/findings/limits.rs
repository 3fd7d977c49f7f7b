//! What could not be judged, and why.

use std::collections::HashSet;

use crate::catalog::Engine;
use crate::judge::diagnosis::{Diagnosis, Observations, Subject, gpus_of};
use crate::judge::evidence::{beside_worst, level, tests};
use crate::judge::observe::{Grade, Observation, Symptom};
use crate::report::words::{extent, group, rounded as number};
use crate::report::{Code, Command, Confidence, Health, Severity, Status, Verdict, size_in_words};
use crate::topology::{Area, Node};

/// Starts each note that the judge owns, and so replaces when it runs again.
pub const ASSUMED: &str = "Ceiling assumed ";

/// A note for each model whose ceilings were not read from the machine.
pub fn assumptions(diagnosis: &Diagnosis) -> Vec<String> {
    let mut noted = HashSet::new();
    let assumed = |seen: &Observation| {
        let link = seen.link.filter(|link| link.assumed && seen.is_plain())?;
        let node = diagnosis.topology.gpus.get(seen.path().gpu())?;
        noted
            .insert((node.model, seen.area(), link.rate.to_bits()))
            .then(|| {
                let source = match node.product {
                    Some(_) => format!("from the name {}", node.gpu.name),
                    None => "from the best of the GPUs, whose model is unknown".into(),
                };
                let path = match seen.area() {
                    Area::Memory => "memory",
                    Area::Host => "to the host",
                    Area::Peer => "between GPUs",
                };
                (source, format!("{link} {path}, {} GB/s", number(link.rate)))
            })
    };
    let sources = group(diagnosis.main().filter_map(assumed)).into_iter();
    (sources.map(|(source, links)| format!("{ASSUMED}{source}: {}.", links.join("; ")))).collect()
}

pub(super) fn stand_in(diagnosis: &mut Diagnosis) {
    diagnosis.add(
        (Code::StandIn, Severity::Warning, Confidence::Confirmed),
        Subject::default(),
        "One GPU poses as several, so data was checked but no speed was judged.".into(),
        Vec::new(),
        "Run on separate GPUs to measure links.",
    );
}

pub(super) fn remarks(diagnosis: &mut Diagnosis, is_sweep: bool) {
    above_ceiling(diagnosis);
    // A sweep is meant to cross these sizes, and its knees say so.
    if !is_sweep {
        small_buffers(diagnosis);
    }
    small_unknown_buffer(diagnosis);
    restricted(diagnosis);
    no_ceiling(diagnosis);
    unchecked_expectations(diagnosis);
    nothing_judged(diagnosis);
}

fn graded<'a>(diagnosis: &Diagnosis<'a>, grade: Grade) -> Observations<'a> {
    (diagnosis
        .main()
        .filter(|it| it.grade == grade && !it.is_collective()))
    .collect()
}

fn above_ceiling(diagnosis: &mut Diagnosis) {
    let above = graded(diagnosis, Grade::AboveCeiling);
    let Some(first) = above.first() else {
        return;
    };
    let mut lines = vec![String::from(match first.area() {
        Area::Peer => "Several ranks may have shared one GPU, so that no link carried the data.",
        Area::Memory => "The buffer may have fitted in the cache, or bytes were counted twice.",
        Area::Host => "The data may not have crossed the link.",
    })];
    let assumed = first.link.is_some_and(|link| link.assumed);
    lines.extend(assumed.then(|| "Or the GPU is not the one that its name suggests.".into()));
    let (gpus, level) = (gpus_of(&above), level(&beside_worst(&above)));
    diagnosis.add(
        (Code::AboveCeiling, Severity::Warning, Confidence::Unknown),
        Subject::about(&gpus),
        format!(
            "{}: results are higher than the hardware allows, so they cannot be trusted. {level}.",
            diagnosis.name(&gpus)
        ),
        lines,
        diagnosis.then_run("Check which GPUs and links there are.", "", "doctor"),
    );
}

fn small_buffers(diagnosis: &mut Diagnosis) {
    for (grade, code, effect, advice, mebibytes) in [
        (
            Grade::Cache,
            Code::Cache,
            "local tests measure the L2 cache, not the memory",
            "Use a buffer several times the cache.",
            1024,
        ),
        (
            Grade::Small,
            Code::SmallBuffer,
            "some buffers are too small to fill their path, so those results were not judged",
            "Use a larger buffer.",
            512,
        ),
    ] {
        let results = graded(diagnosis, grade);
        let sizes = results.iter().filter_map(|it| Some(it.cell.size? as f64));
        let Some((first, sizes)) = results
            .first()
            .zip(extent(sizes, |size| size_in_words(size as u64)))
        else {
            continue;
        };
        let node = diagnosis.topology.gpus.get(first.path().gpu());
        let l2 = node
            .and_then(Node::l2_bytes)
            .filter(|_| grade == Grade::Cache);
        diagnosis.add(
            (code, Severity::Info, Confidence::Confirmed),
            Subject::about(&gpus_of(&results)),
            format!("At {sizes}, {effect}."),
            Vec::from_iter(
                l2.map(|l2| format!("The L2 cache holds {}.", size_in_words(l2 as u64))),
            ),
            diagnosis.then_run(advice, "", &format!("-t {} -b {mebibytes}", first.name)),
        );
    }
}

fn small_unknown_buffer(diagnosis: &mut Diagnosis) {
    let mut results = graded(diagnosis, Grade::Small);
    results.retain(|it| it.cell.size.is_none());
    if !results.is_empty() {
        diagnosis.add(
            (Code::SmallBuffer, Severity::Warning, Confidence::Unknown),
            Subject::about(&gpus_of(&results)),
            "Some results are low. That is normal for a buffer of a few MiB, and a fault for one of \
             hundreds. The log says only that it was smaller than the default.".into(),
            tests(&results),
            "Put the command line with its -b above the output, or measure again without -b.",
        );
    }
}

fn restricted(diagnosis: &mut Diagnosis) {
    let modes =
        (diagnosis.topology.taking_part()).filter_map(|(gpu, it)| Some((it.restriction()?, gpu)));
    for (mode, gpus) in group(modes) {
        diagnosis.add(
            (Code::Restricted, Severity::Info, Confidence::Confirmed),
            Subject::about(&gpus),
            format!(
                "{}: with {mode}, the ranges of a whole GPU do not apply, so those results are not judged.",
                diagnosis.name(&gpus)
            ),
            Vec::new(),
            "To judge the hardware, run on the whole GPU in its ordinary mode.",
        );
    }
}

fn no_ceiling(diagnosis: &mut Diagnosis) {
    let node = |it: &Observation| diagnosis.topology.gpus.get(it.path().gpu());
    let mut results = graded(diagnosis, Grade::Unknown);
    results.retain(|it| {
        it.link.is_none()
            && !it.is_latency()
            && node(it).is_none_or(|it| it.restriction().is_none())
    });
    let paths = group(results.iter().map(|&it| {
        let path = match it.area() {
            Area::Memory => "memory",
            Area::Host => "host links",
            Area::Peer => "links between GPUs",
        };
        (path, it)
    }));
    let line = |(path, results): (&&str, &Observations)| {
        let first = results.first()?;
        let rates = extent(
            results
                .iter()
                .filter(|it| it.name == first.name)
                .map(|it| it.value),
            number,
        )?;
        let compared = first.mark.map_or(
            "nothing to compare with",
            |_| "compared only with each other",
        );
        Some(format!(
            "The {path}: {rates} GB/s in {}; {compared}.",
            first.name
        ))
    };
    let (gpus, names) = (
        gpus_of(&results),
        Vec::from_iter(paths.keys().copied()).join(" or the "),
    );
    let unnamed = diagnosis.is_log()
        && results
            .iter()
            .any(|it| node(it).is_some_and(|it| it.product.is_none()));
    let lead = if unnamed {
        "Name the GPU with --gpu, if it is a known model, or declare"
    } else {
        "Declare"
    };
    if !gpus.is_empty() {
        diagnosis.add(
            (Code::NoCeiling, Severity::Info, Confidence::Unknown),
            Subject::about(&gpus),
            format!("{}: no ceiling is known for the {names}, so a fault common to all would go unnoticed.", diagnosis.name(&gpus)),
            paths.iter().filter_map(line).collect(),
            format!("{lead} the rates with --expect-host-rate, --expect-peer-rate and --expect-memory-rate."),
        );
    }
}

fn unchecked_expectations(diagnosis: &mut Diagnosis) {
    const NO_NICS: &str = "NICs cannot be read";
    const NO_NIC_RATE: &str = "rate of the NICs cannot be read";
    let expected = &diagnosis.report.settings.expected;
    let pcie = expected.pcie_lanes.or(expected.pcie_generation).is_some();
    let held = diagnosis.observations.iter().filter(|it| {
        it.is_plain()
            && (it.area() == Area::Memory || it.engine() == Engine::Ce)
            && it.grade != Grade::Small
    });
    let held: HashSet<(Area, usize)> = held
        .flat_map(|it| it.path().ends().map(|gpu| (it.area(), gpu)))
        .collect();
    let faulty = diagnosis
        .findings
        .iter()
        .filter(|it| it.severity == Severity::Fault);
    let faulty: HashSet<usize> = faulty.flat_map(|it| it.gpus.iter().copied()).collect();
    let lacks_gpus = diagnosis.findings.iter().any(|it| it.is(Code::GpusMissing));
    let has_network_rates = !diagnosis.standings.is_empty()
        || diagnosis
            .main()
            .any(|it| it.link.is_some_and(|it| it.is_network()));
    let unchecked = |(gpu, node): (usize, &Node)| {
        let host = diagnosis.report.inventory.host_of(gpu);
        let has_nic_rate = diagnosis
            .topology
            .ports_on(node.gpu.host)
            .any(|it| it.1.nic.rate_gbit.is_some());
        let unmeasured = |rate: Option<f64>, area| rate.is_some() && !held.contains(&(area, gpu));
        let declarations = [
            (
                expected.gpus.is_some_and(|it| {
                    diagnosis
                        .topology
                        .hosts
                        .get(&node.gpu.host)
                        .is_some_and(|own| own.len() < it as usize)
                }) && !lacks_gpus,
                "GPUs did not all take part",
            ),
            (
                pcie && node.hops.first().is_none_or(|hop| hop.assumed),
                "PCIe link cannot be read",
            ),
            (
                expected.nvlinks > Some(0) && node.nvlinks.is_none(),
                "NVLinks cannot be read",
            ),
            (
                expected.nics.is_some()
                    && !has_network_rates
                    && host.is_none_or(|it| it.nics.is_none()),
                NO_NICS,
            ),
            (
                expected.nic_gbit.is_some() && !has_network_rates && !has_nic_rate,
                NO_NIC_RATE,
            ),
            (
                unmeasured(expected.memory_rate, Area::Memory),
                "memory rate was not measured",
            ),
            (
                unmeasured(expected.host_rate, Area::Host),
                "rate to the host was not measured",
            ),
            (
                unmeasured(expected.peer_rate, Area::Peer),
                "rate between GPUs was not measured",
            ),
        ];
        let is_open = !faulty.contains(&gpu);
        (declarations.into_iter())
            .filter_map(move |(unchecked, what)| (unchecked && is_open).then_some((what, gpu)))
    };
    let mut open = group(diagnosis.topology.taking_part().flat_map(unchecked));
    if diagnosis.is_log() && diagnosis.topology.gpus.is_empty() && expected.concerns_gpus() {
        open.insert(
            "values cannot be checked, since the log shows no GPU",
            Vec::new(),
        );
    }
    if diagnosis.is_log() && diagnosis.topology.gpus.is_empty() {
        let mut hosts = diagnosis.report.inventory.hosts.iter();
        let mut ports = diagnosis.topology.ports.iter();
        if expected.nics.is_some() && !hosts.any(|it| it.nics.is_some()) {
            open.insert(NO_NICS, Vec::new());
        }
        if expected.nic_gbit.is_some()
            && !has_network_rates
            && !ports.any(|it| it.nic.rate_gbit.is_some())
        {
            open.insert(NO_NIC_RATE, Vec::new());
        }
    }
    for (what, gpus) in open {
        diagnosis.add(
            (Code::Unchecked, Severity::Warning, Confidence::Unknown),
            Subject::about(&gpus),
            format!("{}: the declared {what}.", diagnosis.name(&gpus)),
            Vec::new(),
            diagnosis.then_run(
                "Declare only what this run can read or measure.",
                "See what is known of the links.",
                "doctor",
            ),
        );
    }
}

/// Whether a log without results shows a state that could have been faulty.
fn shows_state(diagnosis: &Diagnosis) -> bool {
    let shows = |(_, node): (usize, &Node)| {
        let is_due = node.product.is_some() || diagnosis.topology.gpus.len() > 1;
        node.nvlinks.is_some_and(|it| it.up > 0 && is_due)
            || node.gpu.error_state.uncorrectable_ecc.is_some()
            || node.gpu.readings.iter().any(|it| it.throttle.is_some())
    };
    let mut ports = diagnosis.topology.ports.iter();
    diagnosis.topology.taking_part().any(shows) || ports.any(|it| it.nic.rate_gbit.is_some())
}

fn nothing_judged(diagnosis: &mut Diagnosis) {
    let (report, mut main) = (diagnosis.report, diagnosis.main());
    let judged = main.any(|it| {
        let has_sound_link = it.symptom == Symptom::HostMemory;
        it.counts && (has_sound_link || matches!(it.health(), Health::Healthy | Health::Low))
    });
    if judged
        || diagnosis.standings.iter().any(|it| it.2 != Health::Unknown)
        || (report.command == Command::Doctor && (!diagnosis.is_log() || shows_state(diagnosis)))
        || report.conclusion.is_some()
        || Verdict::of(&diagnosis.findings) != Verdict::Healthy
    {
        return;
    }
    let (summary, purpose) = match report.tests.iter().any(|test| !test.cells.is_empty()) {
        true => (
            "No result could be held against a range, so there is no verdict.",
            "The check chooses tests and sizes that can be judged.",
        ),
        false if report.command == Command::Doctor => (
            "The log shows too little for a verdict.",
            "Add the output of nvidia-smi -q, nvidia-smi nvlink -s or a benchmark.",
        ),
        false => (
            "Nothing was measured, so there is no verdict.",
            "The check chooses tests that this machine can run.",
        ),
    };
    let mut waived = report
        .tests
        .iter()
        .filter(|test| test.status == Status::Waived);
    let reason = waived.find_map(|test| {
        let reason = test.reason.as_ref().filter(|it| !it.is_empty())?;
        Some(format!("{} was waived: {reason}.", test.name))
    });
    let has_xids =
        (report.inventory.hosts.iter()).any(|it| it.xids.iter().flatten().next().is_some());
    let reason = reason.or(has_xids
        .then(|| "None of its Xids shows by itself that the hardware is faulty.".to_owned()));
    let next = match report.command {
        Command::Check => diagnosis.then_run("", "See what is known of the GPUs.", "doctor"),
        _ => diagnosis.then_run("", purpose, "check"),
    };
    diagnosis.add(
        (Code::Unjudged, Severity::Warning, Confidence::Unknown),
        Subject::default(),
        summary.into(),
        Vec::from_iter(reason),
        next,
    );
}
