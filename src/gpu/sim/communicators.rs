//! The state of simulated NCCL: who has joined what, and what their buffers hold.

use std::collections::{BTreeMap, HashMap};

use super::hardware::Hardware;
use super::ring::Ring;
use crate::catalog::collective::Collective;
use crate::gpu::collective::{Member, Operation};
use crate::report::Connection;

#[derive(Default)]
pub struct Communicators {
    pub groups: Vec<Group>,
    /// By GPU.
    pub ranks: BTreeMap<usize, Rank>,
    /// For the NCCL that has only the NICs: what other pairs leave of their rate.
    pub isolated: Option<f64>,
}

#[derive(Default)]
pub struct Group {
    /// When it got its id.
    pub named: f64,
    through_nics: bool,
    /// The GPU of each rank that has joined.
    pub gpus: BTreeMap<usize, usize>,
    /// Working out a ring takes a look at every GPU, so all ranks share the result. Each lasts
    /// until the onset of a fault, whose time in bits is its key.
    rings: BTreeMap<Option<u64>, Ring>,
}

impl Group {
    pub fn named_at(named: f64, through_nics: bool) -> Self {
        Self {
            named,
            through_nics,
            ..Self::default()
        }
    }

    /// All ranks must have joined.
    pub fn ring(&mut self, hardware: &Hardware, now: f64) -> Ring {
        let key = hardware.next_onset(now).map(f64::to_bits);
        let gpus = || Vec::from_iter(self.gpus.values().copied());
        let ring = || Ring::new(hardware, &gpus(), self.through_nics, now);
        *self.rings.entry(key).or_insert_with(ring)
    }
}

#[derive(Default)]
pub struct Rank {
    /// The group's number, and the place in it.
    pub joined: Option<(usize, Member)>,
    pub capacity: Option<u64>,
    /// What the buffers were last filled for, and what has run on them since.
    pub filled: Option<(Operation, u64)>,
    pub ran: Option<Operation>,
    /// The collectives for which it has connected in its communicator.
    pub connected: Vec<Collective>,
    pub runs: u64,
    pub stalled: bool,
}

/// The NCCL that has only the NICs.
#[derive(Default)]
pub struct Isolated {
    pub communicators: Communicators,
    /// What each GPU's log has told.
    pub connections: HashMap<usize, Connection>,
    /// The seconds for which each GPU's process has waited for a CPU, since it was last asked.
    pub cpu_waits: HashMap<usize, f64>,
    /// When each GPU last filled its buffers, in bits. Pairs that did so together run together.
    pub filled: HashMap<usize, u64>,
    /// For such a time, a leaf and a rail: the GPUs whose traffic leaves that leaf.
    pub leaving: HashMap<(u64, usize, usize), u32>,
}
