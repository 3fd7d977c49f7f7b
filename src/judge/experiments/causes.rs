//! Variations of a low copy, which show its cause.

use crate::catalog::{Access, Crowd, Direction, Engine, Pattern, Ways};
use crate::data::LIMITS;
use crate::judge::diagnosis::Diagnosis;
use crate::judge::grade::host;
use crate::judge::observe::{Observation, Symptom};
use crate::report::{Change, GIB, MIB, Placement};
use crate::topology::{Area, Path};

use super::{ORDINARY_BYTES, change, host_copy, plain_copy, smaller};

/// Other NUMA nodes to try, where the GPU's own is unknown.
const MOST_NODES: usize = 4;

/// Tells a host link from the memory behind it. The low copy goes last, in case other load has ended.
pub(super) fn link_or_memory(diagnosis: &Diagnosis, low: &Observation) -> Vec<Change> {
    let (topology, gpu) = (diagnosis.topology, low.path().gpu());
    let (Some(direction), Some(size)) = (low.direction(), low.cell.size) else {
        return Vec::new();
    };
    let mut changes = placements(diagnosis, low).0;
    if low.symptom == Symptom::RemoteNuma {
        return changes;
    }
    if let Some(plain) = plain_copy(low) {
        return smaller(low).into_iter().chain([plain]).collect();
    }
    let control = host::sound_siblings(gpu, diagnosis.observations, &diagnosis.views, topology)
        .first()
        .copied();
    changes.extend(control.and_then(|sibling| host_copy(sibling, direction, Engine::Ce, size)));
    if control.is_none_or(|sibling| {
        diagnosis
            .on(Path::Host(sibling))
            .any(|it| it.is_plain() && it.is_low())
    }) {
        let mut sharing = topology.on_host_of(gpu).map(|it| it.0);
        let first = sharing.find(|&it| topology.host_memory(it) == topology.host_memory(gpu));
        changes.extend(first.map(|gpu| Change::HostMemory { gpu }));
    }
    changes.extend(host_copy(
        gpu,
        Direction::ToHost,
        Engine::Ce,
        LIMITS.host.cached_copy_mib * MIB,
    ));
    if host::rate_to_host(low.path(), diagnosis.observations, &diagnosis.views).is_none() {
        changes.extend(host_copy(gpu, Direction::ToHost, Engine::Ce, size));
    }
    changes.extend(
        low.test
            .and_then(|it| change(it.pattern, it.engine, false, (0, gpu), size)),
    );
    changes
}

/// The same path by the other engine, in the other direction and at another size. Whatever a test
/// has already measured is left out.
pub(super) fn variations(diagnosis: &Diagnosis, low: &Observation) -> Vec<Change> {
    // A variation that is low too is not varied in turn.
    let (Some(test), Some(pattern), Some(size), true) =
        (low.test, low.pattern(), low.cell.size, low.is_main())
    else {
        return Vec::new();
    };
    let engine = test.engine;
    let other_engine = (
        pattern,
        if engine == Engine::Ce {
            Engine::Sm
        } else {
            Engine::Ce
        },
        size,
    );
    let is_ordinary = (LIMITS.copy.ordinary_mib * MIB..=GIB).contains(&size);
    let other_size = (
        pattern,
        engine,
        if is_ordinary { 2 * GIB } else { ORDINARY_BYTES },
    );
    let like = |pattern| (pattern, engine, size);
    let mut variants = match pattern {
        Pattern::Host(direction, ways, Crowd::All | Crowd::Batch) => {
            vec![like(Pattern::Host(direction, ways, Crowd::Alone))]
        }
        Pattern::Host(direction, Ways::Both, crowd) => vec![
            like(Pattern::Host(direction, Ways::One, crowd)),
            other_engine,
        ],
        Pattern::Host(direction, ways, crowd) => {
            let back = match direction {
                Direction::ToDevice => Direction::ToHost,
                Direction::ToHost => Direction::ToDevice,
            };
            vec![
                other_engine,
                like(Pattern::Host(back, ways, crowd)),
                other_size,
            ]
        }
        Pattern::Peer(access, Ways::Both) => {
            vec![like(Pattern::Peer(access, Ways::One)), other_engine]
        }
        Pattern::Peer(access, ways) => {
            let other = if access == Access::Read {
                Access::Write
            } else {
                Access::Read
            };
            vec![other_engine, like(Pattern::Peer(other, ways)), other_size]
        }
        Pattern::LocalCopy | Pattern::Local(_) => vec![
            (Pattern::LocalCopy, Engine::Ce, size),
            (Pattern::Local(Access::Read), Engine::Sm, size),
            (Pattern::Local(Access::Write), Engine::Sm, size),
            other_size,
        ],
        _ => Vec::new(),
    };
    // A buffer of ordinary size is the quickest to try, and the likeliest to differ.
    variants.sort_by_key(|&(.., size)| size > GIB);
    variants.retain(|&(pattern, engine, size)| {
        let is_it = |it: &Observation| {
            (it.pattern(), it.engine(), it.cell.size) == (Some(pattern), engine, Some(size))
        };
        !diagnosis.on(low.path()).any(|it| it.in_test() && is_it(it))
    });
    let position = (low.cell.row, low.cell.column);
    let variants = (variants.into_iter()).filter_map(|(pattern, engine, size)| {
        change(pattern, engine, test.is_multinode(), position, size)
    });
    variants.chain(placements(diagnosis, low).1).collect()
}

/// Other places for the host buffer: those that may well be the cure, and the long shots.
fn placements(diagnosis: &Diagnosis, low: &Observation) -> (Vec<Change>, Vec<Change>) {
    let (inventory, index) = (&diagnosis.report.inventory, low.path().gpu());
    let (Area::Host, Some(gpu), Some(host)) = (
        low.area(),
        inventory.gpus.get(index),
        inventory.host_of(index),
    ) else {
        return Default::default();
    };
    let (pages, most) = (
        gpu.host_pages.clone().unwrap_or_default(),
        1.0 - LIMITS.host.remote_share,
    );
    let holds_it = |node: &u32| {
        pages
            .nodes
            .iter()
            .any(|it| it.node == *node && it.share > most)
    };
    let place = |numa_node, small_pages| {
        Change::Placement(Placement {
            numa_node,
            small_pages,
        })
    };
    let others =
        (host.numa_nodes.iter()).filter(|node| host.numa_nodes.len() > 1 && !holds_it(node));
    let mut others = others.map(|&node| place(Some(node), false));
    let mut last =
        Vec::from_iter((pages.huge_share > Some(most)).then(|| place(gpu.numa_node, true)));
    let first = match gpu.numa_node {
        None => others.take(MOST_NODES).collect(),
        Some(own) if !holds_it(&own) => vec![place(Some(own), false)],
        Some(_) => {
            last.extend(others.next());
            Vec::new()
        }
    };
    (first, last)
}
