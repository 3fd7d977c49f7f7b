//! What the driver, NVML and sysfs would say about a GPU. Faults show only through their signs.

use super::hardware::Hardware;
use super::spec::{FabricKind, mebibytes};
use super::world::World;
use crate::gpu::Description;
use crate::host::nearest_nics;
use crate::report::FabricProblem::DegradedBandwidth;
use crate::report::Throttle::{HardwareThermal, SoftwareThermal};
use crate::report::{
    C2cLinks, Fabric, FabricState, Gpu, Host, NvLink, NvLinkCounters, NvLinkRemote, Pcie, PcieLink,
    Reading, Virtualisation,
};

const NO_CLUSTER: &str = "00000000-0000-0000-0000-000000000000";
const CLUSTER: &str = "51510000-0000-4000-8000-000000000001";
/// GB/s of one link.
const C2C_LINK_RATE: u32 = 45;
const IDLE_CLOCK_MHZ: u32 = 345;
/// What the process of a `busy` fault holds.
const BUSY_BYTES: u64 = 2 << 30;

fn uuid(gpu: usize) -> String {
    let id = fastrand::Rng::with_seed(gpu as u64).u32(..);
    format!("GPU-{id:08x}-5151-4000-8000-{gpu:012x}")
}

impl Hardware {
    pub fn describe(&self, gpu: usize) -> Description {
        let peers = self.host_mates(gpu).filter(|&peer| self.reaches(gpu, peer));
        let (host, mut described) = (self.describe_host(gpu), self.describe_gpu(gpu));
        described.nics = nearest_nics(&host, &described);
        Description {
            host,
            gpu: described,
            peer_uuids: peers.map(uuid).collect(),
            fabric_obstacle: self.fabric_obstacle(gpu).map(str::to_owned),
        }
    }

    fn describe_host(&self, gpu: usize) -> Host {
        let host = &self.spec.host;
        let cpuless = host
            .cpuless_nodes
            .iter()
            .filter(|&&node| self.is_allowed(node));
        let nodes = self.usable_nodes().into_iter().chain(cpuless.copied());
        Host {
            name: format!("node{:02}", self.host(gpu) + 1),
            driver_version: Some(host.driver_version.clone()),
            cuda_version: Some(host.cuda_version),
            kernel: Some(host.kernel.clone()),
            cpu_model: Some(host.cpu_model.clone()),
            virtual_machine: Some(host.virtual_machine),
            numa_nodes: self.on_metal(nodes.collect()).unwrap_or(vec![0]),
            huge_pages: Some(host.huge_pages),
            relaxed_ordering_forced: Some(host.relaxed_ordering_forced),
            environment: self.spec.nccl.environment.clone(),
            other_runnable_threads: Some(
                host.other_runnable_threads
                    .saturating_add(self.competing_threads(gpu)),
            ),
            pci_gpus: Some(self.pci_gpus(gpu)),
            nvswitches: Some(self.nvswitches(gpu)),
            nics: self.describe_nics(gpu),
            ..Host::default()
        }
    }

    fn describe_gpu(&self, gpu: usize) -> Gpu {
        let board = &self.boards[gpu];
        let (chip, memory) = (&board.gpu, &board.memory);
        let c2c_links = board.host_link.c2c_rate.0.div_ceil(C2C_LINK_RATE);
        Gpu {
            ordinal: self.ordinal(gpu),
            name: chip.name.clone(),
            uuid: Some(uuid(gpu)),
            pci_address: Some(self.pci_address(gpu)),
            compute_capability: Some(chip.compute_capability),
            sm_count: Some(chip.sm_count.0),
            max_sm_clock_mhz: Some(chip.sm_clock_mhz.0),
            memory_bytes: Some(mebibytes(memory.mib)),
            memory_clock_mhz: Some(memory.clock_mhz.0),
            memory_bus_bits: Some(memory.bus_bits.0),
            l2_bytes: Some(mebibytes(memory.l2_mib)),
            ecc: Some(true),
            integrated: Some(false),
            mig: Some(chip.mig),
            virtualisation: (self.on_metal(Virtualisation::None))
                .or(Some(Virtualisation::Passthrough)),
            confidential_computing: Some(chip.confidential_computing),
            numa_node: self.on_metal(self.socket(gpu)),
            pcie: self.describe_pcie(gpu),
            nvlinks: self.on_metal(self.describe_nvlinks(gpu)),
            c2c_rate: (board.has_c2c()).then_some(board.host_link.c2c_rate.0.into()),
            c2c_links: board.has_c2c().then_some(C2cLinks {
                present: c2c_links,
                active: c2c_links,
            }),
            fabric: self.describe_fabric(gpu),
            multicast: Some(self.has_multicast(gpu)),
            ..Gpu::default()
        }
    }

    fn describe_fabric(&self, gpu: usize) -> Option<Fabric> {
        let nvlink = &self.boards[gpu].nvlink;
        let (state, cluster) = match nvlink.fabric {
            FabricKind::None => return None,
            FabricKind::NotReady => (FabricState::InProgress, NO_CLUSTER),
            FabricKind::Host => (FabricState::Completed, NO_CLUSTER),
            FabricKind::Cluster => (FabricState::Completed, CLUSTER),
        };
        let ready = state == FabricState::Completed;
        let degraded = self.condition(gpu, 0.0).fabric_degraded;
        Some(Fabric {
            ready,
            cluster: cluster.into(),
            clique: nvlink.clique,
            state: Some(state),
            status: None,
            problems: ready.then(|| Vec::from_iter(degraded.then_some(DegradedBandwidth))),
        })
    }

    /// `errors` divided among the counters that the GPU's generation has.
    fn nvlink_counters(&self, gpu: usize, errors: u64) -> NvLinkCounters {
        // Forward error correction mends nearly all.
        let replays = errors / 1000;
        let none = NvLinkCounters {
            recoveries: Some(0),
            ..NvLinkCounters::default()
        };
        match self.boards[gpu].gpu.compute_capability {
            (..10, _) => NvLinkCounters {
                replays: Some(replays),
                crc_errors: Some(errors - replays),
                ..none
            },
            _ => NvLinkCounters {
                receive_errors: Some(errors),
                effective_ber: Some(0.0),
                symbol_ber: Some(0.0),
                ..none
            },
        }
    }

    fn describe_pcie(&self, gpu: usize) -> Pcie {
        let ends = self.pcie_ends(gpu);
        Pcie {
            gpu_max: Some(ends[0].device),
            slot_max: Some(ends[0].best()),
            path: self.on_metal(self.pcie_path(gpu)).unwrap_or_default(),
            max_payload_bytes: None,
            relaxed_ordering: None,
            iommu: self.on_metal(self.spec.host.iommu.clone()),
        }
    }

    fn describe_nvlinks(&self, gpu: usize) -> Vec<NvLink> {
        let nvlink = &self.boards[gpu].nvlink;
        let describe = |index| {
            let remote = match self.direct_remote(gpu, index) {
                _ if index >= self.working_nvlinks(gpu) => None,
                Some((peer, turn)) => (turn < self.direct_links(gpu, peer))
                    .then(|| NvLinkRemote::Gpu(self.pci_address(peer))),
                None => self.is_switched(gpu).then_some(NvLinkRemote::Switch),
            };
            NvLink {
                index,
                active: remote.is_some(),
                asleep: false,
                rate: remote.is_some().then_some(nvlink.rate.0),
                remote,
            }
        };
        (0..nvlink.links.0 + nvlink.unused_links.0)
            .map(describe)
            .collect()
    }
}

impl World {
    pub fn sense(&self, gpu: usize) -> Reading {
        let (hardware, unit) = (&self.hardware, &self.units[gpu]);
        let (board, condition) = (&hardware.boards[gpu], hardware.condition(gpu, unit.time));
        let streams = &unit.context.streams;
        let loaded = condition.busy || streams.iter().any(|stream| stream.work().next().is_some());
        let mut hops = hardware.pcie_links(gpu);
        if !loaded {
            hops[0] = PcieLink {
                generation: 1,
                ..hops[0]
            };
        }
        let clock = |full: u32| (f64::from(full) * condition.clock_share()) as u32;
        let sm_clock = clock(board.gpu.sm_clock_mhz.0);
        let worked_until = unit.context.free_at();
        let utilisation = if loaded || (worked_until > 0.0 && unit.time < worked_until + 1.0) {
            100
        } else if unit.time < 1.0 {
            board.gpu.stale_utilisation_percent.0
        } else {
            0
        };
        let occupied = mebibytes(board.gpu.occupied_mib);
        let has_nvlinks = board.nvlink.links.0 > 0;
        let nvlink_errors = (hardware.on_metal(condition.nvlink_errors)).filter(|_| has_nvlinks);
        Reading {
            pcie: Some(hops[0]),
            pcie_hops: (hardware.on_metal(hops.into_iter().map(Some).collect()))
                .unwrap_or_default(),
            pcie_replays: Some(
                condition
                    .pcie_errors
                    .saturating_add(board.pcie.replays.into()),
            ),
            pcie_corrected_errors: hardware.on_metal(condition.pcie_errors),
            nvlink_errors,
            nvlink: nvlink_errors.map(|errors| hardware.nvlink_counters(gpu, errors)),
            fabric_problems: hardware.describe_fabric(gpu).and_then(|it| it.problems),
            sm_clock_mhz: Some(if loaded {
                sm_clock
            } else {
                sm_clock.min(IDLE_CLOCK_MHZ)
            }),
            memory_clock_mhz: Some(clock(board.memory.clock_mhz.0)),
            temperature_celsius: Some(match condition.throttle {
                Some((_, HardwareThermal | SoftwareThermal)) => 89,
                _ if loaded => 48,
                _ => 33,
            }),
            throttle: Some(
                condition
                    .throttle
                    .iter()
                    .map(|throttle| throttle.1)
                    .collect(),
            ),
            utilisation_percent: Some(utilisation),
            other_processes: Some(u32::from(condition.busy) + u32::from(occupied > 0)),
            used_memory_bytes: (!unit.is_open)
                .then(|| occupied + u64::from(condition.busy) * BUSY_BYTES),
            ..Reading::default()
        }
    }
}
