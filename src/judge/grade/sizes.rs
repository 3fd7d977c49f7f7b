//! The curve of a sweep: where it bends, and what that says of each result on it.

use std::collections::BTreeMap;

use crate::catalog::{self, Pattern};
use crate::data::{Contention, LIMITS};
use crate::judge::observe::{Grade, Level, Observation};
use crate::report::words::group;
use crate::report::{Cell, KIB, Knee, KneeKind, Point, Position, TestResult, Unit};
use crate::stats::median;
use crate::topology::{Area, Topology};

pub fn knees(result: &TestResult, topology: &Topology) -> Vec<Knee> {
    let Some(test) = catalog::by_name(&result.name) else {
        return Vec::new();
    };
    let sizes = || result.cells.iter().map(|cell| cell.size);
    if sizes().min() == sizes().max() {
        return Vec::new();
    }
    let mut curves: BTreeMap<Position, BTreeMap<u64, &Cell>> = BTreeMap::new();
    for cell in result.cells.iter().filter(|cell| cell.value > 0.0) {
        if let Some(size) = cell.size {
            let curve = curves.entry(cell.position()).or_default();
            curve.insert(size, cell);
        }
    }
    let latency = result.unit == Unit::Nanoseconds;
    let cached = matches!(
        test.pattern,
        Pattern::LocalCopy | Pattern::Local(_) | Pattern::LocalLatency
    );
    let mut knees = Vec::new();
    for (position, curve) in curves {
        let cells: Vec<&Cell> = curve.into_values().collect();
        let sure = sure_share(cells.iter().copied());
        let l2 = topology
            .gpus
            .get(position.column)
            .and_then(|it| it.l2_bytes());
        let in_l2 = |point: Point| {
            cached && l2.is_some_and(|l2| point.size as f64 <= LIMITS.cache.certain * l2)
        };
        let name = |(before, after): (Point, Point)| match latency {
            true if cached && before.size <= LIMITS.cache.largest_l1_kib * KIB => {
                (KneeKind::L1, (before, after))
            }
            _ if in_l2(before) => (KneeKind::L2, (before, after)),
            true => (KneeKind::Rise, (before, after)),
            false => (KneeKind::Fall, (before, after)),
        };
        let plateau = plateau(&cells, sure).filter(|_| !latency);
        let bends = (plateau.map(|ends| (KneeKind::Plateau, ends)).into_iter())
            .chain(steps(&cells, sure, latency).into_iter().map(name));
        for (kind, (before, after)) in bends {
            match knees.last_mut() {
                // A cache gives way over several sizes.
                Some(Knee {
                    position: at,
                    kind: last,
                    after: end,
                    ..
                }) if (*at, *last) == (position, kind) && *end == before => *end = after,
                _ => knees.push(Knee {
                    position,
                    kind,
                    before,
                    after,
                }),
            }
        }
    }
    knees
}

fn point(cell: &Cell) -> Point {
    Point {
        size: cell.size.unwrap_or(0),
        value: cell.value,
    }
}

fn plateau(cells: &[&Cell], sure: f64) -> Option<(Point, Point)> {
    let best = cells.iter().map(|cell| cell.value).reduce(f64::max)?;
    let first = cells
        .iter()
        .position(|it| it.value >= best * sure * LIMITS.sweep.plateau)?;
    // A curve that is still rising at its end has shown no plateau.
    match cells.get(first.checked_sub(1)?..)? {
        [before, first, _, ..] => Some((point(before), point(first))),
        _ => None,
    }
}

/// The share of a curve's results that is no luck, going by the usual scatter of their samples.
/// Steps are measured from there, since the best of many noisy sizes is always a lucky one.
pub(super) fn sure_share<'a>(curve: impl IntoIterator<Item = &'a Cell>) -> f64 {
    let spreads: Vec<f64> = curve.into_iter().filter_map(|it| it.spread).collect();
    (1.0 - LIMITS.sweep.spreads * median(&spreads).unwrap_or(0.0))
        .clamp(LIMITS.sweep.least_sure, 1.0)
}

/// For each merit, the best from there to the end.
fn best_onwards(merits: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut merits: Vec<f64> = merits.collect();
    let mut best: f64 = 0.0;
    for merit in merits.iter_mut().rev() {
        best = best.max(*merit);
        *merit = best;
    }
    merits
}

/// The neighbours between which the curve gets worse, and stays so.
fn steps(cells: &[&Cell], sure: f64, latency: bool) -> Vec<(Point, Point)> {
    let (merit, step): (fn(&&Cell) -> f64, _) = match latency {
        true => (|cell| cell.value.recip(), LIMITS.sweep.latency_step),
        false => (|cell| cell.value, LIMITS.sweep.fall),
    };
    let later = cells.iter().zip(best_onwards(cells.iter().map(merit)));
    let mut level: f64 = 0.0;
    let mut steps = Vec::new();
    for (before, (after, rest)) in cells.iter().zip(later.skip(1)) {
        level = level.max(merit(before) * sure);
        if rest < level * step {
            steps.push((point(before), point(after)));
            level = 0.0;
        }
    }
    steps
}

/// In a sweep, a result on the way up is no fault, and one that has fallen for good is low.
pub(super) fn grade(observations: &mut [Observation]) {
    let sizes = || observations.iter().map(|seen| seen.cell.size);
    if sizes().min() == sizes().max() {
        return;
    }
    let on_curve = |it: &&mut Observation| {
        let steady = !it.is_latency() && it.contention != Contention::Crowd && !it.is_round();
        // The cached copy that proves a host link says nothing about larger ones.
        let is_cached = !it.in_test() && !it.fills_link();
        it.is_judged() && steady && it.cell.size.is_some() && !is_cached
    };
    let keyed = (observations.iter_mut().filter(on_curve)).map(|it| {
        let sweep = it.is_collective().then_some(it.source.test());
        ((it.name, sweep, it.path()), it)
    });
    for mut curve in group(keyed).into_values() {
        curve.sort_by_key(|seen| seen.cell.size);
        let healthy = curve.iter().rfind(|it| it.grade == Grade::Healthy);
        let largest_healthy = healthy.and_then(|it| it.cell.size);
        let is_follow_up = healthy.is_some_and(|it| !it.in_test());
        let sure = sure_share(curve.iter().map(|seen| seen.cell));
        let rests = best_onwards(curve.iter().map(|seen| seen.value));
        let mut level: f64 = 0.0;
        for (seen, rest) in curve.into_iter().zip(rests) {
            if seen.cell.size < largest_healthy && !seen.stands_out && seen.is_low() {
                match is_follow_up && seen.cell.size >= Some(LIMITS.copy.ordinary_mib << 20) {
                    // It shows the path to be sound, but not that the buffer was too small.
                    true => seen.cap(Level::Unusual),
                    false => seen.grade = Grade::Small,
                }
            }
            // NCCL changes its algorithm with the size, so its curves have steps of their own.
            if rest < level * LIMITS.sweep.fall && !seen.is_low() && !seen.is_collective() {
                seen.grade = Grade::Low(Level::Unusual);
            }
            let is_cached = seen.area() == Area::Memory
                && seen.share().is_none_or(|it| it > LIMITS.cache.partly);
            if !is_cached {
                level = level.max(seen.value * sure);
            }
        }
    }
}
