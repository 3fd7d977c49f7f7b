//! A thread of NCCL hands each piece of data to the NIC, so a lack of CPU time slows any transport.

use std::collections::BTreeSet;

use super::grade::{Graded, Outcome};
use super::search::Search;
use crate::data::LIMITS;
use crate::judge::diagnosis::{Diagnosis, Subject};
use crate::report::words::{extent, percent, rounded};
use crate::report::{Code, Confidence, Severity};

/// The ends that waited long enough to be named, each with its wait and the pair's rate.
fn waiting_ends(pair: &Graded) -> Vec<(usize, f64, f64)> {
    let waits = pair
        .ends
        .into_iter()
        .zip(pair.pair.cpu_wait.into_iter().flatten());
    let long = waits.filter(|it| Some(it.1 / LIMITS.network.like_wait) >= pair.longest_wait());
    long.map(|(end, wait)| (end, wait, pair.rate)).collect()
}

/// Names the endpoints whose pairs say too little about their NICs.
pub(super) fn report(diagnosis: &mut Diagnosis, search: &Search) -> Option<()> {
    let uncleared = search.uncleared();
    let short = (search.pairs.iter()).filter(|it| it.outcome == Outcome::ShortOfCpu);
    let open = short
        .flat_map(waiting_ends)
        .filter(|it| uncleared.contains(&it.0));
    let all_short = search.classes.iter().filter(|it| it.is_short_of_cpu);
    let typical = all_short.flat_map(|it| search.typical_pairs(it));
    let found = Vec::from_iter(open.chain(typical.flat_map(waiting_ends)));
    let wait = extent(found.iter().map(|it| it.1), percent)?;
    let rates = extent(found.iter().map(|it| it.2), rounded)?;
    let ends = BTreeSet::from_iter(found.iter().map(|it| it.0));
    let hosts = BTreeSet::from_iter(ends.iter().map(|&end| search.host(end)));
    let gpus = Vec::from_iter(ends.iter().map(|&end| search.endpoint(end).gpu));
    diagnosis.add(
        (Code::CpuWait, Severity::Warning, Confidence::Suspected),
        Subject::about(&gpus),
        format!(
            "{}: NCCL waited for a CPU {wait} of the time, so a low rate there may not be the NICs' fault.",
            diagnosis.hosts_in_words(&hosts)
        ),
        vec![format!("Those pairs reached {rates} GB/s.")],
        "Stop other work there, or give each rank two CPUs or more. Then run the check again.",
    );
    Some(())
}
