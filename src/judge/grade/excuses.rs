//! Low results on a path that another result shows to be sound.

use std::collections::HashMap;

use super::sizes::sure_share;
use super::views::Views;
use crate::data::{Contention, LIMITS};
use crate::judge::observe::{Grade, Level, Observation, Symptom};
use crate::topology::Area;

pub(super) fn grade(observations: &mut [Observation], views: &Views) {
    let is_open = |it: &Observation| it.is_low() && it.symptom == Symptom::Slow;
    let lows = Vec::from_iter((0..observations.len()).filter(|&it| is_open(&observations[it])));
    let excuses = lows
        .iter()
        .map(|&low| excuse(&observations[low], observations, views));
    let excuses = Vec::from_iter(excuses);
    // Where comparable links are low alike, the experiments on one speak for all.
    let shared = lows
        .iter()
        .zip(&excuses)
        .map(|(&low, excuse)| (&observations[low], excuse));
    let shared: HashMap<usize, (Symptom, usize)> = shared
        .filter(|(low, _)| !low.stands_out)
        .filter_map(|(low, &excuse)| Some((low.class, excuse?)))
        .collect();
    for (low, own) in lows.into_iter().zip(excuses) {
        let seen = &mut observations[low];
        let excuse = own.or(shared
            .get(&seen.class)
            .copied()
            .filter(|_| !seen.stands_out));
        if let Some((symptom, sound)) = excuse {
            (seen.symptom, seen.excuse) = (symptom, Some(sound));
            seen.cap(Level::Unusual);
        } else if seen.is_latency() {
            seen.symptom = Symptom::Latency;
        } else if is_fickle(seen) && seen.level() == Some(Level::Unusual) {
            seen.symptom = Symptom::Bidirectional;
        }
    }
}

/// With traffic in both directions, a healthy host may give one GPU half of what it gives the next.
fn is_fickle(seen: &Observation) -> bool {
    seen.area() == Area::Host && seen.contention == Contention::Bidirectional
}

/// The symptom of a low result whose path is sound, and the result that shows it sound.
fn excuse(low: &Observation, all: &[Observation], views: &Views) -> Option<(Symptom, usize)> {
    let is_declared = low.expected.is_some_and(|it| it.declared);
    let others = views
        .indices(low.path())
        .iter()
        .map(|&index| (index, &all[index]));
    let others = others.filter(|(_, it)| it.counts || !it.in_test());
    let broke = (views.on(low.path(), all)).any(|it| it.is_main() && !it.counts);
    if low.is_latency() || is_declared || broke || (low.stands_out && !is_fickle(low)) {
        return None;
    }
    let fills = |it: &Observation| it.in_test() || it.fills_link();
    let sound = others
        .clone()
        .filter(|(_, it)| matches!(it.grade, Grade::Healthy | Grade::Unknown) && fills(it));
    let curve = sound
        .clone()
        .filter(|(_, it)| (it.name, it.path()) == (low.name, low.path()));
    let fall = LIMITS.sweep.fall * sure_share(curve.clone().map(|(_, it)| it.cell));
    let smaller = curve.filter(|(_, it)| {
        it.cell.size.is_some() && it.cell.size < low.cell.size && low.value < it.value * fall
    });
    if let Some((before, _)) = smaller.max_by_key(|(_, it)| it.cell.size) {
        return Some((Symptom::LargeBuffers, before));
    } else if low.share().is_some_and(|it| it < LIMITS.host.least_share) {
        return None;
    }
    let healthy = sound.filter(|(_, it)| it.grade == Grade::Healthy && it.is_plain());
    let same_way = |it: &Observation| (it.direction(), it.path()) == (low.direction(), low.path());
    if is_fickle(low) {
        let mut alone = others.filter(|(_, it)| it.is_plain() && same_way(it));
        let fails_alone = alone.any(|(_, it)| it.engine() == low.engine() && it.is_faulty());
        let alone = healthy.filter(|(_, it)| same_way(it) && !fails_alone);
        let (alone, _) = alone.min_by_key(|(_, it)| it.engine() != low.engine())?;
        return Some((Symptom::Bidirectional, alone));
    }
    let is_mild = low.level() == Some(Level::Unusual);
    if !low.is_plain() || (low.is_by_main_engine() && !is_mild) {
        return None;
    }
    let better = healthy.filter(|(_, it)| {
        let least = it.share().map(|it| it * LIMITS.comparable.clearly_below);
        it.name != low.name && low.share().is_some() && low.share() < least
    });
    let by_engine = |it: &Observation| {
        it.pattern() == low.pattern() && it.engine() != low.engine() && same_way(it)
    };
    let better = better.filter(|(_, it)| by_engine(it) || (is_mild && low.area() != Area::Memory));
    let (sound, _) = better.min_by_key(|(_, it)| !by_engine(it))?;
    Some((Symptom::Asymmetry, sound))
}
