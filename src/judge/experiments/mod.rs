//! The experiments that would confirm a low result, tell suspects apart, or show a cause.

mod causes;
mod peers;

use causes::{link_or_memory, variations};
use peers::{partners, ring};
use std::collections::{BTreeMap, HashSet};

use super::diagnosis::{Diagnosis, Suspect};
use super::grade::{host, rounds::has_fallen};
use super::observe::{Grade, Observation, Symptom, worst};
use crate::catalog::{self, Access, Crowd, Direction, Engine, Pattern, Ways};
use crate::data::{Contention, LIMITS, range};
use crate::report::{Change, Experiment, GIB, MIB, Position, TestResult};
use crate::topology::{Area, Path};

/// Enough to fill any link.
const ORDINARY_BYTES: u64 = 512 * MIB;
/// Suspects whose problem is also tried with other engines and sizes. More have a cause in common.
const MOST_EXAMINED: usize = 4;

pub fn wanted<'a>(diagnosis: &Diagnosis<'a>, suspects: &[Suspect<'a>]) -> Vec<Experiment> {
    // A repeat may clear a result, and so change the questions.
    let repeats = repeats(diagnosis);
    if !repeats.is_empty() {
        return repeats;
    }
    let mut asked: Vec<(&Observation, Vec<Change>)> = Vec::new();
    for (gpu, _) in diagnosis.topology.taking_part() {
        let lead = host::lead(Path::Host(gpu), diagnosis.observations, &diagnosis.views);
        let is_open = |it: &&Observation| {
            it.symptom == Symptom::RemoteNuma
                || suspects
                    .iter()
                    .flat_map(|it| &it.own)
                    .any(|own| own.source == it.source)
        };
        asked.extend(
            lead.filter(is_open)
                .map(|lead| (lead, link_or_memory(diagnosis, lead))),
        );
    }
    let leads = Vec::from_iter(suspects.iter().filter_map(|it| Some((it, worst(&it.own)?))));
    for &(suspect, lead) in &leads {
        let groups = suspect
            .own
            .iter()
            .filter(|it| it.name == lead.name && it.traffic.members.is_some());
        let plain = groups
            .flat_map(|it| ring(diagnosis, it))
            .chain(smaller(lead))
            .chain(plain_copy(lead))
            .chain(total(lead));
        asked.push((
            lead,
            plain.chain(partners(diagnosis, suspect, lead)).collect(),
        ));
    }
    // One GPU that lags a crowd may be within the crowd's wide range, and still be at fault.
    let lagging = diagnosis.main().filter(|it| {
        it.grade == Grade::Healthy
            && it.contention == Contention::Crowd
            && (it.lags() || may_hide_slow_link(diagnosis, it))
    });
    let is_blamed = |it: &Observation| {
        diagnosis
            .on(it.path())
            .any(|it| it.is_plain() && it.is_low())
    };
    asked.extend(
        lagging
            .filter(|it| !is_blamed(it))
            .map(|it| (it, Vec::from_iter(plain_copy(it)))),
    );
    // Wrong data reaches every rank of a collective, so only copies can tell where it came from.
    let is_wrong = |test: Option<&TestResult>| test.is_some_and(|it| !it.failures.is_empty());
    let wrong = diagnosis.main().filter(|it| {
        it.is_collective()
            && is_wrong(
                it.source
                    .test()
                    .and_then(|it| diagnosis.report.tests.get(it)),
            )
    });
    let wrong: BTreeMap<Path, &Observation> = wrong.map(|it| (it.path(), it)).collect();
    asked.extend(wrong.into_values().map(|it| (it, ring(diagnosis, it))));
    let examined = leads
        .iter()
        .filter(|(_, lead)| lead.symptom != Symptom::HostMemory)
        .take(MOST_EXAMINED);
    let examined = examined.filter_map(|(suspect, _)| suspect.lead());
    asked.extend(examined.map(|lead| (lead, variations(diagnosis, lead))));

    let mut known: HashSet<_> = diagnosis.report.experiments.iter().map(identity).collect();
    let experiments = (asked.into_iter()).flat_map(|(seen, changes)| {
        changes
            .into_iter()
            .filter_map(move |it| experiment(seen, it))
    });
    experiments
        .filter(|it| known.insert(identity(it)))
        .collect()
}

/// A host copy in a crowd that would be low alone, where no test has measured it alone.
fn may_hide_slow_link(diagnosis: &Diagnosis, seen: &Observation) -> bool {
    let Some(link) = seen.link.filter(|_| seen.area() == Area::Host) else {
        return false;
    };
    let alone = range(
        seen.medium(),
        Contention::OneWay,
        Engine::Ce,
        Some(link.rate),
    );
    let is_alone = |it: &Observation| it.is_plain() && it.direction() == seen.direction();
    alone.is_some_and(|it| seen.value < it.usual * link.rate)
        && !diagnosis.on(seen.path()).any(is_alone)
}

/// The same for two experiments that measure the same.
fn identity(it: &Experiment) -> (Change, Option<(String, Position, u64)>) {
    let own_cell = matches!(it.change, Change::Repeat | Change::Placement(_));
    (
        it.change.clone(),
        own_cell.then(|| (it.test.clone(), it.position, it.size)),
    )
}

fn experiment(seen: &Observation, change: Change) -> Option<Experiment> {
    Some(Experiment {
        test: seen.name.to_owned(),
        position: seen.cell.position(),
        size: seen.cell.size?,
        value: seen.cell.value,
        change,
        outcome: None,
    })
}

fn repeats(diagnosis: &Diagnosis) -> Vec<Experiment> {
    let done = diagnosis
        .report
        .experiments
        .iter()
        .filter(|it| it.change == Change::Repeat);
    let repeated: HashSet<_> = (done
        .clone()
        .map(|it| (&it.test[..], it.position, Some(it.size))))
    .collect();
    let refused: HashSet<_> = done
        .map(|it| (&it.test[..], it.position, it.value.to_bits()))
        .collect();
    let needs_repeat = |it: &&Observation| {
        let (name, position) = (it.name, it.cell.position());
        let is_doubted = it.is_low() || (!it.is_latency() && has_fallen(it.cell));
        match it.cell.concurrent {
            _ if !is_doubted || !it.in_test() || it.is_collective() => false,
            true => !refused.contains(&(name, position, it.value.to_bits())),
            false => it.is_main() && !repeated.contains(&(name, position, it.cell.size)),
        }
    };
    let mut lows = Vec::from_iter(diagnosis.observations.iter().filter(needs_repeat));
    lows.sort_by_key(|it| !it.cell.concurrent);
    (lows
        .into_iter()
        .filter_map(|it| experiment(it, Change::Repeat)))
    .collect()
}

fn change(
    pattern: Pattern,
    engine: Engine,
    multinode: bool,
    (row, column): (usize, usize),
    size: u64,
) -> Option<Change> {
    Some(Change::Test {
        name: catalog::by_pattern(pattern, engine, multinode)?
            .name
            .to_owned(),
        position: Position { row, column },
        size,
    })
}

fn host_copy(gpu: usize, direction: Direction, engine: Engine, size: u64) -> Option<Change> {
    change(
        Pattern::Host(direction, Ways::One, Crowd::Alone),
        engine,
        false,
        (0, gpu),
        size,
    )
}

const WRITE: Pattern = Pattern::Peer(Access::Write, Ways::One);

fn ordinary_size(seen: &Observation) -> u64 {
    let fills = |size: &u64| (LIMITS.copy.filling_mib * MIB..=GIB).contains(size);
    seen.cell
        .size
        .filter(fills)
        .filter(|_| !seen.is_collective())
        .unwrap_or(ORDINARY_BYTES)
}

/// The plainest view of a low result's path. An earlier one may date from before the path broke.
fn plain_copy(low: &Observation) -> Option<Change> {
    let size = ordinary_size(low);
    let is_plainest = low.is_plain() && low.engine() == Engine::Ce && Some(size) == low.cell.size;
    match low.path() {
        _ if low.is_latency() || low.is_round() => None,
        Path::Memory(gpu) if low.engine() != Engine::Sm => change(
            Pattern::LocalCopy,
            Engine::Sm,
            false,
            (0, gpu),
            low.cell.size?,
        ),
        Path::Host(gpu) if !is_plainest => host_copy(gpu, low.direction()?, Engine::Ce, size),
        Path::Pair(from, to) if !is_plainest => change(
            WRITE,
            Engine::Ce,
            low.test?.is_multinode(),
            (from, to),
            size,
        ),
        _ => None,
    }
}

/// The same test with a buffer of ordinary size, if the low result had a larger one.
fn smaller(low: &Observation) -> Option<Change> {
    let (test, position) = (
        low.test.filter(|_| low.cell.size > Some(GIB))?,
        (low.cell.row, low.cell.column),
    );
    change(
        test.pattern,
        test.engine,
        test.is_multinode(),
        position,
        ORDINARY_BYTES,
    )
}

/// Where the NVLinks are hidden, only a GPU's total tells a mesh from a slow switch.
fn total(low: &Observation) -> Option<Change> {
    let is_hidden = low.area() == Area::Peer && low.link?.certain_share < 1.0;
    let fan = Pattern::OneToAll(Access::Write);
    change(
        fan,
        Engine::Ce,
        false,
        (0, low.path().gpu()),
        ORDINARY_BYTES,
    )
    .filter(|_| is_hidden)
}
