//! Results, and the experiments on them, as sentences.

use super::diagnosis::Diagnosis;
use super::grade::{host, latency_limit};
use super::observe::{Grade, Observation, worst};
use crate::catalog::{Direction, Pattern};
use crate::data::LIMITS;
use crate::report::words::{count, group, numbered, percent, rounded as number};
use crate::report::{Change, Experiment, MIB, size_in_words};
use crate::stats::median;
use crate::topology::Area;

pub const FOLLOW_UP: &str = "Follow-up";

/// Tests that a finding lists one by one.
const MOST_TESTS: usize = 3;
const MOST_VIEWS: usize = 5;

pub fn typical(observations: &[&Observation]) -> f64 {
    median(&Vec::from_iter(observations.iter().map(|it| it.value))).unwrap_or(0.0)
}

/// The results that were measured as `lead` was: by its test, at its size.
pub fn beside<'a>(
    lead: &Observation,
    observations: &[&'a Observation<'a>],
) -> Vec<&'a Observation<'a>> {
    let key = |it: &Observation| (it.cell.size, it.is_round(), it.is_low(), it.in_test());
    let alike = |it: &&Observation| it.name == lead.name && key(it) == key(lead);
    observations.iter().copied().filter(alike).collect()
}

pub fn beside_worst<'a>(observations: &[&'a Observation<'a>]) -> Vec<&'a Observation<'a>> {
    worst(observations).map_or_default(|lead| beside(lead, observations))
}

/// `copies to the GPU by kernel`.
pub fn copies(seen: &Observation) -> String {
    let what = match seen.pattern() {
        Some(Pattern::Host(Direction::ToDevice, ..)) => "copies to the GPU",
        Some(Pattern::Host(Direction::ToHost, ..)) => "copies to the host",
        Some(Pattern::LocalCopy) => "local copies",
        Some(Pattern::Local(_)) => "local accesses",
        _ => "peer copies",
    };
    format!("{what} by {}", seen.engine().in_words())
}

/// `all_reduce on GPUs 0-7`.
pub fn collective(seen: &Observation) -> String {
    match seen.traffic.members() {
        [] => seen.name.to_owned(),
        gpus => format!("{} on {}", seen.name, numbered("GPU", gpus)),
    }
}

/// `27.70 GB/s, 48% of the 57.60 possible over PCIe Gen5 x16`, for results of one test.
pub fn level(observations: &[&Observation]) -> String {
    let Some(first) = worst(observations) else {
        return String::new();
    };
    let value = typical(observations);
    let shown = format!("{} {}", number(value), first.unit().symbol());
    let Some((link, ceiling)) = first.link.zip(first.ceiling) else {
        return shown;
    };
    let share = percent(value / ceiling);
    match first.area() {
        Area::Memory if first.pattern() == Some(Pattern::LocalCopy) => format!(
            "{shown} copied is {} of {} GB/s of memory traffic ({share})",
            // Twice the result as shown, so that the sentence adds up.
            number(2.0 * number(value).parse().unwrap_or(value)),
            number(link.rate)
        ),
        Area::Memory => format!("{shown} is {share} of the memory's {}", number(link.rate)),
        Area::Host if ceiling < link.rate * LIMITS.host.shared => {
            format!("{shown}, {share} of its share of an uplink")
        }
        _ => format!(
            "{shown}, {share} of the {} possible over {link}",
            number(ceiling)
        ),
    }
}

/// `; comparable links reach 55.20`: what a low result falls short of, to end a sentence with.
pub fn shortfall(seen: &Observation) -> String {
    let mark = seen
        .mark
        .filter(|_| seen.stands_out || seen.lags())
        .map(number);
    let expected = seen.expected.filter(|it| seen.value < it.usual);
    match (expected, mark) {
        (_, Some(mark)) if seen.is_latency() => format!("; comparable links take {mark} ns"),
        _ if seen.is_latency() => format!("; healthy is under {} ns", latency_limit(seen.area())),
        (Some(it), _) if it.declared => {
            format!(
                "; the declared minimum is {} GB/s",
                number(it.usual / seen.scale())
            )
        }
        (_, Some(mark)) if seen.area() == Area::Memory => {
            let share = seen
                .mark
                .zip(seen.ceiling)
                .map(|(mark, ceiling)| percent(mark / ceiling));
            format!("; comparable GPUs reach {}", share.unwrap_or(mark))
        }
        (_, Some(mark)) => format!("; comparable links reach {mark}"),
        (Some(it), _) => match seen.range {
            Some(range) => format!("; healthy is {} or more", percent(range.usual)),
            None => format!("; healthy is {} or more", number(it.usual)),
        },
        (None, None) => String::new(),
    }
}

/// A line for each test with low results, then what other measurements of the worst one showed.
pub fn evidence<'a>(diagnosis: &Diagnosis<'a>, lows: &[&'a Observation<'a>]) -> Vec<String> {
    let views = worst(lows)
        .into_iter()
        .flat_map(|it| other_views(diagnosis, it));
    tests(lows).into_iter().chain(views).collect()
}

pub fn tests<'a>(lows: &[&'a Observation<'a>]) -> Vec<String> {
    let order = |it: &Observation| {
        (
            !it.is_collective(),
            !it.is_plain(),
            it.test.map(|it| it.index),
        )
    };
    let tests = group(lows.iter().map(|&it| ((order(it), it.name), it)));
    let describe = |lows: &Vec<&'a Observation<'a>>| {
        let lows = beside_worst(lows);
        let first = worst(&lows)?;
        let subject = match lows.len() {
            _ if first.is_collective() => format!("{} is slow", collective(first)),
            1 => first.name.to_owned(),
            cells => format!("{} ({cells} cells)", first.name),
        };
        Some(format!("{subject}: {}{}.", level(&lows), shortfall(first)))
    };
    let mut lines = Vec::from_iter(tests.values().take(MOST_TESTS).filter_map(describe));
    if let Some(more @ 1..) = tests.len().checked_sub(MOST_TESTS) {
        lines.push(format!("Also low in {}.", count(more, "other test")));
    }
    lines
}

/// The experiments on a result, and the healthy tests of its path.
pub fn other_views(diagnosis: &Diagnosis, seen: &Observation) -> Vec<String> {
    let telling = |it: &&Observation| {
        let healthy = it.is_plain() && it.grade == Grade::Healthy && it.name != seen.name;
        let in_range = healthy && it.counts && it.cell.size == seen.cell.size;
        it.source != seen.source && (!it.in_test() || in_range)
    };
    let view = |it: &Observation| {
        let size = it.cell.size.filter(|_| it.cell.size != seen.cell.size);
        let size = size.map(|size| format!(" at {}", size_in_words(size)));
        let share = it.share().map(|share| format!(" ({})", percent(share)));
        let [size, share] = [size, share].map(Option::unwrap_or_default);
        let source = if it.in_test() { "In range" } else { FOLLOW_UP };
        format!(
            "{source}: {}{size} gives {} GB/s{share}.",
            it.name,
            number(it.value)
        )
    };
    let on_path = diagnosis.on(seen.path()).filter(telling);
    let experiments = diagnosis.report.experiments_on(seen.name, seen.cell);
    let experiments = experiments.filter_map(|it| outcome(it, seen));
    let mut lines = Vec::from_iter(experiments.chain(on_path.take(MOST_VIEWS).map(view)));
    lines.dedup();
    lines
}

fn outcome(experiment: &Experiment, seen: &Observation) -> Option<String> {
    let cell = experiment.cell()?;
    let value = format!("{} {}", number(cell.value), seen.unit().symbol());
    Some(match experiment.change {
        Change::Repeat if [experiment.value, cell.value].contains(&seen.value) => {
            format!(
                "Measured twice: {}, then {value} alone.",
                number(experiment.value)
            )
        }
        Change::Repeat | Change::Test { .. } => return None,
        Change::Placement(placement) if placement.small_pages => {
            format!("{FOLLOW_UP}: on small pages it gives {value}.")
        }
        Change::Placement(placement) => match (placement.numa_node?, host::moved(experiment)) {
            (node, Some(_)) => format!("{FOLLOW_UP}: from NUMA node {node} it gives {value}."),
            (node, None) => {
                format!("{FOLLOW_UP}: a buffer asked for on NUMA node {node} landed elsewhere.")
            }
        },
        Change::HostMemory { .. } => {
            format!("{FOLLOW_UP}: the CPUs near the GPU read host memory at {value}.")
        }
    })
}

/// What else held these GPUs' memory, which does not by itself slow a copy.
pub fn occupation(diagnosis: &Diagnosis, gpus: &[usize]) -> Option<String> {
    let held = |&gpu: &usize| {
        let gpu = diagnosis.report.inventory.gpus.get(gpu)?;
        let used = gpu.readings.iter().find_map(|it| it.used_memory_bytes)?;
        (used > LIMITS.busy.held_mib * MIB).then_some((used, gpu.memory_bytes))
    };
    let (used, total) = gpus.iter().filter_map(held).max()?;
    let occupied = Vec::from_iter(gpus.iter().copied().filter(|it| held(it).is_some()));
    let total = total.map(|total| format!(" of {}", size_in_words(total)));
    Some(format!(
        "{} {} occupied: other work held {}{}.",
        diagnosis.name(&occupied),
        if occupied.len() == 1 { "was" } else { "were" },
        size_in_words(used),
        total.unwrap_or_default()
    ))
}
