//! Follow-up measurements: what the judge asked for, and what came out.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Cell, Failure, HostPages, Position};

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Experiment {
    /// The test of the cell that raised the question.
    pub test: String,
    pub position: Position,
    /// That cell's buffer size, and its value when the question was raised.
    pub size: u64,
    pub value: f64,
    pub change: Change,
    /// Absent until the experiment has run.
    pub outcome: Option<Outcome>,
}

impl Experiment {
    /// What it measured, if it ran.
    pub fn cell(&self) -> Option<&Cell> {
        match &self.outcome {
            Some(Outcome::Measured { cell, .. }) => Some(cell),
            _ => None,
        }
    }

    /// The test and the result of an experiment that measured another cell.
    pub fn other_cell(&self) -> Option<(&str, &Cell)> {
        match &self.change {
            Change::Test { name, .. } => Some((name, self.cell()?)),
            _ => None,
        }
    }
}

/// How an experiment differs from the cell in question. Each runs alone on the machine.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Change {
    /// The same again. The new result takes the cell's place, unless it agrees with a far longer one.
    Repeat,
    /// Another test's cell, or another size: a different engine, direction or crowd.
    Test {
        name: String,
        position: Position,
        size: u64,
    },
    /// The same, with the host buffers placed differently.
    Placement(Placement),
    /// The CPUs near this GPU read the host's memory, with no GPU involved.
    HostMemory { gpu: usize },
}

/// Where a host buffer should lie.
#[skip_serializing_none]
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
#[serde(default)]
pub struct Placement {
    /// Absent: wherever the system puts it.
    pub numa_node: Option<u32>,
    pub small_pages: bool,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Outcome {
    Measured {
        cell: Box<Cell>,
        /// Where the host buffer really lay, if the experiment placed one.
        pages: Option<HostPages>,
    },
    Failed {
        failure: Failure,
    },
    /// Waived, or there was no room for it.
    Skipped {
        reason: String,
    },
}
