//! Pure judgement: ceilings, findings, the verdict, and the experiments that would tell more.
//!
//! `observe` ties each cell to its route, `grade` says how it stands, `causes` finds what the sensors
//! explain, `locate` blames the rest, and `findings` words it. `docs/verdicts.md` has the rules.

mod causes;
mod diagnosis;
mod evidence;
mod experiments;
mod findings;
mod grade;
pub(crate) mod locate;
pub mod network;
pub(crate) mod observe;

pub(crate) use diagnosis::Subject;
pub(crate) use grade::rounds::has_fallen;

use std::cmp::Reverse;

use crate::report::{Cell, Code, Experiment, Health, Origin, Outcome, Report, Verdict};
use crate::topology::Topology;
use diagnosis::{Diagnosis, Suspect};
use observe::{Grade, Observation, Source};

/// Sets each cell's ceiling and health, each sweep's knees, the findings and the verdict.
/// Judging a report again changes nothing.
pub fn judge(report: &mut Report) {
    let topology = Topology::new(report);
    let knees = report
        .tests
        .iter()
        .map(|it| grade::sizes::knees(it, &topology));
    let knees = Vec::from_iter(knees);
    let (marks, notes, mut findings, standings) = diagnose(&topology, |mut diagnosis, suspects| {
        let is_sweep = knees.iter().any(|knees| !knees.is_empty());
        findings::add_all(&mut diagnosis, &suspects, is_sweep);
        let marks = Vec::from_iter(diagnosis.observations.iter().map(mark));
        (
            marks,
            findings::assumptions(&diagnosis),
            diagnosis.findings,
            diagnosis.standings,
        )
    });
    for (test, knees) in report.tests.iter_mut().zip(knees) {
        test.knees = knees;
        test.cells.iter_mut().for_each(|cell| cell.health = None);
    }
    for (source, ceiling, health) in marks {
        // The cell of a collective shows the worst of its groups.
        let is_worse = |cell: &&mut Cell| {
            cell.health.is_none_or(|it| it == Health::Healthy)
                || health == Health::Low
                || source.test().is_none()
        };
        if let Some(cell) = cell_in(report, source).filter(is_worse) {
            (cell.ceiling, cell.health) = (ceiling, Some(health));
        }
    }
    let endpoints = report.network.iter_mut().flat_map(|it| &mut it.endpoints);
    for (endpoint, (rate, ceiling, health)) in endpoints.zip(standings) {
        (endpoint.rate, endpoint.ceiling, endpoint.health) = (rate, ceiling, Some(health));
    }
    findings.sort_by_key(|it| (Reverse(it.severity), Code::of(it), it.gpus.first().copied()));
    (report.notes).retain(|note| !note.starts_with(findings::ASSUMED));
    report.notes.extend(notes);
    report.verdict = Verdict::of(&findings);
    report.findings = findings;
}

/// The experiments that would tell more and are not yet in the report, the most telling first.
/// While any repeat is wanted, only repeats are given.
pub fn follow_ups(report: &Report) -> Vec<Experiment> {
    let topology = Topology::new(report);
    diagnose(&topology, |diagnosis, suspects| {
        experiments::wanted(&diagnosis, &suspects)
    })
}

/// Whether a collective went through NICs, and was slower than they usually are.
pub fn suspects_network(report: &Report) -> bool {
    diagnose(&Topology::new(report), |diagnosis, _| {
        (diagnosis.main())
            .any(|it| it.counts && it.is_low() && it.link.is_some_and(|it| it.is_network()))
    })
}

fn diagnose<T>(
    topology: &Topology,
    conclude: impl for<'a> FnOnce(Diagnosis<'a>, Vec<Suspect<'a>>) -> T,
) -> T {
    let mut observations = observe::observe(topology);
    let mut busy = Vec::new();
    let has_links = topology.report.origin != Origin::StandIn;
    if has_links {
        busy = grade::grade(&mut observations, topology);
    } else {
        for seen in &mut observations {
            (seen.link, seen.ceiling, seen.grade) = (None, None, Grade::Unknown);
        }
    }
    let mut diagnosis = Diagnosis::new(topology, &observations);
    causes::failures(&mut diagnosis);
    if has_links {
        causes::from_sensors(&mut diagnosis, &busy);
    }
    let suspects = diagnosis.locate();
    conclude(diagnosis, suspects)
}

fn mark(seen: &Observation) -> (Source, Option<f64>, Health) {
    (seen.source, seen.ceiling, seen.health())
}

fn cell_in(report: &mut Report, source: Source) -> Option<&mut Cell> {
    match source {
        Source::Test { test, cell } => report.tests.get_mut(test)?.cells.get_mut(cell),
        Source::Experiment(index) => match &mut report.experiments.get_mut(index)?.outcome {
            Some(Outcome::Measured { cell, .. }) => Some(cell),
            _ => None,
        },
    }
}
