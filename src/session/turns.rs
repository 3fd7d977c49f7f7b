//! Which steps take turns, so that the samples of each cell lie far apart in time.
//!
//! Other load on the host's memory slows copies for a tenth of a second at a time, and samples in a
//! row would all meet the same dip. It does not reach the GPUs' own memory or their NVLinks.

use super::Step;
use crate::catalog::Pattern;
use crate::report::{Command, GIB, MIB};

/// A CPU's cache can hold smaller buffers, and another load would then change what it holds.
const SMALLEST_BUFFER: u64 = 256 * MIB;

/// The buffers of all waves that take turns: a third of a second on PCIe Gen5. More would only keep
/// the results waiting.
const MOST_BYTES: u64 = 16 * GIB;

fn takes_turns(step: &Step) -> bool {
    let is_large = matches!(step.sizes[..], [SMALLEST_BUFFER..=MOST_BYTES]);
    step.waves.is_err() || (is_large && matches!(step.test.pattern, Pattern::Host(..)))
}

/// The first step, with those after it that take turns with it.
pub(super) fn series(steps: &[Step]) -> &[Step] {
    let mut bytes = 0;
    let joins = |step: &&Step| {
        bytes += step.work().map(|(_, size)| size).sum::<u64>();
        // A waived step has no reason to wait for others.
        takes_turns(step) && (1..=MOST_BYTES).contains(&bytes)
    };
    let count = steps.iter().take_while(joins).count();
    &steps[..count.max(1).min(steps.len())]
}

/// Whether a busy host may lengthen a series. A check must be quick, and a long one needs results
/// that each stand for the same time. A sweep has too many sizes.
pub(super) fn may_prolong(series: &[Step], command: Command) -> bool {
    series.iter().all(takes_turns) && !matches!(command, Command::Check | Command::Sweep)
}

/// How many waves of a series are measured at a time.
pub(super) fn waves_at_once(series: &[Step]) -> usize {
    let sizes = series.iter().flat_map(Step::work).map(|(_, size)| size);
    match sizes.min() {
        Some(size) if series.iter().all(takes_turns) => (MOST_BYTES / size) as usize,
        _ => 1,
    }
}
