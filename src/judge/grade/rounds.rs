//! Results that change in time: the rounds of a long check, and cells that an experiment measured again.

use super::views::Views;
use crate::data::LIMITS;
use crate::judge::observe::{Grade, Level, Observation, Symptom};
use crate::report::Cell;
use crate::report::words::group;
use crate::stats::median;

/// The medians of the first and the last third of a series.
pub fn start_and_end(values: &[f64]) -> Option<(f64, f64)> {
    let third = values.len().div_ceil(3);
    median(values.get(..third)?).zip(median(values.get(values.len() - third..)?))
}

/// Whether the last samples are all far below the result, which then tells only of an earlier time.
pub fn has_fallen(cell: &Cell) -> bool {
    let last = cell
        .samples
        .rchunks_exact(LIMITS.repeat.fallen_samples)
        .next();
    last.is_some_and(|last| last.iter().all(|&it| it < cell.value * LIMITS.sweep.fall))
}

pub(super) fn grade(observations: &mut [Observation], views: &Views) {
    let rounds = observations.iter().enumerate();
    let rounds = rounds.filter(|(_, it)| it.is_round() && it.grade != Grade::Busy);
    for series in group(rounds.map(|(index, it)| ((it.name, it.path()), index))).into_values() {
        let drift = drift(&series, observations, views);
        for &index in &series {
            let seen = &mut observations[index];
            seen.counts = seen.symptom == Symptom::Unconfirmed;
        }
        if let Some((lowest, level)) = drift {
            let seen = &mut observations[lowest];
            if let Some(level) = level {
                (seen.grade, seen.symptom) = (Grade::Low(level), Symptom::Drift);
            }
            seen.counts |= level.is_some() || !seen.is_low();
        }
    }
    let again = observations
        .iter()
        .filter(|it| !it.in_test() && it.is_judged());
    let again = Vec::from_iter(again.map(|it| ((it.name, it.cell.size, it.path()), it.is_low())));
    for (key, is_low) in again {
        for &index in views.indices(key.2) {
            let seen = &mut observations[index];
            if seen.in_test() && (seen.name, seen.cell.size, seen.path()) == key {
                match (seen.is_low(), is_low) {
                    (true, false) => {
                        (seen.grade, seen.symptom) = (Grade::Low(Level::Unusual), Symptom::Drift);
                    }
                    (false, true) => seen.counts = false,
                    _ => {}
                }
            }
        }
    }
}

/// The lowest round, which speaks for the series, and how grave its drift is.
fn drift(
    series: &[usize],
    observations: &[Observation],
    views: &Views,
) -> Option<(usize, Option<Level>)> {
    let rounds = || series.iter().map(|&index| &observations[index]);
    let by_value = |a: &usize, b: &usize| observations[*a].value.total_cmp(&observations[*b].value);
    let lowest = series.iter().copied().min_by(by_value)?;
    let seen = &observations[lowest];
    let (start, end) = start_and_end(&Vec::from_iter(rounds().map(|it| it.value)))?;
    // A round that was measured again alone is faster for that reason only.
    let comparable = series.len() > LIMITS.drift.lasting_rounds
        && rounds().all(|it| it.cell.concurrent == seen.cell.concurrent);
    let dipped = rounds().any(|it| it.is_low() && it.symptom != Symptom::Unconfirmed);
    let first = (views.on(seen.path(), observations))
        .find(|it| (it.name, it.path()) == (seen.name, seen.path()));
    // A path that was low from the start, and got no worse, has its finding already.
    let is_steady = first.is_some_and(|it| it.is_low() && end >= it.value * LIMITS.drift.share);
    let drifted = !is_steady && (dipped || (comparable && end < start * LIMITS.drift.share));
    let last = rounds().rev().take(LIMITS.drift.lasting_rounds);
    let lasting = last.map(Observation::level).min().flatten();
    Some((lowest, drifted.then_some(lasting.unwrap_or(Level::Unusual))))
}
