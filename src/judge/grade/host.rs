//! Tells a slow host link from a host that is busy or weak, and from memory on the wrong node.
//!
//! A copy to or from the host crosses the link and the host's memory. The link is at fault only
//! when something clears the memory: a sibling that is fast at the same time, or the CPUs' own reads.

use super::views::Views;
use crate::catalog::Direction;
use crate::data::{LIMITS, Medium};
use crate::judge::observe::{Grade, Level, Observation, Symptom, worst};
use crate::report::{Change, Experiment, GIB, Gpu, MIB, Outcome, Report};
use crate::topology::{Path, Topology};

/// The node that holds most of a GPU's host buffer, if that is not the GPU's own.
pub fn remote_node(gpu: &Gpu) -> Option<u32> {
    let (own, pages) = gpu.numa_node.zip(gpu.host_pages.as_ref())?;
    let elsewhere = || pages.nodes.iter().filter(|it| it.node != own);
    let largest = elsewhere().max_by(|a, b| a.share.total_cmp(&b.share))?;
    let share: f64 = elsewhere().map(|it| it.share).sum();
    (share >= LIMITS.host.remote_share).then_some(largest.node)
}

/// The node to which an experiment really moved the host buffer, and the result from there.
pub fn moved(experiment: &Experiment) -> Option<(u32, f64)> {
    let (Change::Placement(to), Some(Outcome::Measured { cell, pages })) =
        (&experiment.change, &experiment.outcome)
    else {
        return None;
    };
    let node = to.numa_node.filter(|_| !to.small_pages)?;
    let mut nodes = pages.iter().flat_map(|pages| &pages.nodes).peekable();
    let landed = nodes.peek().is_none()
        || nodes.any(|it| it.node == node && it.share >= LIMITS.host.remote_share);
    landed.then_some((node, cell.value))
}

/// Whether a buffer on the GPU's own node cured a result. `None` until that has been tried.
pub fn cured_by_moving(report: &Report, low: &Observation) -> Option<bool> {
    let own = report.inventory.gpus.get(low.path().gpu())?.numa_node;
    let trials = report.experiments_on(low.name, low.cell).filter_map(moved);
    let least = low.expected.map_or(0.0, |it| it.doubt);
    (trials.filter(|&(node, _)| own.is_none_or(|own| own == node)))
        .map(|(_, value)| value >= least.max(low.value * LIMITS.host.numa_gain))
        .max()
}

/// The runnable threads of other programs on the GPU's host, if they are enough to make it busy.
pub fn other_threads(topology: &Topology, gpu: usize) -> Option<u32> {
    let threads = topology
        .report
        .inventory
        .host_of(gpu)?
        .other_runnable_threads?;
    let ranks = topology
        .on_host_of(gpu)
        .filter(|(_, it)| it.gpu.rank.is_some());
    let others = threads.saturating_sub(ranks.count().saturating_sub(1) as u32);
    (others >= LIMITS.host.busy_threads).then_some(others)
}

/// The rate at which the CPUs read the memory that a GPU uses, if that was measured.
pub fn cpu_read_rate(topology: &Topology, gpu: usize) -> Option<f64> {
    let mut experiments = topology.report.experiments.iter().rev();
    experiments.find_map(|it| match it.change {
        Change::HostMemory { gpu: near }
            if topology.host_memory(near) == topology.host_memory(gpu) =>
        {
            Some(it.cell()?.value)
        }
        _ => None,
    })
}

/// Whether something besides the copies shows that the host's memory limits them.
pub fn is_memory_slow(topology: &Topology, low: &Observation) -> bool {
    let gpu = low.path().gpu();
    let least = low.link.map(|link| link.rate * LIMITS.host.cpu_read);
    other_threads(topology, gpu).is_some()
        || cpu_read_rate(topology, gpu).is_some_and(|it| Some(it) < least)
}

/// The low plain copy that stands for a host link.
pub fn lead<'a, 'b>(
    path: Path,
    all: &'b [Observation<'a>],
    views: &Views,
) -> Option<&'b Observation<'a>> {
    let is_open = |it: &&Observation| {
        let unexplained = matches!(
            it.symptom,
            Symptom::Slow | Symptom::HostMemory | Symptom::RemoteNuma
        );
        it.is_low() && it.is_plain() && it.counts && unexplained
    };
    let open = views.on(path, all).filter(is_open);
    let ordinary = LIMITS.copy.filling_mib * MIB..=GIB;
    let is_plainest = |it: &&Observation| {
        it.is_by_main_engine() && it.cell.size.is_none_or(|it| ordinary.contains(&it))
    };
    worst(&Vec::from_iter(open.clone().filter(is_plainest))).or(worst(&Vec::from_iter(open)))
}

pub(super) fn grade(observations: &mut [Observation], views: &Views, topology: &Topology) {
    let cause = |(gpu, _)| Some((gpu, cause(gpu, observations, views, topology)?));
    for (gpu, (symptom, excuse)) in Vec::from_iter(topology.taking_part().filter_map(cause)) {
        let on_path = |it: &&mut Observation| it.path() == Path::Host(gpu) && it.is_low();
        for seen in observations.iter_mut().filter(on_path) {
            if symptom != Symptom::Slow {
                (seen.symptom, seen.excuse) = (symptom, excuse);
            }
            seen.cap(Level::Doubtful);
        }
    }
}

/// `None` if the link is to blame, or nothing is. `Slow` if it cannot be told from the memory.
fn cause(
    gpu: usize,
    all: &[Observation],
    views: &Views,
    topology: &Topology,
) -> Option<(Symptom, Option<usize>)> {
    let low = lead(Path::Host(gpu), all, views)?;
    let is_better = |it: &Observation| {
        let least = it.value * LIMITS.comparable.clearly_below;
        matches!(it.grade, Grade::Healthy | Grade::Unknown) && low.value < least
    };
    let is_declared = low.expected.is_some_and(|it| it.declared);
    let read_rate = cpu_read_rate(topology, gpu);
    if low.share().is_some_and(|it| it < LIMITS.host.least_share) {
        // The memory alone can hold C2C this low. Slow reads do not prove that, since a job may
        // have few CPUs.
        let is_cleared = low.medium() != Medium::C2c
            || read_rate.map_or(is_declared, |it| it >= low.value * LIMITS.host.cpu_lead)
            || control(low, false, all, views, topology).is_some_and(is_better);
        return (!is_cleared).then_some((Symptom::Slow, None));
    }
    let is_remote = remote_node(topology.gpus.get(gpu)?.gpu).is_some();
    if cured_by_moving(topology.report, low).unwrap_or(is_remote) {
        return Some((Symptom::RemoteNuma, None));
    }
    let cached = views.indices(low.path()).iter().copied().rfind(|&index| {
        let it = &all[index];
        let is_cached = it.cell.size == Some(LIMITS.host.cached_copy_mib * MIB);
        is_cached && it.is_plain() && it.direction() == Some(Direction::ToHost)
    });
    let proof = cached.filter(|&index| {
        let usual = all[index].range.map(|range| range.usual);
        is_better(&all[index]) && all[index].share() >= usual
    });
    let mut same_way = views
        .on(low.path(), all)
        .filter(|it| it.direction() == low.direction());
    let by_other_engine = same_way.any(|it| {
        let is_later = it.counts && it.source > low.source;
        let is_far_ahead = is_better(it) && low.value < it.value * LIMITS.host.other_engine;
        is_later && it.engine() != low.engine() && is_far_ahead
    });
    let is_cleared = by_other_engine
        || control(low, proof.is_some(), all, views, topology).is_some_and(is_better);
    match proof {
        _ if !is_declared && may_be_far_socket(low, all, views, topology) => {
            Some((Symptom::Slow, None))
        }
        _ if is_cleared => None,
        Some(_) if may_be_one_sided(low, all, views) => Some((Symptom::Slow, None)),
        Some(_) => Some((Symptom::HostMemory, proof)),
        None if is_declared && other_threads(topology, gpu).is_none() => None,
        None if read_rate.is_some() && !is_memory_slow(topology, low) => None,
        None => Some((Symptom::Slow, None)),
    }
}

/// The cached copy proves only the way to the host. Slow memory would slow that way as well.
fn may_be_one_sided(low: &Observation, all: &[Observation], views: &Views) -> bool {
    low.direction() == Some(Direction::ToDevice)
        && rate_to_host(low.path(), all, views)
            .is_none_or(|rate| low.value < rate * LIMITS.host.one_sided)
}

/// The best plain copy to the host that was too large for the CPU's cache.
pub fn rate_to_host(path: Path, all: &[Observation], views: &Views) -> Option<f64> {
    let to_host = (views.on(path, all))
        .filter(|it| it.is_plain() && it.fills_link() && it.direction() == Some(Direction::ToHost));
    to_host.map(|it| it.value).max_by(f64::total_cmp)
}

/// Where the nodes are hidden, the GPUs of one socket may all get the other's memory.
fn may_be_far_socket(
    low: &Observation,
    all: &[Observation],
    views: &Views,
    topology: &Topology,
) -> bool {
    let gpu = low.path().gpu();
    let gpus = Vec::from_iter(topology.on_host_of(gpu).map(|it| it.0));
    let (first, second) = gpus.split_at(gpus.len() / 2);
    let sound = sound_siblings(gpu, all, views, topology);
    let is_half = gpus.len() >= LIMITS.product.whole_board
        && low.share() >= Some(LIMITS.host.other_socket)
        && [first, second].contains(&&sound[..]);
    // The command put all buffers on one node, and a log does not show on which.
    let is_unplaced = topology.report.is_log()
        && topology.report.settings.disable_affinity
        && 2 * sound.len() <= gpus.len();
    topology
        .gpus
        .get(gpu)
        .is_some_and(|it| it.gpu.numa_node.is_none())
        && (is_half || is_unplaced)
}

/// The GPUs that share a GPU's host memory, and have no low plain copy in a test.
pub fn sound_siblings(
    gpu: usize,
    all: &[Observation],
    views: &Views,
    topology: &Topology,
) -> Vec<usize> {
    let is_sound = |&other: &usize| {
        let is_bad = |it: &Observation| {
            it.grade == Grade::Busy || (it.is_low() && it.is_plain() && it.in_test())
        };
        other != gpu
            && topology.host_memory(other) == topology.host_memory(gpu)
            && !views.on(Path::Host(other), all).any(is_bad)
    };
    (topology.on_host_of(gpu).map(|(other, _)| other))
        .filter(is_sound)
        .collect()
}

/// The latest result of the same test on a sibling that shares the host's memory.
fn control<'a, 'b>(
    low: &Observation,
    is_link_sound: bool,
    all: &'b [Observation<'a>],
    views: &Views,
    topology: &Topology,
) -> Option<&'b Observation<'a>> {
    let gpu = low.path().gpu();
    let siblings = sound_siblings(gpu, all, views, topology);
    // Where the nodes are hidden, up to half of the GPUs may be on another socket.
    let may_be_elsewhere = topology.gpus.get(gpu)?.gpu.numa_node.is_none()
        && 2 * siblings.len() <= topology.on_host_of(gpu).count();
    let results = siblings
        .iter()
        .flat_map(|&it| views.on(Path::Host(it), all));
    let alike = results.filter(|it| (it.name, it.cell.size) == (low.name, low.cell.size));
    (alike.max_by_key(|it| it.source)).filter(|_| !(is_link_sound && may_be_elsewhere))
}
