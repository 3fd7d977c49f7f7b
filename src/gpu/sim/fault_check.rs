//! Whether a fault fits the machine that it is injected into.

use super::fault::{Fault, FaultPath, Kind};
use super::hardware::Hardware;
use super::spec::FabricKind;
use super::values::require;

impl Fault {
    /// Refuses a fault that could have no effect on this machine.
    pub fn check(&self, hardware: &Hardware) -> Result<(), String> {
        let gpu = self.gpu;
        hardware.check_gpu(gpu)?;
        let board = &hardware.boards[gpu];
        let pcie = |hop: usize| {
            require(!board.has_c2c(), "its copies go over C2C, not PCIe")?;
            let hops = hardware.pcie_ends(gpu);
            let missing = || format!("its PCIe path has no hop {hop}");
            hops.get(hop).map(|ends| ends.best()).ok_or_else(missing)
        };
        let links = board.nvlink.links.0;
        let has_peer = |peer: Option<usize>| match peer {
            Some(peer) => hardware
                .check_gpu(peer)
                .and(require(peer != gpu, "`peer` must be another GPU")),
            None => require(hardware.boards.len() > 1, "it has no peers"),
        };
        match self.kind {
            Kind::PcieWidth { lanes, hop } => {
                let best = pcie(hop)?;
                require(lanes.0.is_power_of_two(), "`lanes` must be 1, 2, 4 or 8")?;
                require(lanes.0 < best.lanes, &format!("its link is {best} at best"))
            }
            Kind::PcieGeneration { generation, hop } => {
                let best = pcie(hop)?;
                let lower = generation.0 < best.generation;
                require(lower, &format!("its link is {best} at best"))
            }
            Kind::NvlinkDown { links: down } => {
                require(down.0 <= links, &format!("it has {links} NVLinks"))
            }
            Kind::NvlinkErrors { .. } => require(links > 0, "it has 0 NVLinks"),
            Kind::FabricDegraded {} => {
                let registered = [FabricKind::Host, FabricKind::Cluster];
                require(
                    registered.contains(&board.nvlink.fabric),
                    "it is in no fabric",
                )
            }
            Kind::RemoteNuma {} => require(hardware.spec.host.sockets.0 > 1, "there is one socket"),
            Kind::NoPeerAccess { peer } => has_peer(peer),
            Kind::Corrupt { path, peer, .. } | Kind::Slow { path, peer, .. }
                if peer.is_some() || path == Some(FaultPath::Peer) =>
            {
                let between_gpus = path.is_none_or(|path| path == FaultPath::Peer);
                has_peer(peer).and(require(between_gpus, "`peer` needs the path `peer`"))
            }
            Kind::NicDown {}
            | Kind::NicSilent {}
            | Kind::NicRate { .. }
            | Kind::NicSlow { .. }
            | Kind::NicErrors { .. }
            | Kind::CpuWait { .. }
            | Kind::NoGpudirect {}
            | Kind::TcpFallback {}
            | Kind::LeafSlow { .. } => hardware.check_network_fault(self.kind),
            Kind::DriverError { call } => require(call > 0, "calls count from 1"),
            _ => Ok(()),
        }?;
        require(
            self.kind.onset() >= 0.0,
            "`after_seconds` must be 0 or more",
        )
    }
}
