//! Blames the shifted cells on the fewest parts, as the judge blames low ones.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::digest::Digest;
use super::facts::Difference;
use super::shifts::{Doubt, Found, Shift, Steady, Trend, failed_cells};
use super::{Cause, Kind};
use crate::judge::Subject;
use crate::judge::locate::{Accusation, Cleared, locate};
use crate::report::words::{count, extent, numbered, percent, rounded};
use crate::report::{Code, Confidence, Finding, Severity, Verdict, size_in_words};
use crate::topology::{Area, Part, Path, Topology};

/// What sets a result apart, and the faults that it has when judged alone.
pub(super) fn explain(
    found: Found,
    result: &Digest,
    differences: &[Difference],
    kind: Kind,
) -> Vec<Cause> {
    let mut own = Vec::from_iter(&result.faults);
    let mut causes = Vec::new();
    let (mut gains, losses): (Vec<_>, Vec<_>) =
        (found.shifts.into_iter()).partition(|it| it.trend == Trend::Better);
    // What one GPU loses in a crowd, the others gain.
    gains.retain(|shift| losses.is_empty() || shift.is_direct);
    for shifts in [losses, gains].into_iter().filter(|it| !it.is_empty()) {
        let topology = Topology::new(&result.machine);
        for (subject, mut cells) in trace(&shifts, &found.steady, &topology) {
            // The cell that speaks for the cause comes first: sure, direct, and far off.
            let distance = |shift: &Shift| shift.change.map_or(0, |it| (it.abs() * 1e3) as u64);
            cells.sort_by_key(|it| (it.doubt, it.trend, !it.is_direct, Reverse(distance(it))));
            let Some(mut finding) = finding(&subject, &cells, differences, kind) else {
                continue;
            };
            let subject = match subject.parts[..] {
                [Part::Spine] => Subject {
                    gpus: Vec::new(),
                    ..subject
                },
                _ => subject,
            };
            subject.apply(&mut finding, &topology);
            let explains = |it: &&Finding| {
                let is_about_it =
                    finding.gpus.is_empty() || it.gpus.iter().any(|gpu| finding.gpus.contains(gpu));
                is_about_it && finding.severity > Severity::Info && it.verdict() != Verdict::Failed
            };
            let cause = own.iter().position(explains).map(|index| own.remove(index));
            causes.push(Cause {
                result: result.name.clone(),
                cause: cause.map(|it| it.code.clone()),
                finding: cause.map_or(finding.clone(), |cause| with_cause(finding, cause)),
                cells,
            });
        }
    }
    let alone = own.into_iter().map(|fault| {
        let has_failed = fault.verdict() == Verdict::Failed;
        Cause {
            result: result.name.clone(),
            cause: Some(fault.code.clone()),
            finding: Finding {
                code: if has_failed {
                    Code::Failure.name().into()
                } else {
                    fault.code.clone()
                },
                ..fault.clone()
            },
            cells: Vec::from_iter(failed_cells(result, &fault.gpus).filter(|_| has_failed)),
        }
    });
    alone.chain(causes).collect()
}

/// The run itself had sensors and experiments, so it knows the culprit better.
fn with_cause(shifted: Finding, cause: &Finding) -> Finding {
    let known = format!("{}: {}", cause.code, cause.summary);
    Finding {
        code: shifted.code,
        summary: shifted.summary,
        evidence: [known].into_iter().chain(shifted.evidence).collect(),
        ..cause.clone()
    }
}

fn trace(shifts: &[Shift], steady: &[Steady], topology: &Topology) -> Vec<(Subject, Vec<Shift>)> {
    let classes: BTreeSet<usize> = shifts.iter().map(|it| it.class).collect();
    let mut cleared = Cleared::default();
    for it in steady.iter().filter(|it| classes.contains(&it.class)) {
        cleared.add(it.class, &topology.route(it.traffic), it.clears_below);
    }
    let accusation = |shift: &Shift| {
        let mut route = shift
            .traffic
            .as_ref()
            .map_or_default(|it| topology.route(it));
        let path = shift.traffic.as_ref().map(|it| it.path);
        // All go at the pace of the slowest, so the result accuses none of them.
        if let Some(Path::Group(_)) = path {
            route.touched.extend(route.loaded.drain(..).map(|it| it.0));
        }
        let merit = shift
            .change
            .map_or(0.0, |it| (1.0 + it).min((1.0 + it).recip()));
        Accusation {
            route,
            class: shift.class,
            merit,
            round: (!shift.is_direct, shift.trend, path.map(Path::area)),
            gravity: shift.doubt.is_none().into(),
            convicts: true,
            share: shift.change.filter(|_| shift.is_direct).map(|_| merit),
        }
    };
    let culprits = locate(&Vec::from_iter(shifts.iter().map(accusation)), &cleared);
    let traced = culprits.into_iter().map(|culprit| {
        let cells = Vec::from_iter(
            (culprit.own.iter().chain(&culprit.others)).map(|&it| shifts[it].clone()),
        );
        let traffic = cells.iter().filter_map(|it| it.traffic.as_ref());
        let affected: BTreeSet<usize> = traffic
            .flat_map(|it| it.gpus())
            .filter(|_| !culprit.parts.is_empty())
            .collect();
        (
            Subject::among(&culprit.parts, Vec::from_iter(affected), topology),
            cells,
        )
    });
    traced.collect()
}

fn finding(
    subject: &Subject,
    cells: &[Shift],
    differences: &[Difference],
    kind: Kind,
) -> Option<Finding> {
    let (lead, gpus) = (cells.first()?, &subject.gpus);
    let tests: BTreeSet<&str> = cells.iter().map(|shift| &shift.test[..]).collect();
    let areas: BTreeSet<Area> = cells
        .iter()
        .filter_map(|it| Some(it.traffic.as_ref()?.path.area()))
        .collect();
    let areas = areas.into_iter().map(|area| match area {
        Area::Memory => "memory",
        Area::Host => "host link",
        Area::Peer => "peer links",
    });
    let who = match subject.parts[..] {
        [Part::Pair(one, other)] => format!("the link between GPUs {one} and {other}"),
        [Part::Nics(gpu)] => format!("the NICs of GPU {gpu}"),
        [Part::Network(_)] => format!("the NICs of {}", numbered("GPU", gpus)),
        [Part::Spine] => "the network".to_owned(),
        [] if tests.len() == 1 => lead.test.clone(),
        [] => "the whole job".to_owned(),
        _ => format!(
            "{} ({})",
            numbered("GPU", gpus),
            Vec::from_iter(areas).join(", ")
        ),
    };
    let like_lead = (cells.iter()).filter(|it| {
        (it.trend, it.doubt, it.is_direct) == (lead.trend, lead.doubt, lead.is_direct)
    });
    let by = extent(like_lead.filter_map(|it| Some(it.change?.abs())), percent).unwrap_or_default();
    let (worse, than) = match kind {
        Kind::Fleet => (Code::Outlier, "its peers"),
        Kind::BeforeAfter => (Code::Regression, "before"),
    };
    let (code, what) = match lead.trend {
        Trend::Gone => (
            Code::PeerAccessLost,
            format!("no results between GPUs, unlike {than}"),
        ),
        Trend::Better => (Code::Better, format!("{by} better than {than}")),
        _ => (worse, format!("{by} worse than {than}")),
    };
    let size = lead.size.map(|size| format!(" at {}", size_in_words(size)));
    let example = lead.value.zip(lead.reference).map(|(value, reference)| {
        let [value, reference] = [value, reference].map(rounded);
        let (size, unit) = (size.unwrap_or_default(), lead.unit.symbol());
        format!("{}{size}: {value} {unit} instead of {reference}", lead.test)
    });
    let concerns = |difference: &&Difference| match &difference.gpus[..] {
        // Before and after, those of the whole machine are listed right below.
        [] => kind == Kind::Fleet,
        those => gpus.is_empty() || those.iter().any(|gpu| gpus.binary_search(gpu).is_ok()),
    };
    let beside =
        Vec::from_iter((differences.iter().filter(concerns).take(8)).map(Difference::to_string));
    let confidence = if beside.is_empty() {
        Confidence::Unknown
    } else {
        Confidence::Suspected
    };
    let (severity, next) = match (lead.trend, lead.position) {
        (Trend::Better, _) => (Severity::Info, String::new()),
        (_, position) => (
            lead.doubt.map_or(Severity::Fault, |_| Severity::Warning),
            position.map_or("For the cause, run `linkgauge check`".into(), |_| {
                format!("For the cause, run `linkgauge -t {}`", lead.test)
            }),
        ),
    };
    let (cells, tests) = (count(cells.len(), "cell"), count(tests.len(), "test"));
    let doubt = lead.doubt.map(|doubt| reason(doubt).to_owned());
    Some(Finding {
        evidence: example.into_iter().chain(doubt).chain(beside).collect(),
        next,
        ..Finding::new(
            code,
            severity,
            confidence,
            format!("{who}: {what}, in {cells} of {tests}"),
        )
    })
}

fn reason(doubt: Doubt) -> &'static str {
    match doubt {
        Doubt::Busy => "other work, or the job's placement, may be the cause and not the hardware",
        Doubt::Noisy => "the results scatter too widely to be sure",
        Doubt::UnknownSize => "one side does not show its buffer size, which may have differed",
        Doubt::Scope => "peer access is off, or the run was limited to other pairs",
    }
}
