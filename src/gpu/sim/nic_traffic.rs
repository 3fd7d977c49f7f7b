//! What NCCL gets through the NICs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::fault::Kind;
use super::hardware::Hardware;
use super::network::name;
use crate::report::Connection;

/// What headers leave of a NIC's rate.
const PAYLOAD_SHARE: f64 = 0.96;
/// What is left where each byte is staged in the host's memory.
const WITHOUT_GPUDIRECT: f64 = 2.0 / 3.0;
/// GB/s for each host, at which its CPUs limit TCP.
const SOCKET_RATE: f64 = 3.0;

impl Hardware {
    fn host_has(&self, gpu: usize, is_it: impl Fn(Kind) -> bool) -> bool {
        self.host_mates(gpu)
            .flat_map(|it| self.faults_of(it))
            .any(is_it)
    }

    pub fn uses_sockets(&self, gpu: usize) -> bool {
        self.nics_used(gpu).is_empty()
    }

    fn has_gpudirect(&self, gpu: usize) -> bool {
        !self.uses_sockets(gpu) && !self.host_has(gpu, |it| matches!(it, Kind::NoGpudirect {}))
    }

    fn own_nics(&self, gpu: usize) -> Range<usize> {
        let is_last = gpu + 1 == self.host_mates(gpu).end;
        let next = if is_last {
            self.nic_count()
        } else {
            self.nic_of(gpu + 1)
        };
        self.nic_of(gpu)..next.max(self.nic_of(gpu) + 1).min(self.nic_count())
    }

    /// The GPU's own NICs that are up, or else the next that is.
    fn nics_used(&self, gpu: usize) -> Vec<usize> {
        if self.spec.nccl.says("NCCL_IB_DISABLE", "1")
            || self.host_has(gpu, |it| matches!(it, Kind::TcpFallback {}))
        {
            return Vec::new();
        }
        let is_up = |&nic: &usize| self.trained_gbit(gpu, nic).is_some();
        let (own, count) = (self.own_nics(gpu), self.nic_count());
        let mut nics = Vec::from_iter(own.clone().filter(is_up));
        if nics.is_empty() {
            nics.extend((own.end..count).chain(0..own.start).find(is_up));
        }
        nics
    }

    pub fn connection(&self, gpu: usize, is_connected: bool) -> Connection {
        let (transport, nics) = match self.uses_sockets(gpu) {
            true => (Connection::SOCKET, vec!["eno1".into()]),
            false => ("IB", self.nics_used(gpu).into_iter().map(name).collect()),
        };
        Connection {
            transport: Some(transport.into()),
            nics: if is_connected { nics } else { Vec::new() },
            gpudirect: is_connected.then(|| self.has_gpudirect(gpu)),
            without_rdma: None,
        }
    }

    /// GB/s at which these GPUs together send through their NICs. NCCL gives each NIC the same
    /// part, so the slowest sets the pace. `host_link` is the rate of one GPU's own link.
    pub fn nic_rate(&self, gpus: &[usize], host_link: f64) -> f64 {
        if gpus.iter().any(|&gpu| self.uses_sockets(gpu)) {
            let slowed = gpus.iter().map(|&gpu| self.slowed(gpu, self.nic_of(gpu)));
            return SOCKET_RATE * slowed.fold(1.0, f64::min);
        }
        let mut rates = BTreeMap::new();
        for &gpu in gpus {
            let staged = if self.has_gpudirect(gpu) {
                1.0
            } else {
                WITHOUT_GPUDIRECT
            };
            for nic in self.nics_used(gpu) {
                let line = self.trained_gbit(gpu, nic).unwrap_or(0.0) / 8.0;
                rates.insert(
                    (self.host(gpu), nic),
                    line * PAYLOAD_SHARE * staged * self.slowed(gpu, nic),
                );
            }
        }
        let slowest = rates.values().copied().fold(f64::INFINITY, f64::min);
        (slowest * rates.len() as f64).min(host_link * gpus.len() as f64)
    }

    fn slowed(&self, gpu: usize, nic: usize) -> f64 {
        let share = |kind| match kind {
            Kind::NicSlow { share } => share.0,
            _ => 1.0,
        };
        (self.faults_of_nic(gpu, nic).map(share)).fold(self.cpu_share(gpu), f64::min)
    }

    /// The share of the time for which NCCL's threads get a CPU on the GPU's host.
    pub fn cpu_share(&self, gpu: usize) -> f64 {
        let share = |kind| match kind {
            Kind::CpuWait { share } => share.0,
            _ => 1.0,
        };
        let faults = self.host_mates(gpu).flat_map(|it| self.faults_of(it));
        faults.map(share).fold(1.0, f64::min)
    }

    /// The threads of other programs that take the rest of that time, from one CPU for each GPU.
    pub fn competing_threads(&self, gpu: usize) -> u32 {
        ((1.0 / self.cpu_share(gpu) - 1.0) * self.host_mates(gpu).len() as f64).ceil() as u32
    }

    /// The leaves that traffic among these GPUs must leave.
    pub fn leaves_crossed(&self, gpus: &[usize]) -> BTreeSet<usize> {
        let leaves = BTreeSet::from_iter(gpus.iter().map(|&gpu| self.leaf(self.host(gpu))));
        if leaves.len() > 1 {
            leaves
        } else {
            BTreeSet::new()
        }
    }

    /// What slow leaves leave of the traffic among these GPUs.
    pub fn leaf_share(&self, gpus: &[usize]) -> f64 {
        let crossed = self.leaves_crossed(gpus);
        let shares = self
            .spec
            .faults
            .iter()
            .filter_map(|fault| match fault.kind {
                Kind::LeafSlow { share } if crossed.contains(&self.leaf(self.host(fault.gpu))) => {
                    Some(share.0)
                }
                _ => None,
            });
        shares.fold(1.0, f64::min)
    }

    /// Whether anything at all gets through the NICs between these GPUs.
    pub fn carries_traffic(&self, gpus: &[usize]) -> bool {
        let is_silent = |&gpu: &usize| {
            let mut faults = self
                .nics_used(gpu)
                .into_iter()
                .flat_map(|nic| self.faults_of_nic(gpu, nic));
            faults.any(|it| matches!(it, Kind::NicSilent {}))
        };
        let crosses_rails =
            matches!(gpus, &[one, other] if self.nics_used(one) != self.nics_used(other));
        !(gpus.iter().any(is_silent) || (crosses_rails && self.spec.network.separate_rails))
    }
}
