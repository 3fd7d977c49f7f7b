//! A second NCCL, which has only the NICs.

use super::buffers::Caller;
use super::communicators::Communicators;
use super::error::Outcome;
use super::world::World;
use crate::gpu::collective::{CollectiveAnswer, CollectiveCall, IsolatedCall};
use crate::gpu::{Answer, ErrorKind, GpuError};

/// For a process to get its context and to load NCCL.
const START_SECONDS: f64 = 1.5;

impl World {
    pub fn call_isolated(&mut self, caller: Caller, call: &IsolatedCall) -> Outcome<Answer> {
        let gpu = caller.gpu;
        let outcome = match call {
            IsolatedCall::Connection => {
                let known = self.isolated.connections.get(&gpu);
                return Ok(Answer::Connection(known.cloned().unwrap_or_default()));
            }
            IsolatedCall::CpuWait => {
                let waited = self.isolated.cpu_waits.remove(&gpu);
                return Ok(Answer::Seconds(waited.unwrap_or(0.0)));
            }
            IsolatedCall::Stop => Ok(Answer::Done),
            IsolatedCall::Forward { call, timeout } => {
                let deadline = self.units[gpu].time + timeout.as_secs_f64();
                let answer = self.forward(caller, call);
                let waited = matches!(&answer, Ok(CollectiveAnswer::Stalled))
                    || answer
                        .as_ref()
                        .is_err_and(|it| matches!(it.kind, ErrorKind::Hang | ErrorKind::Overdue));
                match waited || self.units[gpu].time > deadline {
                    true => {
                        self.units[gpu].time = deadline;
                        Err(GpuError::overdue(*timeout))
                    }
                    false => answer.map(Answer::Collective),
                }
            }
        };
        if !matches!(outcome, Ok(Answer::Collective(_))) {
            self.isolated.communicators.ranks.remove(&gpu);
        }
        outcome
    }

    fn forward(&mut self, caller: Caller, call: &CollectiveCall) -> Outcome<CollectiveAnswer> {
        let gpu = caller.gpu;
        match call {
            CollectiveCall::Load { .. } => self.units[gpu].time += START_SECONDS,
            CollectiveCall::Join { .. } | CollectiveCall::Run { .. } => {
                let is_run = matches!(call, CollectiveCall::Run { .. });
                (self.isolated.connections).insert(gpu, self.hardware.connection(gpu, is_run));
            }
            CollectiveCall::Fill { .. } => self.note_load(gpu),
            _ => {}
        }
        let share = self.uplink_share(gpu);
        self.isolated.communicators.isolated = Some(share);
        std::mem::swap(&mut self.communicators, &mut self.isolated.communicators);
        let answer = self.collective(caller, call);
        std::mem::swap(&mut self.communicators, &mut self.isolated.communicators);
        if let (CollectiveCall::Run { pace, .. }, Ok(CollectiveAnswer::Ran(times))) =
            (call, &answer)
        {
            *self.isolated.cpu_waits.entry(gpu).or_default() +=
                times.seconds * pace.operations() * (1.0 - self.hardware.cpu_share(gpu));
        }
        answer
    }

    /// The GPUs of the communicator, if they are on different leaves.
    fn across_leaves(&self, gpu: usize) -> Vec<usize> {
        let Communicators { groups, ranks, .. } = &self.isolated.communicators;
        let group = ranks.get(&gpu).and_then(|it| groups.get(it.joined?.0));
        let gpus = Vec::from_iter(group.iter().flat_map(|it| it.gpus.values().copied()));
        if self.hardware.leaves_crossed(&gpus).is_empty() {
            Vec::new()
        } else {
            gpus
        }
    }

    fn uplink(&self, gpu: usize) -> Option<(u64, usize, usize)> {
        let leaf = self.hardware.leaf(self.hardware.host(gpu));
        Some((
            *self.isolated.filled.get(&gpu)?,
            leaf,
            self.hardware.nic_of(gpu),
        ))
    }

    fn note_load(&mut self, gpu: usize) {
        self.isolated
            .filled
            .insert(gpu, self.units[gpu].time.to_bits());
        if let Some(uplink) = self
            .uplink(gpu)
            .filter(|_| !self.across_leaves(gpu).is_empty())
        {
            *self.isolated.leaving.entry(uplink).or_default() += 1;
        }
    }

    /// What other pairs leave of a leaf's uplinks.
    fn uplink_share(&self, gpu: usize) -> f64 {
        let Some(uplinks) = self.hardware.spec.network.uplinks else {
            return 1.0;
        };
        let users = |gpu| self.isolated.leaving.get(&self.uplink(gpu)?).copied();
        let most = self.across_leaves(gpu).into_iter().filter_map(users).max();
        (f64::from(uplinks.0) / f64::from(most.unwrap_or(1))).min(1.0)
    }
}
