//! Turns each cell into an observation: what it crossed, what it gave, and what was expected.

pub mod across;
pub mod collective;
pub mod copies;
pub mod logged;
mod observation;
pub mod rates;

pub use observation::{Grade, Level, Observation, Source, Symptom, worst};

use crate::topology::Topology;

/// The cells of all tests, then those of the experiments, not yet graded.
pub fn observe<'a>(topology: &Topology<'a>) -> Vec<Observation<'a>> {
    let mut observer = copies::Observer::new(topology);
    let cells = topology.report.tests.iter().map(|test| test.cells.len());
    let mut observations = Vec::with_capacity(cells.sum());
    for (index, result) in topology.report.tests.iter().enumerate() {
        match &result.collective {
            Some(run) => observations.extend(collective::observe(topology, index, result, run)),
            None => observer.test(index, result, &mut observations),
        }
    }
    let experiments = topology.report.experiments.iter().enumerate();
    observations.extend(experiments.filter_map(|(index, it)| observer.experiment(index, it)));
    observations
}
