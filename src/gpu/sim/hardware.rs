//! How the parts of a machine are wired, with its faults applied.

use std::collections::BTreeMap;
use std::ops::Range;

use super::fault::{Fault, Kind};
use super::spec::{Board, End, FabricKind, Generation, Lanes, Spec, require};
use crate::report::PcieLink;
use crate::report::words::group;

#[derive(Debug)]
pub struct Hardware {
    pub spec: Spec,
    /// One for each GPU, host after host.
    pub boards: Vec<Board>,
    /// For each GPU, the numbers of its faults.
    fault_numbers: BTreeMap<usize, Vec<usize>>,
    /// When the faults set in, in ascending order.
    onsets: Vec<f64>,
}

/// What the two ends of a PCIe link can do.
pub struct PcieEnds {
    pub device: PcieLink,
    pub port: PcieLink,
}

impl PcieEnds {
    pub fn best(&self) -> PcieLink {
        PcieLink {
            generation: self.device.generation.min(self.port.generation),
            lanes: self.device.lanes.min(self.port.lanes),
        }
    }
}

impl Hardware {
    pub fn new(spec: Spec, boards: Vec<Board>) -> Self {
        let mut onsets = Vec::from_iter(spec.faults.iter().map(|fault| fault.kind.onset()));
        onsets.sort_by(f64::total_cmp);
        Self {
            fault_numbers: group(spec.faults.iter().map(|fault| fault.gpu).zip(0..)),
            onsets,
            spec,
            boards,
        }
    }

    pub fn numbered_faults(&self, gpu: usize) -> impl Iterator<Item = (usize, &Fault)> {
        let numbers = self.fault_numbers.get(&gpu).into_iter().flatten();
        numbers.map(|&number| (number, &self.spec.faults[number]))
    }

    /// The faults of the GPUs among these ends, by their numbers.
    pub fn faults_at(&self, ends: impl IntoIterator<Item = End>) -> BTreeMap<usize, &Fault> {
        if self.spec.faults.is_empty() {
            return BTreeMap::new();
        }
        let gpus = ends.into_iter().filter_map(|end| match end {
            End::Gpu(gpu) => Some(gpu),
            End::Host => None,
        });
        gpus.flat_map(|gpu| self.numbered_faults(gpu)).collect()
    }

    /// When the next fault sets in. Until then, every rate stays as it is.
    pub fn next_onset(&self, now: f64) -> Option<f64> {
        let past = self.onsets.partition_point(|&onset| onset <= now);
        self.onsets.get(past).copied()
    }

    pub fn check_gpu(&self, gpu: usize) -> Result<(), String> {
        let last = self.boards.len() - 1;
        let beyond = format!("there is no GPU {gpu}; the last is GPU {last}");
        require(gpu <= last, &beyond)
    }

    pub fn faults_of(&self, gpu: usize) -> impl Iterator<Item = Kind> {
        self.numbered_faults(gpu).map(|(_, fault)| fault.kind)
    }

    fn per_host(&self) -> usize {
        self.spec.gpus.0 as usize
    }

    pub fn host(&self, gpu: usize) -> usize {
        gpu / self.per_host()
    }

    pub fn ordinal(&self, gpu: usize) -> usize {
        gpu % self.per_host()
    }

    /// The GPUs that share a group with this one, when its host's are taken `size` at a time.
    fn group(&self, gpu: usize, size: usize) -> Range<usize> {
        let first = gpu - self.ordinal(gpu) % size.max(1);
        first..(first + size.max(1)).min((self.host(gpu) + 1) * self.per_host())
    }

    pub fn host_mates(&self, gpu: usize) -> Range<usize> {
        self.group(gpu, self.per_host())
    }

    /// The GPUs behind the same PCIe switch, or this one alone.
    pub fn switch_mates(&self, gpu: usize) -> Range<usize> {
        self.group(gpu, self.boards[gpu].pcie.gpus_per_switch.0 as usize)
    }

    pub fn socket(&self, gpu: usize) -> u32 {
        let first = self.ordinal(self.switch_mates(gpu).start);
        first as u32 * self.spec.host.sockets.0 / self.spec.gpus.0
    }

    pub fn is_allowed(&self, node: u32) -> bool {
        let allowed = self.spec.host.allowed_nodes.as_ref();
        allowed.is_none_or(|allowed| allowed.contains(&node))
    }

    /// The nodes on which host buffers can lie.
    pub fn usable_nodes(&self) -> Vec<u32> {
        let sockets = 0..self.spec.host.sockets.0;
        sockets.filter(|&node| self.is_allowed(node)).collect()
    }

    /// The GPU's own link, then the uplink of its switch if it has one.
    pub fn pcie_ends(&self, gpu: usize) -> Vec<PcieEnds> {
        let pcie = &self.boards[gpu].pcie;
        let link = |generation: Option<Generation>, lanes: Option<Lanes>| PcieLink {
            generation: generation.unwrap_or(pcie.generation).0,
            lanes: lanes.unwrap_or(pcie.lanes).0,
        };
        let ends = |port| PcieEnds {
            device: link(None, None),
            port,
        };
        let mut hops = vec![ends(link(pcie.slot_generation, pcie.slot_lanes))];
        if pcie.gpus_per_switch.0 > 0 {
            hops.push(ends(link(pcie.uplink_generation, pcie.uplink_lanes)));
        }
        hops
    }

    /// What each hop has trained to under load.
    pub fn pcie_links(&self, gpu: usize) -> Vec<PcieLink> {
        let trained = |(index, ends): (usize, &PcieEnds)| {
            let mut link = ends.best();
            let users = [gpu..gpu + 1, self.switch_mates(gpu)][index].clone();
            for kind in users.flat_map(|user| self.faults_of(user)) {
                match kind {
                    Kind::PcieWidth { lanes, hop } if hop == index => link.lanes = lanes.0,
                    Kind::PcieGeneration { generation, hop } if hop == index => {
                        link.generation = generation.0;
                    }
                    _ => {}
                }
            }
            link
        };
        let hops = self.pcie_ends(gpu);
        hops.iter().enumerate().map(trained).collect()
    }

    pub fn is_switched(&self, gpu: usize) -> bool {
        self.boards[gpu].nvlink.direct_group.0 == 0
    }

    /// The links that work at this GPU's end. Those that fail are the last.
    pub fn working_nvlinks(&self, gpu: usize) -> u32 {
        let down = self.faults_of(gpu).map(|kind| match kind {
            Kind::NvlinkDown { links } => links.0,
            _ => 0,
        });
        self.boards[gpu].nvlink.links.0.saturating_sub(down.sum())
    }

    /// The GPU to which a link is wired directly, and which of that pair's links it is.
    /// The links go to the others of the group in turn.
    pub fn direct_remote(&self, gpu: usize, link: u32) -> Option<(usize, u32)> {
        let group = self.group(gpu, self.boards[gpu].nvlink.direct_group.0 as usize);
        let others = group.len() as u32 - 1;
        let turn = link.checked_rem(others)? as usize;
        let peer = group.filter(|&peer| peer != gpu).nth(turn)?;
        Some((peer, link / others))
    }

    /// The direct links between two GPUs that work at both ends.
    pub fn direct_links(&self, one: usize, other: usize) -> u32 {
        let working = |gpu, peer| {
            let remotes = (0..self.working_nvlinks(gpu)).map(|link| self.direct_remote(gpu, link));
            remotes.flatten().filter(|remote| remote.0 == peer).count() as u32
        };
        working(one, other).min(working(other, one))
    }

    pub fn on_nvswitch(&self, gpu: usize) -> bool {
        self.is_switched(gpu) && self.working_nvlinks(gpu) > 0
    }

    fn is_restricted(&self, gpu: usize) -> bool {
        let chip = &self.boards[gpu].gpu;
        chip.mig || chip.confidential_computing
    }

    pub fn has_multicast(&self, gpu: usize) -> bool {
        let mut mates = self.host_mates(gpu);
        self.boards[gpu].nvlink.multicast
            && self.on_nvswitch(gpu)
            && !self.is_restricted(gpu)
            && mates.all(|mate| mate == gpu || self.reaches(gpu, mate))
    }

    /// Why this GPU cannot share memory with other hosts.
    pub fn fabric_obstacle(&self, gpu: usize) -> Option<&'static str> {
        let nvlink = &self.boards[gpu].nvlink;
        if nvlink.fabric == FabricKind::NotReady {
            Some("the fabric manager has not registered the GPU; start nvidia-fabricmanager")
        } else if nvlink.fabric != FabricKind::Cluster || !self.on_nvswitch(gpu) {
            Some("the GPU is in no NVLink fabric that spans hosts; keep the job on one host")
        } else if !nvlink.imex {
            Some(
                "there is no IMEX channel; start nvidia-imex and create /dev/nvidia-caps-imex-channels/channel0",
            )
        } else {
            None
        }
    }

    /// Whether `gpu` can read and write the memory of `peer`.
    pub fn reaches(&self, gpu: usize, peer: usize) -> bool {
        let pair = [gpu, peer];
        let cut = |gpu, other| {
            self.faults_of(gpu).any(|kind| match kind {
                Kind::NoPeerAccess { peer } => peer.is_none_or(|peer| peer == other),
                _ => false,
            })
        };
        let listed = |peers: &Vec<Vec<usize>>| peers[gpu].contains(&peer);
        let wired = if self.host(gpu) == self.host(peer) {
            !cut(gpu, peer) && !cut(peer, gpu) && self.spec.peers.as_ref().is_none_or(listed)
        } else {
            pair.iter().all(|&gpu| self.fabric_obstacle(gpu).is_none())
                && self.boards[gpu].nvlink.clique == self.boards[peer].nvlink.clique
        };
        wired && gpu != peer && !pair.iter().any(|&gpu| self.is_restricted(gpu))
    }
}
