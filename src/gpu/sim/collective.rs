//! The calls of simulated NCCL.
//!
//! Every rank works out the same time by itself, so their calls can come in any order.

use std::net::Ipv4Addr;
use std::time::Duration;

use super::buffers::Caller;
use super::communicators::{Communicators, Group, Rank};
use super::error::{Outcome, ensure, hang, refusal};
use super::route::LAUNCH_SECONDS;
use super::values::{Amount, UpTo};
use super::world::World;
use crate::gpu::collective::{
    Blocking, CollectiveAnswer, CollectiveCall, Member, Operation, Pace, Times,
};
use crate::gpu::{ErrorKind, GpuError, unavailable};

/// NVIDIA/nccl issue 534 gives 2 s for 8 ranks and 4 s for 32, and issue 1156 minutes for thousands.
const JOIN_SECONDS: f64 = 2.0;
const JOIN_SECONDS_PER_RANK: f64 = 0.06;
const WAIT_SECONDS: f64 = 5e-6;
/// The largest deviation at `noise = 1`.
const SCATTER: f64 = 0.002;

impl World {
    pub fn collective(
        &mut self,
        caller: Caller,
        call: &CollectiveCall,
    ) -> Outcome<CollectiveAnswer> {
        use CollectiveCall::*;
        let (gpu, now) = (caller.gpu, self.clock());
        if let Load { .. } = call {
            return self.load_nccl(caller);
        }
        let Communicators {
            groups,
            ranks,
            isolated,
        } = &mut self.communicators;
        let rank = (ranks.get_mut(&gpu)).ok_or_else(|| refusal("NCCL is not loaded"))?;
        let (group, member) = match (call, rank.joined) {
            (NewId { .. }, _) => {
                groups.push(Group::named_at(now, isolated.is_some()));
                let id = groups.len() - 1;
                return Ok(CollectiveAnswer::Id(id.to_le_bytes().into()));
            }
            (
                Join {
                    id,
                    member,
                    timeout,
                    ..
                },
                None,
            ) => return self.join(gpu, id, *member, *timeout),
            _ if rank.stalled => return Ok(CollectiveAnswer::Stalled),
            (_, joined) => joined.ok_or_else(|| refusal("the GPU is in no communicator"))?,
        };
        ensure(
            groups[group].gpus.len() == member.ranks,
            "not every rank has joined",
        )?;
        if let Fill { operation, .. } | Run { operation, .. } | Verify { operation, .. } = call {
            let fits =
                Some(operation.offset_bytes() + operation.bytes(member.ranks)) <= rank.capacity;
            ensure(fits, "the collective outgrows its buffers")?;
            ensure(operation.root < member.ranks, "the root is no rank")?;
        }
        match *call {
            Allocate { bytes, .. } if rank.capacity.is_some() => {
                ensure(Some(bytes) <= rank.capacity, "the buffers cannot grow")?;
            }
            Allocate { bytes, .. } => {
                if bytes > self.buffers.free_memory(&self.hardware, gpu).device_free / 2 {
                    return Err(GpuError::new(ErrorKind::OutOfMemory, "out of memory"));
                }
                // Those of a process of their own go with it.
                self.buffers.occupy(gpu, isolated.map_or(2 * bytes, |_| 0));
                rank.capacity = Some(bytes);
            }
            SetTraffic(ref traffic) => {
                let mut peers = traffic.sends.iter().chain(&traffic.receives);
                ensure(peers.all(|it| it.0 < member.ranks), "a peer is no rank")?;
            }
            Fill { operation, seed } => (rank.filled, rank.ran) = (Some((operation, seed)), None),
            Run { operation, pace } => {
                // A second pass in place would reduce the first one's result.
                let is_first = rank.ran.is_none() && pace.operations() == 1.0;
                rank.filled = rank.filled.filter(|_| is_first || !operation.in_place);
                let is_connected = rank.connected.contains(&operation.collective);
                (rank.ran, rank.runs) = (Some(operation), rank.runs + u64::from(is_connected));
                let luck = fastrand::Rng::with_seed(self.hardware.spec.seed ^ rank.runs).f64();
                if !is_connected {
                    rank.connected.push(operation.collective);
                    self.take_time(gpu, self.hardware.spec.nccl.connect_seconds, call.timeout())?;
                }
                return self.run_collective(gpu, group, operation, pace, luck);
            }
            Verify { operation, seed } => {
                let count = operation.count;
                let ran = (rank.ran).filter(|&ran| Operation { count, ..ran } == operation);
                let ran = ran.filter(|_| rank.filled == Some((operation, seed)));
                let has_data = u64::from(operation.bytes(member.ranks) > 0);
                let missing =
                    ran.map_or(count.max(has_data), |ran| count.saturating_sub(ran.count));
                let ring = groups[group].ring(&self.hardware, self.units[gpu].time);
                let wrong = missing.max(has_data * u64::from(ring.corrupts));
                return Ok(CollectiveAnswer::Wrong(
                    operation.output_pieces(member) as u64 * wrong,
                ));
            }
            Capture { .. } => {}
            Leave { timeout } => {
                rank.joined = None;
                self.take_time(gpu, self.hardware.spec.nccl.leave_seconds, timeout)?;
            }
            Load { .. } | NewId { .. } | Join { .. } => {
                return Err(refusal("the GPU has already joined"));
            }
        }
        Ok(CollectiveAnswer::Done)
    }

    fn load_nccl(&mut self, caller: Caller) -> Outcome<CollectiveAnswer> {
        let version = self.hardware.spec.nccl.version;
        if version == 0 {
            return Err(unavailable(
                "cannot load NCCL: the simulated machine has none",
            ));
        }
        self.communicators.ranks.entry(caller.gpu).or_default();
        let host = self.hardware.host(caller.gpu) as u32;
        Ok(CollectiveAnswer::Loaded {
            version,
            process: 1000 + caller.process as u32,
            addresses: vec![Ipv4Addr::from_bits(0x0a00_0001 + host).into()],
        })
    }

    fn join(
        &mut self,
        gpu: usize,
        id: &[u8],
        member: Member,
        timeout: Duration,
    ) -> Outcome<CollectiveAnswer> {
        let Communicators { groups, ranks, .. } = &mut self.communicators;
        let id = id.try_into().map_or(usize::MAX, usize::from_le_bytes);
        let Group { named, gpus, .. } = groups.get_mut(id).ok_or_else(|| refusal("no such id"))?;
        let is_free = member.rank < member.ranks && gpus.insert(member.rank, gpu).is_none();
        ensure(is_free, "the rank is taken or out of range")?;
        let rank = ranks.entry(gpu).or_default();
        *rank = Rank {
            joined: Some((id, member)),
            capacity: rank.capacity,
            ..Rank::default()
        };
        self.units[gpu].time = *named;
        let seconds = self
            .hardware
            .spec
            .nccl
            .join_seconds
            .unwrap_or(UpTo(match member.ranks {
                1 => 1.0,
                ranks => JOIN_SECONDS + JOIN_SECONDS_PER_RANK * ranks as f64,
            }));
        self.take_time(gpu, Some(seconds), timeout)?;
        Ok(CollectiveAnswer::Done)
    }

    /// A call that NCCL holds up. Past its limit, it fails as the leader would have it fail.
    fn take_time(&mut self, gpu: usize, seconds: Option<Amount>, limit: Duration) -> Outcome<()> {
        let (seconds, limit) = (seconds.map_or(0.0, |it| it.0), limit.as_secs_f64());
        self.units[gpu].time += seconds.min(limit);
        let late = || GpuError::new(ErrorKind::Overdue, "NCCL did not return");
        (seconds <= limit).ok_or_else(late)
    }

    fn run_collective(
        &mut self,
        gpu: usize,
        group: usize,
        operation: Operation,
        pace: Pace,
        luck: f64,
    ) -> Outcome<CollectiveAnswer> {
        let (hardware, now) = (&self.hardware, self.units[gpu].time);
        let uplink_share = self.communicators.isolated.unwrap_or(1.0);
        let (group, nccl) = (&mut self.communicators.groups[group], &hardware.spec.nccl);
        let (seconds, choice) = group.ring(hardware, now).time(nccl, operation);
        let pause = match pace.blocking {
            Blocking::No => 0.0,
            Blocking::Wait | Blocking::WaitAndMeetUntimed => WAIT_SECONDS,
            Blocking::WaitAndMeet => WAIT_SECONDS * group.gpus.len() as f64,
        };
        let aggregated = f64::from(pace.aggregated);
        let usual = (seconds / uplink_share + pause / aggregated)
            * (1.0 + hardware.spec.noise * SCATTER * (2.0 * luck - 1.0));
        let (every, stall) = nccl
            .stall
            .map_or((u32::MAX, 0.0), |it| (it.every.0, it.ms.0 / 1e3));
        let seconds = usual
            + stall * f64::from(pace.iterations / every) / f64::from(pace.iterations) / aggregated;
        let (total, timeout) = (seconds * pace.operations(), pace.timeout.as_secs_f64());
        let end = now + total.min(timeout);
        if total <= timeout && !group.ring(hardware, end).is_broken {
            self.units[gpu].time += total;
            let timed = 1..=if pace.per_iteration {
                pace.iterations
            } else {
                0
            };
            let of_iteration =
                |number: u32| usual + f64::from(number.is_multiple_of(every)) * stall / aggregated;
            return Ok(CollectiveAnswer::Ran(Times {
                seconds,
                queueing_seconds: if pace.blocking == Blocking::No {
                    LAUNCH_SECONDS.min(seconds)
                } else {
                    seconds
                },
                iteration_seconds: timed.map(|number| of_iteration(number) as f32).collect(),
                // Older versions have no way to tell.
                choice: choice.filter(|_| pace.watched && nccl.version >= 22400),
            }));
        }
        self.units[gpu].time += timeout;
        if hardware.condition(gpu, end).hung {
            return Err(hang(pace.timeout));
        }
        let rank = self.communicators.ranks.entry(gpu).or_default();
        (rank.joined, rank.stalled) = (None, true);
        Ok(CollectiveAnswer::Stalled)
    }
}
