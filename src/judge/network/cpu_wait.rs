//! A thread of NCCL hands each piece of data to the NIC, so a lack of CPU time slows any transport.

use std::collections::{BTreeMap, BTreeSet};

use super::grade::{Graded, Outcome};
use super::search::Search;
use crate::data::LIMITS;
use crate::judge::diagnosis::{Diagnosis, Subject};
use crate::judge::locate::Culprit;
use crate::report::words::{extent, group, percent};
use crate::report::{Code, Confidence, Severity};
use crate::stats::median;

/// Each end of the pairs, with the share of the time for which it waited for a CPU.
fn waits<'a>(pairs: impl Iterator<Item = &'a Graded<'a>>) -> impl Iterator<Item = (usize, f64)> {
    pairs.flat_map(|it| (it.ends.into_iter()).zip(it.pair.cpu_wait.into_iter().flatten()))
}

/// The wait of the pairs that passed. A job with one CPU for each rank makes all of them wait.
pub(super) fn harmless(search: &Search) -> f64 {
    let passed = waits(search.pairs.iter().filter(|it| !it.is_low()));
    median(&Vec::from_iter(passed.map(|it| it.1))).unwrap_or(0.0)
}

/// Endpoints that lost enough CPU time to explain their slow pairs, each with its wait.
pub(super) struct ShortOfCpu(BTreeMap<usize, f64>);

impl ShortOfCpu {
    /// `None` unless they are in at least half of the pairs, which reached `share` of their due.
    pub fn among<'a>(
        suspects: &BTreeSet<usize>,
        pairs: impl Iterator<Item = &'a Graded<'a>> + Clone,
        share: f64,
        harmless: f64,
    ) -> Option<Self> {
        let least = harmless + (1.0 - harmless) * (1.0 - share) * LIMITS.network.cpu_loss;
        let by_end = group(waits(pairs.clone()).filter(|it| suspects.contains(&it.0)));
        let typical = (by_end.into_iter()).filter_map(|(end, waits)| Some((end, median(&waits)?)));
        let short = BTreeMap::from_iter(typical.filter(|it| it.1 >= least));
        let is_explained = |it: &&Graded| it.ends.iter().any(|end| short.contains_key(end));
        let explained = pairs.clone().filter(is_explained).count();
        (explained > 0 && 2 * explained >= pairs.count()).then_some(Self(short))
    }

    pub fn of(search: &Search, culprit: &Culprit, harmless: f64) -> Option<Self> {
        let own = culprit.own.iter().map(|&it| &search.pairs[it]);
        let slow = own.filter(|it| it.outcome == Outcome::Slow);
        // The worse pairs may be slow because of their other ends.
        let share = slow.clone().map(|it| it.rate / it.mark).reduce(f64::max)?;
        Self::among(&search.ends_of(culprit), slow, share, harmless)
    }
}

/// `rates` says what their pairs reached.
pub(super) fn report(
    diagnosis: &mut Diagnosis,
    search: &Search,
    found: impl IntoIterator<Item = ShortOfCpu>,
    rates: &str,
) -> Option<()> {
    let waits = BTreeMap::from_iter(found.into_iter().flat_map(|it| it.0));
    let wait = extent(waits.values().copied(), percent)?;
    let hosts = BTreeSet::from_iter(waits.keys().map(|&end| search.host(end)));
    let gpus = Vec::from_iter(waits.keys().map(|&end| search.endpoint(end).gpu));
    diagnosis.add(
        (Code::CpuWait, Severity::Warning, Confidence::Suspected),
        Subject::about(&gpus),
        format!(
            "{}: NCCL waited for a CPU {wait} of the time, so the NICs could not be judged.",
            diagnosis.hosts_in_words(&hosts)
        ),
        vec![format!("The pairs reached {rates}.")],
        "Stop other work there, or give each rank two CPUs or more. Then run the check again.",
    );
    Some(())
}
