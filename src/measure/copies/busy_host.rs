//! More samples for one-way copies while other load on the host's memory moves their rates.
//!
//! That load drifts over a second or so. A few samples may agree by chance, so the copies that take
//! turns decide together, and all go on together.

use super::run::CopyRun;
use crate::stats;

/// Sampling goes on until the results are known to this fraction, on average.
const PRECISION: f64 = 0.004;

/// The most seconds of samples for each wave, on average. nvbandwidth takes about as many.
const WAVE_TIME_CAP: f64 = 0.5;

/// The same for all waves together. Samples that span this long have met most of the drift.
const TIME_CAP: f64 = 3.0;

/// Asks each one-way copy for one more sample, if they need it and there is time.
pub(super) fn ask_for_more(waves: &mut [Vec<CopyRun>]) -> bool {
    let mut errors = Vec::new();
    let mut wave_seconds = Vec::new();
    for wave in &*waves {
        let samplers = wave.iter().filter_map(|run| run.open_ended_sampler());
        errors.extend(samplers.clone().filter_map(|it| it.standard_error()));
        wave_seconds.extend(samplers.map(|it| it.seconds()).reduce(f64::max));
    }
    let time_cap = TIME_CAP.min(WAVE_TIME_CAP * wave_seconds.len() as f64);
    let goes_on = stats::mean(&errors).is_some_and(|error| error > PRECISION)
        && wave_seconds.iter().sum::<f64>() < time_cap;
    if goes_on {
        waves.iter_mut().flatten().for_each(CopyRun::prolong);
    }
    goes_on
}
